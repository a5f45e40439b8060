"""Checks a request in its caller's thread. What can never run is refused here."""

import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

from echoic.engine.pooling.vectors import RowReader
from echoic.engine.request import RequestSpec
from echoic.engine.snapshot_marks import snapshot_marks
from echoic.errors import ArgumentError, PromptTooLongError, RequestError
from echoic.guided import GuidedDecodingParams
from echoic.inputs.encoder_prompt import EncoderPromptReader
from echoic.inputs.long_texts import encode_within
from echoic.inputs.media import MediaPrompt, Processor, lay_out_prompt
from echoic.inputs.prompts import Prompt, check_vocabulary, read_prompt
from echoic.inputs.tokenizer import Tokenizer
from echoic.sampling_params import SamplingParams

if TYPE_CHECKING:
    from echoic.engine.decoding.grammars import GrammarMask, Grammars

_NO_OUTPUT = SamplingParams(max_tokens=0)


@dataclass(frozen=True, kw_only=True)
class InputProcessor:
    """Holds no state of a request, so any thread may use it."""

    tokenizer: Tokenizer | None
    processor: Processor | None
    source_reader: EncoderPromptReader | None
    vocab_size: int
    end_ids: frozenset[int]
    max_seq_len: int
    capacity_beside: Callable[[int, int], int]
    """The most positions that a lone sequence can compute, with an encoder input and a span."""
    unchunked_limit: int | None
    takes_snapshots: bool = False

    @cached_property
    def pool_capacity(self) -> int:
        return self.capacity_beside(0, 0)

    def accept(
        self, prompt: Prompt, params: SamplingParams, salt: str | None, streaming: bool
    ) -> tuple[str | None, RequestSpec]:
        """The prompt's text, if it came as text, and the request."""
        check_salt(salt)
        if streaming and (params.best_of or 0) > params.n:
            raise RequestError("best_of above n cannot stream: the best are known only at the end")
        if streaming and params.use_beam_search:
            raise RequestError("beam search cannot stream: the best are known only at the end")
        media, source, capacity = None, None, self.pool_capacity
        if self.source_reader:
            text, tokens, source = self.source_reader.read(prompt, params, self.tokenizer)
            self._check_length(len(tokens))
            capacity = self.capacity_beside(source.length, 0)
            if len(tokens) > capacity:
                raise PromptTooLongError.past(
                    capacity,
                    len(tokens),
                    f"an encoder input of {source.length} positions and a prompt of {len(tokens)} "
                    "do not fit the KV pool, or its cross_kv_cache_fraction",
                )
        else:
            text, tokens = self._read(prompt, params)
            self._check_length(len(tokens))
            if media := self._lay_out(prompt, tokens, params):
                tokens, span = media.tokens, media.longest_span
                if len(tokens) > (capacity := self.capacity_beside(0, span)):
                    raise PromptTooLongError.past(
                        capacity,
                        len(tokens),
                        f"the prompt has {len(tokens)} tokens, and with a picture of {span} that "
                        f"must be computed at once, the KV pool holds {capacity}",
                    )
        if (params.prompt_logprobs_start or 0) > len(tokens):
            raise RequestError(
                f"prompt_logprobs_start={params.prompt_logprobs_start} is past the prompt's "
                f"{len(tokens)} tokens"
            )
        check_vocabulary("logit_bias", list(params.logit_bias or ()), self.vocab_size)
        # The last token needs no page.
        room = min(self.max_seq_len, capacity + 1) - len(tokens)
        seed = params.seed
        if seed is None and not params.greedy:
            seed = int.from_bytes(os.urandom(8)) >> 11  # Exact in a JSON number.
        decode = None
        if self.tokenizer and params.detokenize:
            decode = partial(self.tokenizer.decode, skip_special_tokens=params.skip_special_tokens)
        return text, RequestSpec(
            prompt=tokens,
            media=media,
            params=params,
            max_tokens=room if params.max_tokens is None else min(room, params.max_tokens),
            seed=seed,
            end_ids=self._end_ids(params),
            stop_ids=self._stop_ids(params),
            banned=self._banned(params),
            source=source,
            root=source.root(salt) if source else salt,
            streaming=streaming,
            vocab_size=self.vocab_size,
            decode=decode,
            marks=snapshot_marks(tokens, self.end_ids, media)
            if self.takes_snapshots
            else frozenset(),
            mask=self._mask(params, len(tokens) + bool(source and source.first_token is not None)),
        )

    def for_reader(self, tokens: list[int], root: Hashable, reader: RowReader) -> RequestSpec:
        """For tokens that have been checked, from which nothing is generated."""
        return RequestSpec(
            *(tokens, None, None, _NO_OUTPUT, 0, None, frozenset(), {}, [], root, False),
            vocab_size=self.vocab_size,
            decode=None,
            reader=reader,
        )

    @cached_property
    def _grammars(self) -> "Grammars":
        from echoic.engine.decoding.grammars import Grammars

        return Grammars(self.need_tokenizer("guided_decoding"), self.vocab_size, self.end_ids)

    def check_grammar(self, guide: GuidedDecodingParams) -> None:
        self._grammars.matcher(guide)

    def _mask(self, params: SamplingParams, start: int) -> "GrammarMask | None":
        if params.guided_decoding is None:
            return None
        from echoic.engine.decoding.grammars import GrammarMask

        return GrammarMask(self._grammars.matcher(params.guided_decoding), start)

    def _read(self, prompt: Prompt, params: SamplingParams) -> tuple[str | None, list[int]]:
        limits = self.tokenizer, self.vocab_size, self.max_seq_len
        text, tokens = read_prompt(prompt, params, *limits)
        data = prompt.get("multi_modal_data") if isinstance(prompt, Mapping) else None
        has_items = isinstance(data, dict) and any(map(_is_given, data.values()))
        if self.processor and text and has_items and (own := self.processor.rewrite(text)) != text:
            tokens = read_prompt(own, params, *limits)[1]
        return text, tokens

    def _lay_out(
        self, prompt: Prompt, tokens: list[int], params: SamplingParams
    ) -> MediaPrompt | None:
        extras = prompt if isinstance(prompt, Mapping) else {}
        data, options = extras.get("multi_modal_data"), extras.get("mm_processor_kwargs")
        if data and params.truncate_prompt_tokens:
            raise RequestError(
                "truncate_prompt_tokens could cut a picture, so it cannot go with one"
            )
        return lay_out_prompt(
            tokens, data, options, self.processor, self.tokenizer, self._check_length
        )

    def _check_length(self, length: int) -> None:
        for limit, what in (
            (self.max_seq_len, "the context (max_seq_len) holds"),
            (self.pool_capacity, "the KV pool holds"),
            (self.unchunked_limit, "with enable_chunked_prefill=False, max_num_tokens allows"),
        ):
            if limit is not None and length > limit:
                raise PromptTooLongError.past(
                    limit, length, f"the prompt has {length} tokens, and {what} {limit}"
                )

    def _end_ids(self, params: SamplingParams) -> frozenset[int]:
        if params.ignore_eos or params.end_id == -1:
            return frozenset()
        if params.end_id is None:
            return self.end_ids
        check_vocabulary("end_id", [params.end_id], self.vocab_size)
        return frozenset([params.end_id])

    def _stop_ids(self, params: SamplingParams) -> dict[int, int | str]:
        stops: dict[int, int | str] = {token: token for token in params.stop_token_ids or ()}
        if params.stop:
            # A special token is usually left out of the text, where no string could find it.
            special = self.need_tokenizer("stop").special_ids
            stops |= {
                special[string]: string for string in params.stop_strings if string in special
            }
        check_vocabulary("stop_token_ids", list(stops), self.vocab_size)
        return stops

    def _banned(self, params: SamplingParams) -> list[list[int]]:
        banned = params.bad_sequences
        for string in params.bad_strings:
            # After a space, a word is other tokens.
            spellings = (string, string if string[0].isspace() else f" {string}")
            tokenizer, limit = self.need_tokenizer("bad"), self.max_seq_len
            encoded = (encode_within(tokenizer, s, limit, False, "a bad word") for s in spellings)
            banned += filter(None, encoded)
        for sequence in banned:
            check_vocabulary("bad_token_ids", sequence, self.vocab_size)
        return banned

    def need_tokenizer(self, name: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{name} needs a tokenizer, and none was loaded")
        return self.tokenizer


def check_salt(salt: object) -> None:
    if salt is not None and (not isinstance(salt, str) or not salt):
        raise ArgumentError(f"cache_salt must be a non-empty string, not {salt!r}")


def _is_given(items: object) -> bool:
    return not isinstance(items, list | tuple) or len(items) > 0
