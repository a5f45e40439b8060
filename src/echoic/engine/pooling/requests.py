"""The requests of one `embed` or `rerank`, from their texts to their array. For any thread."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from echoic.engine.input_processor import InputProcessor, check_salt
from echoic.engine.pooling.vectors import FinishedRow, LogOdds, Pool, RowReader, unit_length
from echoic.engine.pooling.whole_texts import TextRoot
from echoic.engine.request import Request, RequestSpec
from echoic.engine.submission import naming_input
from echoic.errors import ArgumentError, EngineError, RequestError
from echoic.graph.weights import Floats
from echoic.inputs.passages import Passage, PassageReader
from echoic.inputs.prompts import check_vocabulary, is_single, token_list
from echoic.inputs.tokenizer import check_unicode
from echoic.loading.recipe import Recipe
from echoic.settings.validation import check_flag, check_integer, check_type

MakeRequest = Callable[[str | None, RequestSpec], Request]


@dataclass(frozen=True)
class PoolingCall:
    requests: list[Request]
    width: int
    normalizes: bool = False

    def result(self) -> Floats:
        """Once all have ended: a row for each."""
        vectors = np.empty((len(self.requests), self.width), np.float32)
        for row, request in enumerate(self.requests):
            if request.output.result().outputs[0].finish_reason == "cancelled":
                raise EngineError("the engine has been shut down")
            assert request.spec.reader is not None
            vectors[row] = request.spec.reader.vector[: self.width]
        if not np.isfinite(vectors).all():
            raise RequestError("the model's output is not finite")
        return unit_length(vectors) if self.normalizes else vectors


@dataclass(frozen=True, kw_only=True)
class Pooler:
    inputs: InputProcessor
    recipe: Recipe
    width: int
    limit: int
    is_bidirectional: bool = False
    answers: tuple[int, int] | None = None
    """The tokens for yes and no, in a decoder that judges documents."""

    def embed(
        self,
        make: MakeRequest,
        inputs: Any,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        cache_salt: str | None = None,
    ) -> PoolingCall:
        usual = min(self.width, self.recipe.dimensions or self.width)
        width = usual if dimensions is None else dimensions
        width, given = check_integer("dimensions", width, 1, self.width), _as_list(inputs)
        lead, reader = self._prompt(prompt_name, prompt), self._reader(truncate)
        passages: list[Any] = []
        for number, own in enumerate(given):
            with naming_input(number if len(given) > 1 else None):
                if isinstance(own, str):
                    passages.append(self._text(reader, lead + own))
                elif isinstance(own, Mapping):
                    raise ArgumentError("embed takes texts or token ids, and no dict")
                elif prompt_name or prompt:
                    raise RequestError("a prompt cannot go before token ids")
                else:
                    passages.append(Passage(token_list(own)[: self.limit if truncate else None]))
        read = reader.read(own for own in passages if isinstance(own, str))
        merged = (next(read) if isinstance(own, str) else own for own in passages)
        start = 0 if self.recipe.pools_prompt else self._length_of(reader, lead)
        requests = self._requests(make, reader, merged, len(given), cache_salt, start)
        return PoolingCall(requests, width, self.recipe.normalizes)

    def rerank(
        self,
        make: MakeRequest,
        query: str,
        documents: Any,
        *,
        instruction: str | None = None,
        truncate: bool = False,
        cache_salt: str | None = None,
    ) -> PoolingCall:
        reader, lead = self._reader(truncate), self._prompt(None, instruction)
        query = self._text(reader, check_type("query", query, str, "a string"))
        texts = [documents] if isinstance(documents, str) else _as_list(documents)
        for number, own in enumerate(texts):
            with naming_input(number if len(texts) > 1 else None):
                texts[number] = self._text(reader, check_type("a document", own, str, "a string"))
        if self.answers:
            passages = reader.read_for_judge(query, texts, lead)
        else:
            passages = reader.read((lead + query, own) for own in texts)
        return PoolingCall(self._requests(make, reader, passages, len(texts), cache_salt, 0), 1)

    def _reader(self, truncate: bool) -> PassageReader:
        tokenizer = self.inputs.need_tokenizer(self.recipe.task)
        return PassageReader(tokenizer, self.limit, check_flag("truncate", truncate))

    def _text(self, reader: PassageReader, text: str) -> str:
        check_unicode(text := reader.bounded(text))
        return text.lower() if self.recipe.lower_case else text

    def _prompt(self, name: str | None, prompt: str | None) -> str:
        if prompt is not None:
            if name is not None:
                raise ArgumentError("give either prompt or prompt_name")
            check_unicode(check_type("prompt", prompt, str, "a string"))
            return prompt
        name = self.recipe.default_prompt if name is None else name
        prompts = dict(self.recipe.prompts)
        if name is not None and name not in list(prompts):
            listed = ", ".join(prompts) or "none; give the text itself as prompt"
            raise RequestError(f"there is no prompt named {name!r:.100}: the model has {listed}")
        return "" if name is None else prompts[name]

    def _length_of(self, reader: PassageReader, prompt: str) -> int:
        if not prompt:
            return 0
        tokens = reader.tokenizer.encode(self._text(reader, prompt))
        return len(tokens) - (bool(tokens) and tokens[-1] in reader.tokenizer.special_ids.values())

    def _requests(
        self,
        make: MakeRequest,
        reader: PassageReader,
        passages: Iterable[Passage],
        count: int,
        salt: str | None,
        start: int,
    ) -> list[Request]:
        check_salt(salt)
        requests = []
        for number, passage in enumerate(passages):
            with naming_input(number if count > 1 else None):
                reader.check(passage)
                check_vocabulary("the text", passage.tokens, self.inputs.vocab_size)
            last = len(passage.tokens) - 1
            root = TextRoot(salt, passage.second_part, start) if self.is_bidirectional else salt
            rows: RowReader = FinishedRow(last)
            if self.answers:
                rows = LogOdds(last, *self.answers)
            elif not self.is_bidirectional:
                rows = Pool(self.recipe.modes, start, last + 1)
            requests.append(make(None, self.inputs.for_reader(passage.tokens, root, rows)))
        return requests


def _as_list(inputs: Any) -> list[Any]:
    inputs = inputs.tolist() if isinstance(inputs, np.ndarray) else inputs
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        return [inputs]
    given = list(inputs)
    return [given] if given and is_single(given) else given
