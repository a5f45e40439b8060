"""From the texts of `embed` and `rerank` to tokens."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from echoic.errors import PromptTooLongError, RequestError
from echoic.inputs.tokenizer import PIECE_CHARACTERS, Tokenizer
from echoic.settings.patience import check_wanted

_LEAST_CHARACTERS, _CHARACTERS_PER_TOKEN = 200_000, 32
JUDGES_TASK = "Judge whether the Document meets the requirements"
_JUDGE = (
    f"<|im_start|>system\n{JUDGES_TASK} based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n",
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
)
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


class Passage(NamedTuple):
    tokens: list[int]
    second_part: int = 0
    """How many of its last tokens are of the second token type."""


@dataclass(frozen=True)
class PassageReader:
    """A result longer than `limit` is one that `check` refuses."""

    tokenizer: Tokenizer
    limit: int
    truncate: bool

    def read(self, texts: Iterable[Any]) -> Iterator[Passage]:
        """Each is a text or a pair of texts."""
        found = self._encode(texts, self.limit if self.truncate else None, True)
        return (Passage(tokens, sum(types)) for tokens, types in found)

    def read_for_judge(
        self, query: str, documents: Sequence[str], task: str | None
    ) -> Iterator[Passage]:
        """In Qwen3-Reranker's prompt, whose start all documents share."""
        before, after = (self.tokenizer.encode(text, False) for text in _JUDGE)
        lead = f"<Instruct>: {task or _INSTRUCTION}\n<Query>: {query}\n<Document>:"
        shared = len(before) + len(self.tokenizer.encode(lead, False)) + len(after)
        if shared >= self.limit:  # Cutting it would leave all documents with one score.
            cause = f"the query and the instruction alone take {shared} tokens"
            raise PromptTooLongError.past(self.limit, shared, cause)
        room = self.limit - len(before) - len(after) if self.truncate else None
        found = self._encode((f"{lead} {own}" for own in documents), None, False)
        return (Passage(before + tokens[:room] + after) for tokens, _ in found)

    def _encode(
        self, texts: Iterable[Any], limit: int | None, special: bool
    ) -> Iterator[tuple[list[int], list[int]]]:
        """A few at a time, so that a text that is too long is refused before the rest are read."""
        group, size = [], 0
        for own in texts:
            group.append(own)
            size += len(own) if isinstance(own, str) else sum(map(len, own))
            if size >= PIECE_CHARACTERS:
                check_wanted()
                yield from self.tokenizer.encode_all(group, limit, special)
                group, size = [], 0
        yield from self.tokenizer.encode_all(group, limit, special)

    def bounded(self, text: str) -> str:
        """Spares the tokenizer a text that is far too long."""
        most = max(_LEAST_CHARACTERS, _CHARACTERS_PER_TOKEN * self.limit)
        if len(text) > most and not self.truncate:
            cause = f"the text has {len(text)} characters; set truncate to cut it"
            raise PromptTooLongError.past(self.limit, None, cause)
        return text[:most]

    def check(self, passage: Passage) -> None:
        if not passage.tokens:
            raise RequestError("the text is empty")
        if (length := len(passage.tokens)) > self.limit:
            cause = f"the text has {length} tokens; set truncate to cut it"
            raise PromptTooLongError.past(self.limit, length, cause)
