"""A model's tokenizer, without `transformers`."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from echoic.errors import ArgumentError, CheckpointError, EchoicError, RequestError
from echoic.inputs.files import read_model_text
from echoic.inputs.token_pipelines import TOKEN_FLAGS
from echoic.inputs.tokenizer_settings import (
    named_tokens,
    read_settings,
    read_templates,
    special_entries,
    templates_by_name,
    token_text,
)
from echoic.inputs.vocabulary_files import find_class

# Past this many characters, other threads get to run while the text is encoded.
_LONG_TEXT = 20_000
PIECE_CHARACTERS = 1 << 17
"""So much text is tokenized at once, where there is a choice."""
_TOKEN_FIELDS = ("content", *TOKEN_FLAGS)
_DAMAGED_TOKENS = "the tokens in tokenizer_config.json are damaged"
# In a byte-level vocabulary, printable bytes stand for themselves, and the others follow U+00FF.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_SYMBOL = {chr(byte): bytes([byte]) for byte in _PRINTABLE} | {
    chr(code): bytes([byte]) for code, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}), 256)
}


class Tokenizer:
    def __init__(
        self,
        definition: str,
        special_tokens: Mapping[str, str],
        templates: Mapping[str, str],
        origin: str = "tokenizer.json",
    ) -> None:
        with _failing_as(CheckpointError, f"{origin} is damaged"):
            self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        # Some files were saved with these switched on.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        if getattr(self._tokenizer.model, "dropout", None):
            self._tokenizer.model.dropout = None
        self._copies: dict[int, Any] = {}
        self.special_tokens = special_tokens
        """Such as `{"eos_token": "</s>"}`."""
        self.chat_templates = templates
        """By name; the usual one is `default`."""

    @classmethod
    def from_folder(cls, folder: Path) -> "Tokenizer":
        with _failing_as(CheckpointError, _DAMAGED_TOKENS):
            config = read_settings(folder)
        with _failing_as(CheckpointError, f"the chat_template of {folder} is damaged"):
            templates = read_templates(folder, config)
        if not (folder / "tokenizer.json").exists():
            kind, origin = find_class(folder), f"the vocabulary of {folder}"
            config = {**kind.defaults, **config}
            with _failing_as(CheckpointError, f"{origin} is damaged"):
                return cls(kind.definition(folder, config), named_tokens(config), templates, origin)
        made = cls(read_model_text(folder / "tokenizer.json"), named_tokens(config), templates)
        with _failing_as(CheckpointError, _DAMAGED_TOKENS):
            made._add_tokens(config)
        return made

    @classmethod
    def from_object(cls, other: Any) -> "Tokenizer":
        """From a tokenizer of the `tokenizers` or the `transformers` library."""
        if isinstance(other, cls):
            return other
        inner = getattr(other, "backend_tokenizer", other)
        if not isinstance(inner, tokenizers.Tokenizer):
            raise ArgumentError(
                f"tokenizer must be a folder, a Hub id or a fast tokenizer, not {type(other)}"
            )
        special = named_tokens(getattr(other, "special_tokens_map", {}))
        templates = templates_by_name(getattr(other, "chat_template", None))
        return cls(inner.to_str(), special, templates)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        check_unicode(text)
        with _failing_as(RequestError, "the tokenizer cannot encode the text"):
            if len(text) > _LONG_TEXT:
                (encoded,) = self._tokenizer.encode_batch_fast(
                    [text], add_special_tokens=add_special_tokens
                )
            else:
                encoded = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return list(encoded.ids)

    def encode_all(
        self, texts: Sequence[Any], limit: int | None, add_special_tokens: bool = True
    ) -> list[tuple[list[int], list[int]]]:
        """The ids and the token types of texts or pairs. A `limit` keeps the special tokens."""
        with _failing_as(RequestError, "the tokenizer cannot encode the text"):
            options = {"add_special_tokens": add_special_tokens}
            if len(texts) == 1 and isinstance(texts[0], str) and len(texts[0]) < _LONG_TEXT:
                found = [self._tokenizer.encode(texts[0], **options)]  # It wakes no threads.
            else:
                found = self._tokenizer.encode_batch_fast(texts, **options)
            if limit and (long := [n for n, own in enumerate(found) if len(own) > limit]):
                cut = self._truncating(limit).encode_batch_fast([texts[n] for n in long], **options)
                for number, own in zip(long, cut, strict=True):
                    found[number] = own
        return [(own.ids, own.type_ids) for own in found]

    def _truncating(self, limit: int) -> Any:
        """A copy, since the setting would hold for every thread."""
        if limit not in self._copies:
            copy = tokenizers.Tokenizer.from_str(self.definition)
            copy.enable_truncation(limit)
            self._copies[limit] = copy
        return self._copies[limit]

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens))

    def token_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def token_bytes(self, token: int) -> bytes:
        """What it adds to a text, which may be part of a character."""
        piece = str(self._tokenizer.id_to_token(token) or "")
        if self.added_ids.get(piece) == token:
            return piece.encode()
        if self._is_byte_level:
            return b"".join(_BYTE_OF_SYMBOL.get(symbol) or symbol.encode() for symbol in piece)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()

    def decode_keeping(self, token_ids: Sequence[int], kept: Collection[str]) -> str:
        """Leaves out the special tokens, except for some."""
        names = self._special_names
        return self.decode([t for t in token_ids if t not in names or names[t] in kept], False)

    @property
    def definition(self) -> str:
        return str(self._tokenizer.to_str())

    @property
    def size(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    @cached_property
    def added_ids(self) -> dict[str, int]:
        """The special tokens, and others that are never split."""
        added = self._tokenizer.get_added_tokens_decoder()
        return {token.content: number for number, token in added.items()}

    @cached_property
    def _special_names(self) -> dict[int, str]:
        return {token: name for name, token in self.special_ids.items()}

    @cached_property
    def _is_byte_level(self) -> bool:
        decoder = self._tokenizer.decoder
        return decoder is not None and b'"ByteLevel"' in decoder.__getstate__()

    @property
    def eos_token_id(self) -> int | None:
        token = self.special_tokens.get("eos_token")
        return self.token_id(token) if token else None

    @cached_property
    def special_ids(self) -> dict[str, int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {token.content: number for number, token in added.items() if token.special}

    @cached_property
    def longest_token(self) -> int:
        """In characters."""
        return max(map(len, self._tokenizer.get_vocab()))

    def _add_tokens(self, config: Mapping[str, Any]) -> None:
        """Adds the tokens that only tokenizer_config.json lists, or calls special."""
        inner, described = self._tokenizer, config.get("added_tokens_decoder") or {}
        known = inner.get_added_tokens_decoder()
        for number, fields in sorted(described.items(), key=lambda item: int(item[0])):
            if int(number) not in known:
                used = {key: value for key, value in fields.items() if key in _TOKEN_FIELDS}
                inner.add_tokens([tokenizers.AddedToken(**used)])
        named = map(token_text, special_entries(config))
        whole = {None, *inner.get_added_tokens_decoder()}  # A new id would have no embedding.
        inner.add_special_tokens([name for name in named if inner.token_to_id(name) not in whole])


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"the text is not valid Unicode at character {error.start}") from None


@contextmanager
def _failing_as(kind: type[EchoicError], message: str) -> Iterator[None]:
    """`tokenizers` raises plain `Exception`s, and for a panic one that is not even that."""
    try:
        yield
    except CheckpointError:
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise kind(f"{message}: {error}") from None
