"""One step of the engine: schedule, run, update. Only one thread may use it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from time import perf_counter

from echoic.engine.batch import build_batch, copy_pages
from echoic.engine.decoding.beams import BeamSearch
from echoic.engine.decoding.sampler import draw_and_check, score_prompt
from echoic.engine.decoding.speculation import Speculator
from echoic.engine.multimodal.attention_capture import StepCaptures
from echoic.engine.multimodal.encoder_runner import EncoderRunner
from echoic.engine.offloader import Offloader
from echoic.engine.request import Choice, Request
from echoic.engine.scheduling.scheduler import Chunk, Scheduler
from echoic.engine.scheduling.sequence import Sequence
from echoic.engine.scheduling.token_budget import TokenBudget
from echoic.engine.stats import StepLog, Work
from echoic.errors import EchoicError, RequestError
from echoic.graph.ops import Backend, Batch, Logits

_NO_MEMORY = "there is not enough memory for a step; a smaller KV cache would leave more"


class Engine:
    def __init__(
        self,
        backend: Backend,
        scheduler: Scheduler,
        token_budget: TokenBudget,
        encoder_runner: EncoderRunner | None,
        speculator: Speculator | None,
        offloader: Offloader | None,
    ) -> None:
        self.offloader = offloader
        self.encoder_runner = encoder_runner
        self.backend = backend
        self.scheduler = scheduler
        self.stats = StepLog(scheduler, encoder_runner)
        self.requests: dict[int, Request] = {}
        self.token_budget = token_budget
        self._choices: dict[Sequence, Choice] = {}
        self._searches: dict[Request, BeamSearch] = {}
        self._speculator = speculator
        self._helper = ThreadPoolExecutor(1, "echoic-masks")

    def add(self, request: Request) -> None:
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
        self._helper.shutdown(wait=False, cancel_futures=True)
        for request in list(self.requests.values()):
            request.error = error
            self._report(request, self._mark_cancelled(request))

    def finish_reads(self) -> None:
        if self.offloader:
            self.offloader.finish_reads()
            self.stats.refresh()

    def clear_caches(self) -> None:
        self.scheduler.cache.clear()
        if self.encoder_runner:
            self.encoder_runner.cache.clear()
        if self._speculator:
            self._speculator.drafter.clear()
        self.stats.refresh()

    def step(self) -> bool:
        """Returns False if nothing can move on until another thread has done its part."""
        started, scheduler = perf_counter(), self.scheduler
        scheduler.cache.pool.expire()
        chunks = scheduler.schedule(self.token_budget.budget(scheduler.running))
        for sequence in scheduler.admitted:
            timings = self._choices[sequence].request.output.timings
            timings.started = timings.started or started
            self.stats.refresh()
        if not self._run(chunks, started):
            return True  # Cancelled; the shutdown is in the inbox.
        # After the decoder, so that no token waits for the encoder and a hit is known by now.
        encoded = self.encoder_runner is not None and self.encoder_runner.work(
            scheduler.running, self._fail
        )
        return bool(chunks) or encoded

    def _fail(self, sequence: Sequence, error: EchoicError) -> None:
        request = self._choices[sequence].request
        request.error = error
        self.abort(request.id)

    def _run(self, chunks: list[Chunk], started: float) -> bool:
        scheduler = self.scheduler
        batch = build_batch(chunks, scheduler.cache.layout)
        self._prepare_masks(chunks)
        scheduled = perf_counter()
        copy_pages(scheduler.cache, self.backend)
        if self.offloader:
            self.offloader.start_reads()
        if not chunks:
            return True
        prompt_chunks = [
            n for s, _, n in chunks if not s.draft and (n > 1 or s.computed < s.prompt_length)
        ]
        drafted = sum(n - 1 for s, _, n in chunks if s.draft)
        try:
            logits = self._forward(batch, chunks)
            if logits is None:
                return False
            model_seconds = perf_counter() - scheduled
            due, moved = self._read_rows(chunks, logits)
            accepted = draw_and_check(self.backend, logits, due, self._report_token)
        except MemoryError:
            for sequence, _, _ in chunks:
                if sequence in self._choices:
                    self._fail(sequence, RequestError(_NO_MEMORY))
            return True
        scheduler.advance(chunks)
        running = len(scheduler.running)
        changed = self._retire(moved)

        prompt_tokens = sum(prompt_chunks)
        self.token_budget.record(len(batch.tokens), prompt_tokens, model_seconds)
        seconds = perf_counter() - started
        work = Work(
            seconds,
            model_seconds,
            len(chunks),
            len(prompt_chunks),
            prompt_tokens,
            drafted,
            accepted,
        )
        self.stats.record(work, scheduler.preempted, max(0, running - len(scheduler.running)))
        for request, choices in changed.items():
            self._report(request, choices)
        unfinished = [choice for choice, _ in due if not choice.finish_reason]
        if self._speculator:
            self._speculator.record_step(len(batch.tokens), prompt_tokens, model_seconds)
            self._speculator.draft(unfinished)
        for choice in unfinished:
            choice.draft_known_tokens()
        return True

    def _report_token(self, choice: Choice) -> None:
        """A stream gets its tokens one by one, so that speculation changes none of its updates."""
        self._report(choice.request, [choice])

    def _prepare_masks(self, chunks: list[Chunk]) -> None:
        """Another thread works them out while the model runs."""
        if guided := [c for s, _, _ in chunks if (c := self._choices[s]).mask]:
            self._helper.submit(lambda: [c.mask and c.mask.prepare(c.tokens) for c in guided])

    def _forward(self, batch: Batch, chunks: list[Chunk]) -> Logits | None:
        watches = [sequence.capture for sequence, _, _ in chunks]
        if not any(watches):
            return self.backend.forward(batch)
        capturing = StepCaptures(batch, watches)
        logits = self.backend.forward(capturing.batch)
        capturing.keep()
        return logits

    def _read_rows(
        self, chunks: list[Chunk], logits: Logits
    ) -> tuple[list[tuple[Choice, range]], list[Choice]]:
        """Scores prompts and beams. Returns who is due a draw from which rows, and who moves on."""
        due, moved, row = [], [], 0
        for sequence, _, count in chunks:
            start, end = sequence.logits_from, sequence.computed + count
            if end <= start:
                continue
            choice = self._choices[sequence]
            request = choice.request
            if start < sequence.prompt_length and request.scores_prompt and not choice.index:
                score_prompt(self.backend, logits, choice, row, range(start, end))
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
                    search.score(self.backend, choice, logits[row - 1 : row])
            else:
                due.append((choice, range(row - 1 - drafted, row)))
        return due, moved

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
