"""A tokenizer from a GGUF file's keys. It gives the ids that llama.cpp gives."""

import json
from functools import cached_property
from typing import Any

import numpy as np

from echoic.errors import CheckpointError
from echoic.inputs import token_pipelines as pipelines
from echoic.inputs.token_pipelines import ENDINGS, LEAD, SPACES, Splitting, words
from echoic.inputs.tokenizer import Tokenizer
from echoic.loading.raw_config import RawConfig

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_OTHER_TOKENIZER = "or give tokenizer= the Hub id of the original model"
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file names one end token, and often not the one that ends a turn.
_END_TEXTS = (
    "<|im_end|> <|endoftext|> <|end|> <|eot_id|> <|eom_id|> <|end_of_text|> <|eot|> <|eom|> "
    "<end_of_turn> <end_of_utterance> <\uff5cend\u2581of\u2581sentence\uff5c> "
    "<turn|> <|tool_response> <|return|> <|call|>"
)
_ENDS_IF_CONTROL = "<eos> </s>"  # In other vocabularies they are text.

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + SPACES
)


def _cased_words(digits: str, ending: str) -> str:
    cased = f"{LEAD}{_UPPER}*{_LOWER}+{ending}|{LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{cased}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"


# A file only names the way in which text is split before the merges.
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "llama-bpe llama3 llama-v3 falcon3 lfm2": Splitting((words(r"\p{N}{1,3}"),), True, True),
        "dbrx smaug-bpe chatglm-bpe": Splitting((words(r"\p{N}{1,3}"),)),
        "glm4 glm5": Splitting((words(r"\p{N}{1,3}"),), True),
        "deepseek-v3": Splitting((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK)),
        "qwen2 deepseek-r1-qwen": pipelines.QWEN2,
        "qwen35": pipelines.QWEN35,
        "smollm starcoder refact command-r": Splitting((r"\p{N}", _GPT2)),
        "deepseek-coder": Splitting(
            (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
        ),
        "gpt-2 granite-docling": Splitting((_GPT2,)),
        "tekken pixtral": Splitting((_cased_words(r"\p{N}", ""),), True, True),
        "gpt-4o llama4": Splitting((_cased_words(r"\p{N}{1,3}", f"{ENDINGS}?"),)),
        "gemma4 granite-embed-multi-311m": Splitting((r"[^\n]+|\n+",), byte_level=False),
    }.items()
    for name in names.split()
}


