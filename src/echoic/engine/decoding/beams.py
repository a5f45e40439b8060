"""Beam search, ranked as `transformers` ranks it. Each beam is an ordinary sequence."""

import math
from typing import NamedTuple

import numpy as np

from echoic.backends.base import Backend
from echoic.engine.decoding.sampler import to_logprobs
from echoic.engine.model_sequence import ModelScheduler, ModelSequence
from echoic.engine.request import Choice, Request, length_weight
from echoic.errors import RequestError
from echoic.graph.weights import Floats
from echoic.outputs import Logprob, Logprobs


class _Candidate(NamedTuple):
    score: float
    token: int
    logprobs: Logprobs


class BeamSearch:
    """`request.choices` are the beams that go on, and in the end the best that have finished."""

    def __init__(
        self, request: Request, scheduler: ModelScheduler, choices: dict[ModelSequence, Choice]
    ) -> None:
        """`choices` is the engine's own, of all that are in the scheduler."""
        self._request, self._params = request, request.spec.params
        self._scheduler, self._choices = scheduler, choices
        self._width = self._params.best_of or self._params.n
        endings = len(request.spec.end_ids | request.spec.stop_ids.keys())
        self._breadth = min(max(2, 1 + endings) * self._width, request.spec.vocab_size)
        self._candidates: dict[Choice, list[_Candidate]] = {}
        self._finished: list[Choice] = []

    def score(self, backend: Backend, beam: Choice, logits: Floats) -> None:
        """From the beam's one row of logits."""
        params, adjusted = self._params, logits
        if params.return_generation_logits:
            beam.logits.append(logits.copy())
        _, _, tokens, values = backend.score(logits, [0], [0], [self._breadth])[0]
        if beam.adjustments and tokens:
            adjusted = logits - (logits[0, tokens[0]] - np.float32(values[0]))
            for adjust in beam.adjustments:
                adjust(adjusted[0], beam.tokens)
            tokens = backend.score(adjusted, [0], [0], [self._breadth])[0][2]
            values = adjusted[0, tokens].tolist()
        found = [(token, v) for token, v in zip(tokens, values, strict=True) if math.isfinite(v)]
        reported: list[Logprobs] = [{token: Logprob(value, 0)} for token, value in found]
        if params.logprobs is not None and found:
            source = adjusted if params.logprobs_mode == "processed" else logits
            wanted = [token for token, _ in found]
            scores = backend.score(source, [0] * len(found), wanted, [params.logprobs] * len(found))
            reported = list(map(to_logprobs, wanted, scores))
        self._candidates[beam] = [
            _Candidate(beam.score + value, token, logprobs)
            for (token, value), logprobs in zip(found, reported, strict=True)
        ]

    def advance(self) -> None:
        """After a step in which some beams were scored."""
        request = self._request
        if len(self._candidates) < len(request.choices):
            # Their pages may be what the others wait for. They come back as hits.
            for beam in self._candidates:
                self._stop(beam)
            return
        parents = self._choose()
        self._candidates = {}
        if not parents or self._cannot_improve(next(iter(parents))):
            parents = {}
        for beam in request.choices:
            if beam not in parents.values():
                self._stop(beam)
        heirs = {parent: child for child, parent in parents.items()}
        for child, parent in parents.items():
            self._choices[child.sequence] = child
            if heirs[parent] is child and parent.sequence in self._choices:
                del self._choices[parent.sequence]
                self._scheduler.hand_over(parent.sequence, child.sequence)
            else:
                self._scheduler.fork(parent.sequence, child.sequence)
        if parents:
            request.choices = list(parents)
        elif self._finished:
            request.choices, request.unfinished = self._finished, 0
        else:
            raise RequestError("no beam can go on: every token is banned, or the logits hold NaN")

    def _choose(self) -> dict[Choice, Choice]:
        """The next beams, best first, each with its parent."""
        every = [(c, beam) for beam in self._request.choices for c in self._candidates[beam]]
        every.sort(key=lambda pair: -pair[0].score)
        parents: dict[Choice, Choice] = {}
        for place, (candidate, beam) in enumerate(every[: self._breadth]):
            if len(parents) == self._width:
                break
            child = beam.fork()
            child.score = candidate.score
            child.logprobs.append(candidate.logprobs)
            child.accept(candidate.token)
            if not child.finish_reason:
                parents[child] = beam
            elif place < self._width:
                self._finished.append(child)
        self._finished.sort(key=Choice.rank, reverse=True)
        del self._finished[self._width :]
        return parents

    def _cannot_improve(self, best: Choice) -> bool:
        params, length = self._params, best.generated
        if len(self._finished) < self._width:
            return False
        if params.early_stopping == 2 and (params.length_penalty or 0) > 0:
            length = self._request.spec.max_tokens
        hope = best.score / length_weight(length, params.length_penalty)
        return params.early_stopping == 1 or hope <= self._finished[-1].rank()

    def _stop(self, beam: Choice) -> None:
        if self._choices.pop(beam.sequence, None):
            self._scheduler.remove(beam.sequence)
