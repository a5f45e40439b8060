"""Running one step's chunks through a model."""

from time import perf_counter

from echoic.backends.base import Backend, Program
from echoic.engine.batch import build_batch
from echoic.engine.model_sequence import ModelChunk, ModelScheduler
from echoic.graph.batch import Outputs


class ModelRunner:
    """The only way from a scheduler's chunks to a back end, for a target and a draft model alike.

    Pages are copied before anything may write to their sources, and nothing is published before
    `commit`. So a step that is never committed leaves none of its work in the cache. For the
    engine's thread.
    """

    def __init__(self, backend: Backend, program: Program, scheduler: ModelScheduler) -> None:
        self.backend, self.program, self.scheduler = backend, program, scheduler
        self.head: Program | None = None
        """The layers after an embedder's pooling."""
        self.seconds = 0.0
        """What the latest pass took."""

    def run(self, chunks: list[ModelChunk]) -> Outputs | None:
        """After every `schedule`. None if there are no chunks, or the back end is cancelled."""
        cache, batch = self.scheduler.cache, build_batch(chunks, self.scheduler.cache.layout)
        started = perf_counter()
        for source, destination in cache.copies:
            self.backend.copy_page(source, destination)
        cache.copies.clear()
        if self.scheduler.prefetcher:
            self.scheduler.prefetcher.start_reads()
        outputs = self.program.run(batch) if chunks else None
        self.seconds = perf_counter() - started
        if outputs and batch.captures:
            rows = iter(outputs.probabilities)
            for sequence, _, count in chunks:
                if sequence.capture:
                    sequence.capture.keep(sequence.computed, count, rows)
        return outputs

    def clear(self) -> None:
        """Forgets what is cached, and no request holds."""
        self.scheduler.cache.clear()

    def commit(self, chunks: list[ModelChunk]) -> None:
        """Once the draws have joined the tokens. Rejected drafts are rolled back."""
        self.scheduler.advance(chunks)
