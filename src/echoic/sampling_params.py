"""How one request turns logits into output."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from echoic.errors import ArgumentError, ConfigError
from echoic.guided import GuidedDecodingParams
from echoic.settings.identity import stored_as
from echoic.settings.validation import (
    Settings,
    check_choice,
    check_flag,
    check_integer,
    check_number,
    check_type,
)

MAX_LOGPROBS = 100
MAX_CHOICES = 1024

LogitsProcessor = Callable[..., Any]
"""Called as `(request_id, logits, [token_ids], None, None)`. It edits `logits` in place."""

_INTEGER_RANGES = {
    "max_tokens": (0,),
    "min_tokens": (0,),
    "top_k": (0, 2**31 - 1),
    "seed": (-(2**63), 2**64 - 1),
    "best_of": (1, MAX_CHOICES),
    "end_id": (-1,),
    "prompt_ignore_length": (0,),
    "no_repeat_ngram_size": (0,),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs_start": (0,),
    "truncate_prompt_tokens": (1,),
}
_NUMBER_RANGES = {
    "temperature": (0.0,),
    "top_p": (0.0, 1.0),
    "min_p": (0.0, 1.0),
    "repetition_penalty": (1e-6, 1e6),
    "presence_penalty": (),
    "frequency_penalty": (),
}
_FLAGS = (
    "include_stop_str_in_output",
    "ignore_eos",
    "use_beam_search",
    "return_generation_logits",
    "return_context_logits",
    "add_special_tokens",
    "skip_special_tokens",
    "detokenize",
)


@stored_as(
    "SamplingParams",
    "max_tokens min_tokens temperature top_k top_p min_p seed n best_of use_beam_search "
    "length_penalty early_stopping stop stop_token_ids include_stop_str_in_output bad "
    "bad_token_ids ignore_eos end_id repetition_penalty presence_penalty frequency_penalty "
    "prompt_ignore_length no_repeat_ngram_size logit_bias logits_processor logprobs logprobs_mode "
    "prompt_logprobs prompt_logprobs_start return_generation_logits return_context_logits "
    "add_special_tokens skip_special_tokens detokenize truncate_prompt_tokens guided_decoding",
)
@dataclass(kw_only=True)
class SamplingParams(Settings):
    """Greedy by default. `docs/api.md` describes each field."""

    max_tokens: int | None = 32
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    length_penalty: float | None = None
    early_stopping: int | str | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    bad: str | Sequence[str] | None = None
    bad_token_ids: Sequence[int | Sequence[int]] | None = None
    ignore_eos: bool = False
    end_id: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    no_repeat_ngram_size: int | None = None
    logit_bias: Mapping[int, float] | None = None
    logits_processor: LogitsProcessor | Sequence[LogitsProcessor] | None = None
    logprobs: int | None = None
    logprobs_mode: str = "raw"
    prompt_logprobs: int | None = None
    prompt_logprobs_start: int | None = None
    return_generation_logits: bool = False
    return_context_logits: bool = False
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    detokenize: bool = True
    truncate_prompt_tokens: int | None = None
    guided_decoding: GuidedDecodingParams | None = None

    def __post_init__(self) -> None:
        for name in ("logprobs", "prompt_logprobs"):
            if isinstance(value := getattr(self, name), bool):
                setattr(self, name, 0 if value else None)
        for name, bounds in _INTEGER_RANGES.items():
            if (value := getattr(self, name)) is not None:
                setattr(self, name, check_integer(name, value, *bounds))
        for name, limits in _NUMBER_RANGES.items():
            if (value := getattr(self, name)) is not None:
                setattr(self, name, check_number(name, value, *limits))
        for name in _FLAGS:
            check_flag(name, getattr(self, name))
        self.n = check_integer("n", self.n, 1, MAX_CHOICES)
        check_choice("logprobs_mode", self.logprobs_mode, ["raw", "processed"])
        if self.length_penalty is not None:
            self.length_penalty = check_number("length_penalty", self.length_penalty, -16, 16)
        if self.early_stopping is not None:
            given = 2 if self.early_stopping == "never" else self.early_stopping
            self.early_stopping = check_choice("early_stopping", given, [0, 1, 2])
        if self.guided_decoding is not None:
            self.guided_decoding = GuidedDecodingParams.coerce(
                "guided_decoding", self.guided_decoding
            )
        self._check_collections()
        self._check_combinations()

    @property
    def greedy(self) -> bool:
        """Whether the likeliest token is always taken."""
        if self.temperature == 0 or self.top_k == 1 or self.top_p == 0 or self.min_p == 1:
            return True
        return (self.temperature, self.top_k, self.top_p, self.min_p) == (None,) * 4

    @property
    def stop_strings(self) -> list[str]:
        """`stop`, as a list."""
        return _strings("stop", self.stop)

    @property
    def bad_strings(self) -> list[str]:
        """`bad`, as a list."""
        return _strings("bad", self.bad)

    @property
    def bad_sequences(self) -> list[list[int]]:
        """Each entry of `bad_token_ids` is one token or a sequence of them."""
        return [
            _token_ids("bad_token_ids", entry if isinstance(entry, Iterable) else [entry])
            for entry in _items("bad_token_ids", self.bad_token_ids)
        ]

    @property
    def logits_processors(self) -> list[LogitsProcessor]:
        """`logits_processor`, as a list."""
        if callable(self.logits_processor):
            return [self.logits_processor]
        return _items("logits_processor", self.logits_processor)

    def _check_collections(self) -> None:
        if "" in self.stop_strings or "" in self.bad_strings:
            raise ConfigError("stop and bad cannot hold an empty string")
        if [] in self.bad_sequences:
            raise ConfigError("bad_token_ids cannot hold an empty sequence")
        if not all(map(callable, self.logits_processors)):
            raise ArgumentError("logits_processor must be a callable or a list of them")
        if not isinstance(self.stop, str | None):
            self.stop = self.stop_strings
        if self.stop_token_ids is not None:
            self.stop_token_ids = _token_ids("stop_token_ids", self.stop_token_ids)
        if self.logit_bias is not None:
            biases = check_type("logit_bias", self.logit_bias, Mapping, "a dict")  # type: ignore[type-abstract]
            self.logit_bias = {
                _bias_key(token): bias
                if bias == -float("inf")
                else check_number("logit_bias", bias)
                for token, bias in biases.items()
            }

    def _check_combinations(self) -> None:
        choices = self.best_of or self.n
        if choices < self.n:
            raise ConfigError(f"best_of={choices} is less than n={self.n}")
        if self.use_beam_search and not self.greedy:
            raise ConfigError(
                "beam search does not sample; unset temperature, top_k, top_p and min_p"
            )
        if self.early_stopping is not None and not self.use_beam_search:
            raise ConfigError("early_stopping needs use_beam_search")
        if self.guided_decoding and (self.ignore_eos or self.min_tokens or self.end_id is not None):
            raise ConfigError(
                "a grammar decides where the output ends, so it cannot go with ignore_eos, "
                "min_tokens or end_id"
            )
        if choices > 1 and self.greedy and not self.use_beam_search:
            raise ConfigError(
                f"greedy decoding would give {choices} equal outputs; "
                "set a temperature above 0 to use n or best_of"
            )
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise ConfigError(f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}")
        if self.length_penalty and choices == self.n and not self.use_beam_search:
            raise ConfigError("length_penalty ranks candidates, so it needs best_of above n")
        if self.prompt_logprobs_start is not None and self.prompt_logprobs is None:
            raise ConfigError("prompt_logprobs_start needs prompt_logprobs")
        if self.stop and not self.detokenize:
            raise ConfigError("stop strings need detokenize=True")


def _items(name: str, value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__len__"):
        raise ArgumentError(f"{name} must be a list, not {value!r}")
    return list(value)


def _strings(name: str, value: object) -> list[str]:
    items = [value] if isinstance(value, str) else _items(name, value)
    return [check_type(name, item, str, "a string or a list of strings") for item in items]


def _token_ids(name: str, value: object) -> list[int]:
    return [check_integer(name, token, 0) for token in _items(name, value)]


def _bias_key(token: object) -> int:
    # JSON has only strings for keys.
    number = (
        int(token) if isinstance(token, str) and token.isdecimal() and len(token) < 20 else token
    )
    return check_integer("a token id in logit_bias", number, 0)
