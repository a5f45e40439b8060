"""One step of the engine: schedule, run, update. Only one thread may use it."""

from time import perf_counter

from echoic.engine.batch import build_batch
from echoic.engine.encoding import Encoding
from echoic.engine.pacing import Pacer
from echoic.engine.request import Choice, Request
from echoic.engine.sampler import draw_tokens, score_prompt
from echoic.engine.scheduler import Chunk, Scheduler
from echoic.engine.sequence import Sequence
from echoic.engine.stats import StepLog
from echoic.engine.watching import StepWatches
from echoic.errors import EchoicError
from echoic.ops import Backend, Batch, Floats


class Engine:
    def __init__(
        self, backend: Backend, scheduler: Scheduler, pacer: Pacer, encoding: Encoding | None
    ) -> None:
        self.encoding = encoding
        self.backend = backend
        self.scheduler = scheduler
        self.stats = StepLog(scheduler, encoding)
        self.requests: dict[int, Request] = {}
        self.pacer = pacer
        self._choices: dict[Sequence, Choice] = {}

    def add(self, request: Request) -> None:
        self.requests[request.id] = request
        for choice in request.choices:
            self._choices[choice.sequence] = choice
            self.scheduler.add(choice.sequence)
        self.stats.refresh()

    def abort(self, request_id: int) -> None:
        if request := self.requests.get(request_id):
            ended = self._cancel(request)
            if self.encoding and not self._choices:
                self.encoding.drop_job()
            self.stats.record((0.0, 0.0, 0, 0, 0), 0, 0)
            self._report(request, ended)

    def abandon(self, error: EchoicError | None) -> None:
        """Ends every request without touching the cache, which may be broken."""
        if self.encoding:
            self.encoding.close()
        for request in list(self.requests.values()):
            ended = [choice for choice in request.choices if choice.sequence in self._choices]
            for choice in ended:
                choice.finish_reason = choice.finish_reason or "cancelled"
            request.error, request.unfinished = error, 0
            self._report(request, ended)

    def clear_caches(self) -> None:
        self.scheduler.cache.clear()
        if self.encoding:
            self.encoding.cache.clear()
        self.stats.refresh()

    def step(self) -> bool:
        """Returns False if nothing can move on until pixels are ready."""
        started, scheduler = perf_counter(), self.scheduler
        chunks = scheduler.schedule(self.pacer.budget(scheduler.running))
        for sequence in scheduler.admitted:
            timings = self._choices[sequence].request.output.timings
            timings.started = timings.started or started
            self.stats.refresh()
        if not self._run(chunks, started):
            return True  # Cancelled; the shutdown is in the inbox.
        # After the decoder, so that no token waits for the encoder and a hit is known by now.
        encoded = self.encoding is not None and self.encoding.work(scheduler.running, self._fail)
        return bool(chunks) or encoded

    def _fail(self, sequence: Sequence, error: EchoicError) -> None:
        request = self._choices[sequence].request
        request.error = error
        self.abort(request.id)

    def _run(self, chunks: list[Chunk], started: float) -> bool:
        scheduler, cache = self.scheduler, self.scheduler.cache

        batch = build_batch(chunks, cache.layout)
        scheduled = perf_counter()
        for source, destination in cache.copies:
            self.backend.copy_page(source, destination)
        cache.copies.clear()
        if not chunks:
            return True
        logits = self._forward(batch, chunks)
        if logits is None:
            return False

        model_seconds = perf_counter() - scheduled

        prompt_chunks = [n for s, _, n in chunks if n > 1 or s.computed < s.prompt_length]
        due, moved = self._read_rows(chunks, logits)
        scheduler.advance(chunks)
        if due:
            draw_tokens(self.backend, logits, due)
        running = len(scheduler.running)
        changed = self._retire(moved)

        prompt_tokens = sum(prompt_chunks)
        self.pacer.record(len(batch.tokens), prompt_tokens, model_seconds)
        seconds = perf_counter() - started
        work = (seconds, model_seconds, len(chunks), len(prompt_chunks), prompt_tokens)
        self.stats.record(work, scheduler.preempted, running - len(scheduler.running))
        for request, choices in changed.items():
            self._report(request, choices)
        return True

    def _forward(self, batch: Batch, chunks: list[Chunk]) -> Floats | None:
        watches = [sequence.watch for sequence, _, _ in chunks]
        if not any(watches):
            return self.backend.forward(batch)
        watching = StepWatches(batch, watches)
        logits = self.backend.forward(watching.batch)
        watching.keep()
        return logits

    def _read_rows(
        self, chunks: list[Chunk], logits: Floats
    ) -> tuple[list[tuple[Choice, int]], list[Choice]]:
        """Scores prompts. Returns the choices due a token with their rows, and all that move on."""
        due, moved, row = [], [], 0
        for sequence, _, count in chunks:
            start, end = sequence.logits_from, sequence.computed + count
            if end <= start:
                continue
            choice = self._choices[sequence]
            if start < sequence.prompt_length and choice.request.scores_prompt and not choice.index:
                score_prompt(self.backend, logits, choice, row, range(start, end))
            row += end - start
            if end == len(sequence.tokens):
                moved.append(choice)
                if not choice.generated:
                    timings = choice.request.output.timings
                    timings.first_token = timings.first_token or perf_counter()
                if choice.request.spec.max_tokens:
                    due.append((choice, row - 1))
                else:
                    choice.finish_reason = "length"
        return due, moved

    def _retire(self, moved: list[Choice]) -> dict[Request, list[Choice]]:
        """Removes the choices that have ended. Returns those with news for their reader."""
        changed: dict[Request, list[Choice]] = {}
        for choice in moved:
            request = choice.request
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
        ended = [choice for choice in request.choices if choice.sequence in self._choices]
        for choice in ended:
            choice.finish_reason = choice.finish_reason or "cancelled"
            self._remove(choice)
        return ended

    def _report(self, request: Request, changed: list[Choice]) -> None:
        update = request.take_update(changed)
        if update is None:
            return
        if update.finished:
            del self.requests[request.id]
            request.choices.clear()  # Breaks a cycle, so that its memory is freed at once.
        request.output._deliver(update)