class Vocabulary:
    def __init__(self, metadata: RawConfig) -> None:
        self._metadata, self._keys = metadata, metadata.under("tokenizer.ggml.")

    def find(self, text: str) -> int | None:
        """The id of a token that is never split."""
        return self._whole.get(text)

    def end_ids(self) -> list[int]:
        named = (self._named_id(own) for own in ("eos", "eot", "eom"))
        known = (self.find(text) for text in f"{_END_TEXTS} {_ENDS_IF_CONTROL}".split())
        found = {*named, *(n for n in known if n is not None and self._types[n] == _CONTROL)}
        if self.find("<|return|>") is not None:  # There `<|end|>` closes one channel of a reply.
            found.discard(self.find("<|end|>"))
        return sorted(token for token in found if token is not None)

    def suppressed_ids(self) -> list[int]:
        """Tokens that a reply must not have, such as the placeholders of media."""
        listed = self._keys.values.get("suppress_tokens", np.zeros(0, int))
        if not isinstance(listed, np.ndarray) or listed.dtype.kind not in "iu":
            raise self._keys.unsupported("suppress_tokens", "a list of token ids")
        return [token for token in listed.tolist() if 0 <= token < len(self._tokens)]

    def tokenizer(self) -> Tokenizer:
        keys, tokens = self._keys, self._tokens
        if not tokens:
            raise CheckpointError(
                f"{keys.file} has no vocabulary; name one with tokenizer=, "
                "or pass token ids with skip_tokenizer_init=True"
            )
        ids = dict(zip(reversed(tokens), range(len(tokens) - 1, -1, -1), strict=True))
        model = keys.choice("model", {name: name for name in ("gpt2", "llama", "gemma4")})
        if model == "llama":
            splitting, merges = Splitting((), adds_bos=True, byte_level=False), self._by_score(ids)
        else:
            named = keys.replaced(pre="gemma4") if model == "gemma4" else keys
            if str(named.get("pre")) not in _SPLITTINGS:
                raise named.unsupported("pre", f"{', '.join(_SPLITTINGS)}; {_OTHER_TOKENIZER}")
            splitting, merges = named.choice("pre", _SPLITTINGS), self._merges()
        prefixed = model == "llama" and keys.flag("add_space_prefix", True)
        # Gemma 4 needs BOS although some of its files say not, and llama.cpp overrules them too.
        adds_bos = "gemma4" in (model, str(keys.get("pre")))
        adds_bos |= keys.flag("add_bos_token", splitting.adds_bos)
        definition: dict[str, Any] = pipelines.bpe_pipeline(splitting, prefixed) | {
            "added_tokens": self._added_tokens(),
            "post_processor": self._post_processor(adds_bos),
        }
        definition["model"] |= {"vocab": ids, "merges": merges}
        named_ids = {f"{name}_token": self._named_id(own) for name, own in _NAMED_TOKENS.items()}
        special = {name: tokens[token] for name, token in named_ids.items() if token is not None}
        origin = f"the vocabulary of {keys.file}"
        templates = self._templates(special.get("bos_token", "") if adds_bos else "")
        return Tokenizer(json.dumps(definition), special, templates, origin)

    @cached_property
    def _tokens(self) -> list[str]:
        return self._strings("tokens")

    @cached_property
    def _types(self) -> Any:
        """Some exporters leave the end of a turn as an ordinary token."""
        types, ends = self._numbers("token_type", _NORMAL).copy(), set(_END_TEXTS.split())
        for text in ends.intersection(self._tokens):
            types[self._tokens.index(text)] = _CONTROL
        return types

    @cached_property
    def _whole(self) -> dict[str, int]:
        places = np.flatnonzero(np.isin(self._types, (_UNKNOWN, _CONTROL, _USER_DEFINED)))
        return {self._tokens[n]: n for n in places.tolist()[::-1] if self._tokens[n]}

    def _strings(self, key: str) -> list[str]:
        if not isinstance(values := self._keys.values.get(key, []), list):
            raise self._keys.unsupported(key, "a list of strings")
        return values

    def _numbers(self, key: str, default: int) -> Any:
        values = self._keys.values.get(key, np.full(len(self._tokens), default))
        if not isinstance(values, np.ndarray) or len(values) != len(self._tokens):
            raise self._keys.unsupported(key, f"a number for each of {len(self._tokens)} tokens")
        return values

    def _named_id(self, name: str) -> int | None:
        token = self._keys.count(f"{name}_token_id", len(self._tokens))
        return token if token < len(self._tokens) else None

    def _merges(self) -> list[Any]:
        """As pairs only where they must be, since strings load faster."""
        merges = self._strings("merges")
        if "".join(merges).count(" ") == len(merges):
            return merges
        return [(own[:at], own[at + 1 :]) for own in merges if (at := own.find(" ", 1)) > 0]

    def _by_score(self, ids: dict[str, int]) -> list[Any]:
        order = np.argsort(-self._numbers("scores", 0).astype(float), kind="stable")
        pieces = (self._tokens[n] for n in order[self._types[order] == _NORMAL].tolist())
        return pipelines.merges_of(pieces, ids)

    def _added_tokens(self) -> list[dict[str, Any]]:
        name = str(self._metadata.get("general.name")).lower()
        strips = "phi-3" in name or "phi3" in name  # The file does not record this.
        return [
            dict.fromkeys(("single_word", "lstrip", "normalized"), False)
            | {"id": token, "content": text, "special": bool(self._types[token] != _USER_DEFINED)}
            | {"rstrip": strips and text not in ("<unk>", "<s>", "<|endoftext|>")}
            for text, token in sorted(self._whole.items(), key=lambda item: item[1])
        ]

    def _post_processor(self, adds_bos: bool) -> dict[str, Any]:
        wanted = {"bos": adds_bos, "eos": self._keys.flag("add_eos_token")}
        before, after = (
            {name: (n, self._tokens[n])} if adds and (n := self._named_id(name)) is not None else {}
            for name, adds in wanted.items()
        )
        return pipelines.framing(before, after)

    def _templates(self, bos: str) -> dict[str, str]:
        """llama.cpp puts BOS before every chat, so some exporters take it out of the template."""
        named = {"default": self._metadata.get("tokenizer.chat_template")}
        named |= self._metadata.under("tokenizer.chat_template.").values
        return {
            name: text if bos in text or "bos_token" in text else "{{ bos_token }}" + text
            for name, text in named.items()
            if isinstance(text, str)
        }
