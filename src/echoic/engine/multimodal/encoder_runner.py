"""Runs the encoder a little in each step: on pictures' tiles, or on a decoder's whole source."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from echoic.backends.base import Program
from echoic.cache.offload.offloader import Offloader
from echoic.engine.batch import cross_batch, with_adapters
from echoic.engine.model_sequence import ModelSequence
from echoic.errors import RequestError
from echoic.graph.batch import EncoderInput
from echoic.graph.storage import PageLayout
from echoic.graph.weights import Floats
from echoic.inputs.encoder_prompt import EncoderPrompt
from echoic.inputs.media import Tile

CACHE_BYTES = 256 << 20
SECONDS_PER_STEP = 0.25
_OVERHEAD_BYTES = 400  # For the objects around an entry.
_TAKING_TURNS = 4  # More would all finish late, and each would keep its decoded picture.
_NO_MEMORY = "there is not enough memory to encode an input of this size"

Key = tuple[Hashable, bytes]
"""A root, and a tile's digest or a text's tokens."""


class EmbeddingCache:
    """Keeps the most recently used tiles' embeddings, up to a size."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._size = 0
        self._entries: OrderedDict[Key, Floats] = OrderedDict()

    def get(self, key: Key) -> Floats | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def add(self, key: Key, rows: Floats) -> None:
        if rows.nbytes > self._capacity or key in self._entries:
            return
        self._entries[key] = rows
        self._size += _size_of(key, rows)
        while self._size > self._capacity:
            self._size -= _size_of(*self._entries.popitem(last=False))

    def clear(self) -> None:
        self._entries.clear()
        self._size = 0


def _size_of(key: Key, rows: Floats) -> int:
    return rows.nbytes + len(key[1]) + _OVERHEAD_BYTES


@dataclass
class _Job:
    sequence: ModelSequence
    target: Tile | EncoderPrompt
    pixels: Future[EncoderInput | Floats]
    """Or a tile's embeddings, if a slower tier had them."""
    started: bool = False


class EncoderRunner:
    """One tile is in work at a time. Sequences take turns at it, tile by tile.

    It runs in the engine's thread, and owns one more that decodes and resizes.
    """

    def __init__(
        self,
        programs: Mapping[str, Program],
        width: int,
        layout: PageLayout,
        offloader: Offloader | None,
        *,
        reuse: bool,
    ) -> None:
        self.cache = EmbeddingCache(CACHE_BYTES if reuse else 0)
        self.tiles_encoded = 0
        self.wake: Callable[[], None] = lambda: None
        """Called from another thread when pixels are ready."""
        self._encoder, self._programs = programs["encoder"], programs
        self._width, self._layout, self._offloader = width, layout, offloader
        self._preprocessor = ThreadPoolExecutor(1, "echoic-pixels")
        self._job: _Job | None = None
        self._last_served = -1

    def work(
        self, running: list[ModelSequence], fail: Callable[[ModelSequence, RequestError], None]
    ) -> bool:
        """Returns whether anything has moved on."""
        moved = False
        needs: dict[ModelSequence, Tile | EncoderPrompt] = {}
        for sequence in running:
            if sequence.source and sequence.awaits_source:
                needs[sequence] = sequence.source
            elif media := sequence.media:
                media.release_before(sequence.computed)
                while tile := media.missing(sequence.computed):
                    rows = self.cache.get((sequence.root, tile.digest))
                    if rows is None:
                        needs[sequence] = tile
                        break
                    media.held[tile], moved = rows, True
        if self._job and needs.get(self._job.sequence) is not self._job.target:
            self.drop_job()
        if needs and not self._job:
            oldest = list(needs)[:_TAKING_TURNS]
            sequence = next((s for s in oldest if s.number > self._last_served), oldest[0])
            self._begin(sequence, needs[sequence])
        job = self._job
        if job is None or not job.pixels.done():
            return moved
        try:
            self._encode(job)
        except (RequestError, MemoryError) as error:
            self.drop_job()
            fail(
                job.sequence, error if isinstance(error, RequestError) else RequestError(_NO_MEMORY)
            )
        return True

    def drop_job(self) -> None:
        if self._job:
            self._job.pixels.cancel()
            self._encoder.stop()
            self._job = None

    def close(self) -> None:
        self.drop_job()
        self._preprocessor.shutdown(wait=False, cancel_futures=True)

    def _begin(self, sequence: ModelSequence, target: Tile | EncoderPrompt) -> None:
        self._last_served = sequence.number
        self._job = _Job(
            sequence, target, self._preprocessor.submit(self._prepare, sequence, target)
        )
        self._job.pixels.add_done_callback(lambda _: self.wake())

    def _prepare(
        self, sequence: ModelSequence, target: Tile | EncoderPrompt
    ) -> EncoderInput | Floats:
        rows = None
        if self._offloader and isinstance(target, Tile):
            shape = target.end - target.start, self._width
            rows = self._offloader.load_rows((sequence.root, target.digest), shape)
        return _load(target) if rows is None else rows

    def _encode(self, job: _Job) -> None:
        prepared = job.pixels.result()
        rows = self._run_encoder(job, prepared) if isinstance(prepared, EncoderInput) else prepared
        if rows is None:
            return
        if isinstance(job.target, Tile):
            self._keep_tile(job.sequence, job.target, rows)
        else:
            self._keep_source(job.sequence, rows)
        self.tiles_encoded += job.started
        self._job = None

    def _run_encoder(self, job: _Job, source: EncoderInput) -> Floats | None:
        if not job.started:
            self._encoder.start(with_adapters(source.batch(), [job.sequence]))
            job.started = True
        if not (outputs := self._encoder.resume(SECONDS_PER_STEP)):
            return None
        rows = np.ascontiguousarray(outputs.hidden[:][source.output_order])
        self._encoder.stop()
        return rows

    def _keep_tile(self, sequence: ModelSequence, tile: Tile, rows: Floats) -> None:
        assert sequence.media is not None
        sequence.media.held[tile] = rows
        self.cache.add((sequence.root, tile.digest), rows)
        if self._offloader:
            keep = sequence.retention.at(tile.start)
            self._offloader.save_rows((sequence.root, tile.digest), rows, keep)

    def _keep_source(self, sequence: ModelSequence, rows: Floats) -> None:
        entry = sequence.table.cross if sequence.table else None
        assert entry is not None
        batch = with_adapters(cross_batch(rows, entry.pages, self._layout), [sequence])
        entry.filled = bool(self._programs["cross_writer"].run(batch))


def _load(target: Tile | EncoderPrompt) -> EncoderInput:
    try:
        return target.item.load_tile(target.index) if isinstance(target, Tile) else target.load()
    except RequestError:
        raise
    except Exception as error:
        raise RequestError(f"preprocessing failed with {type(error).__name__}: {error}") from error
