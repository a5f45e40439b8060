"""One step of the engine: schedule, run, sample, commit."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple

from echoic.cache.offload.offloader import Offloader
from echoic.engine.decoding.beams import BeamSearch
from echoic.engine.decoding.sampler import draw_and_check, score_prompt
from echoic.engine.decoding.speculation import Speculator
from echoic.engine.model_sequence import ModelChunk, ModelSequence
from echoic.engine.multimodal.encoder_runner import EncoderRunner
from echoic.engine.request import Choice, Request
from echoic.engine.runner import ModelRunner
from echoic.engine.scheduling.token_budget import TokenBudget
from echoic.engine.stats import StepLog, Work
from echoic.errors import EchoicError, RequestError
from echoic.graph.batch import Outputs

_NO_MEMORY = "there is not enough memory for a step; a smaller KV cache would leave more"


class _Sampled(NamedTuple):
    due: list[tuple[Choice, range]]
    """The choices that drew, each with its rows of logits."""
    moved: list[Choice]
    accepted: int


class Engine:
    """Owns the open requests, and moves them on step by step. Only its own thread may use it.

    Every request that is added gets a last update, and what fails in one request ends no other.
    """

    def __init__(
        self,
        runner: ModelRunner,
        token_budget: TokenBudget,
        encoder_runner: EncoderRunner | None,
        speculator: Speculator | None,
        offloader: Offloader | None,
    ) -> None:
        self.runner, self.scheduler = runner, runner.scheduler
        self.encoder_runner, self.offloader = encoder_runner, offloader
        self.stats = StepLog(self.scheduler, encoder_runner)
        self.requests: dict[int, Request] = {}
        self.token_budget = token_budget
        self._choices: dict[ModelSequence, Choice] = {}
        self._searches: dict[Request, BeamSearch] = {}
        self._speculator = speculator
        self._helper = ThreadPoolExecutor(1, "echoic-masks")

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.requests[request.id] = request
            if request.spec.params.use_beam_search and request.spec.max_tokens:
                self._searches[request] = BeamSearch(request, self.scheduler, self._choices)
            for choice in request.choices:
                self._choices[choice.sequence] = choice
                self.scheduler.add(choice.sequence)
        self.stats.refresh()

    def abort(self, request_id: int) -> None:
        if request := self.requests.get(request_id):
            ended = self._cancel(request)
            if self.encoder_runner and not self._choices:
                self.encoder_runner.drop_job()
            self.stats.record(Work(), 0, 0)
            self._report(request, ended)

    def abandon(self, error: EchoicError | None) -> None:
        """Ends every request. After an error it leaves the cache alone, which may be broken."""
        if self.encoder_runner:
            self.encoder_runner.close()
        if self.offloader:
            for sequence in [] if error else self.scheduler.running.copy():
                self.scheduler.remove(sequence)
            self.offloader.close()
        self.runner.backend.close()
        self._helper.shutdown(wait=False, cancel_futures=True)
        for request in list(self.requests.values()):
            request.error = error
            self._report(request, self._mark_cancelled(request))

    def finish_reads(self) -> None:
        if self.offloader:
            self.offloader.finish_reads()
            self.stats.refresh()

    def clear_caches(self) -> None:
        self.runner.clear()
        if self.encoder_runner:
            self.encoder_runner.cache.clear()
        if self._speculator:
            self._speculator.drafter.clear()
        self.stats.refresh()

    def forget_old_weights(self) -> None:
        """No request is open, so no page is held, but by reads for one that was aborted."""
        if self.offloader:
            self.offloader.await_reads()
        self.clear_caches()
        self.scheduler.cache.pool.evicted.clear()
        if self.offloader:
            self.offloader.rename()

    def step(self) -> bool:
        """Returns False if nothing can move on until another thread has done its part."""
        started = perf_counter()
        chunks = self._schedule(started)
        self._prepare_masks(chunks)
        try:
            outputs = self.runner.run(chunks)
            sampled = self._sample(chunks, outputs) if outputs else None
        except MemoryError:
            for sequence, _, _ in chunks:
                self._fail(sequence, RequestError(_NO_MEMORY))
            return True
        if outputs and self._speculator:
            self._speculator.drafter.observe(chunks, outputs)
        if sampled:
            self._commit(chunks, sampled, started)
        # After the decoder, so that no token waits for the encoder and a hit is known by now.
        encoder = self.encoder_runner
        return bool((encoder and encoder.work(self.scheduler.running, self._fail)) or chunks)

    def _schedule(self, now: float) -> list[ModelChunk]:
        self.scheduler.cache.pool.expire()
        chunks = self.scheduler.schedule(self.token_budget.budget(self.scheduler.running))
        for sequence in self.scheduler.admitted:
            timings = self._choices[sequence].request.output.timings
            timings.started = timings.started or now
            self.stats.refresh()
        return chunks

    def _commit(self, chunks: list[ModelChunk], sampled: _Sampled, started: float) -> None:
        """Publishes the step's positions, tells the readers, and drafts for the next step."""
        scheduler, seconds = self.scheduler, self.runner.seconds
        prompts = [
            n for s, _, n in chunks if not s.draft and (n > 1 or s.computed < s.prompt_length)
        ]
        rows, drafted = sum(n for _, _, n in chunks), sum(len(own) - 1 for _, own in sampled.due)
        self.runner.commit(chunks)
        running, changed = len(scheduler.running), self._retire(sampled.moved)

        self.token_budget.record(rows, sum(prompts), seconds)
        counts = len(chunks), len(prompts), sum(prompts), drafted, sampled.accepted
        work = Work(perf_counter() - started, seconds, *counts)
        self.stats.record(work, scheduler.preempted, max(0, running - len(scheduler.running)))
        for request, choices in changed.items():
            self._report(request, choices)

        unfinished = [choice for choice, _ in sampled.due if not choice.finish_reason]
        if self._speculator:
            self._speculator.record_step(rows, sum(prompts), seconds)
            self._speculator.draft(unfinished)
            for choice in (own for own, _ in sampled.due if own.finish_reason):
                self._speculator.drafter.finish(choice)
        for choice in unfinished:
            choice.draft_known_tokens()

    def _fail(self, sequence: ModelSequence, error: EchoicError) -> None:
        if choice := self._choices.get(sequence):
            choice.request.error = error
            self.abort(choice.request.id)

    def _report_token(self, choice: Choice) -> None:
        """A stream gets its tokens one by one, so that speculation changes none of its updates."""
        self._report(choice.request, [choice])

    def _prepare_masks(self, chunks: list[ModelChunk]) -> None:
        """Another thread works them out while the model runs."""
        if guided := [c for s, _, _ in chunks if (c := self._choices[s]).mask]:
            self._helper.submit(lambda: [c.mask and c.mask.prepare(c.tokens) for c in guided])

    def _sample(self, chunks: list[ModelChunk], outputs: Outputs) -> _Sampled:
        """Scores prompts and beams, and gives each other choice at its end its next tokens."""
        due, moved, row, logits = [], [], 0, outputs.logits
        for sequence, _, count in chunks:
            start, end = sequence.logits_from, sequence.computed + count
            if end <= start:
                continue
            choice = self._choices[sequence]
            request = choice.request
            if start < sequence.prompt_length and request.scores_prompt and not choice.index:
                score_prompt(self.runner.backend, logits, choice, row, range(start, end))
            if reader := request.spec.reader:
                reader.read(outputs, slice(row, row + end - start), self.runner.head)
            row += end - start
            if (drafted := end - len(sequence.tokens)) < 0:
                continue
            moved.append(choice)
            choice.steps += 1
            if not choice.generated:
                timings = request.output.timings
                timings.first_token = timings.first_token or perf_counter()
            if not request.spec.max_tokens:
                choice.finish_reason = "length"
            elif search := self._searches.get(request):
                with _failing(request):
                    search.score(self.runner.backend, choice, logits[row - 1 : row])
            else:
                due.append((choice, range(row - 1 - drafted, row)))
        accepted = draw_and_check(self.runner.backend, logits, due, self._report_token)
        return _Sampled(due, moved, accepted)

    def _retire(self, moved: list[Choice]) -> dict[Request, list[Choice]]:
        """Removes the choices that have ended. Returns those with news for their reader."""
        changed: dict[Request, list[Choice]] = {}
        for choice in moved:
            request = choice.request
            if request in self._searches and request not in changed and not request.error:
                changed[request] = []
                with _failing(request):
                    self._searches[request].advance()
            if request.error:
                changed.setdefault(request, []).extend(self._cancel(request))
            elif choice.finish_reason or request.spec.streaming:
                if choice.finish_reason:
                    self._remove(choice)
                changed.setdefault(request, []).append(choice)
        return changed

    def _remove(self, choice: Choice) -> None:
        self.scheduler.remove(choice.sequence)
        del self._choices[choice.sequence]
        choice.request.unfinished -= 1

    def _cancel(self, request: Request) -> list[Choice]:
        ended = self._mark_cancelled(request)
        for choice in ended:
            if self._choices.pop(choice.sequence, None):
                self.scheduler.remove(choice.sequence)
        return ended

    def _mark_cancelled(self, request: Request) -> list[Choice]:
        """A beam that waits for the others is in no scheduler, and has not ended either."""
        ended = [c for c in request.choices if c.sequence in self._choices or not c.finish_reason]
        for choice in ended:
            choice.finish_reason = choice.finish_reason or "cancelled"
        request.unfinished = 0
        return ended

    def _report(self, request: Request, changed: list[Choice]) -> None:
        update = request.take_update(changed)
        if update is None:
            return
        if update.finished:
            del self.requests[request.id]
            self._searches.pop(request, None)
            request.choices.clear()  # Breaks a cycle, so that its memory is freed at once.
        request.output._deliver(update)


@contextmanager
def _failing(request: Request) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        request.error = request.error or error
