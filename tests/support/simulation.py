"""The real scheduler, cache and model runner, around a stand-in for the back end.

The stand-in writes into each slot a hash of all that the slot depends on, and checks every slot
that it reads. It has its own statement of which keys a position sees.
"""

import pickle
from collections import Counter
from concurrent.futures import wait
from types import SimpleNamespace

from echoic.cache import KvCache
from echoic.cache.events import EventLog
from echoic.cache.offload.offloader import Offloader
from echoic.config import SchedulerConfig
from echoic.engine.model_sequence import ModelSequence
from echoic.engine.runner import ModelRunner
from echoic.engine.scheduling.scheduler import Scheduler
from echoic.engine.snapshot_marks import snapshot_marks
from echoic.graph.attention import Chunked, Window
from echoic.graph.batch import Outputs
from echoic.graph.storage import KV, PageLayout, Recurrent
from echoic.inputs.encoder_prompt import EncoderPrompt
from echoic.retention import Retention

from support.tiers import Mirror, mirror_of

_PAGE_BYTES = 1024
END_OF_TURN = 2


def visible(kind, position):
    if isinstance(kind, Window):
        recent = position - (kind.size - kind.sinks)
        return [key for key in range(position + 1) if key < kind.sinks or key > recent]
    if isinstance(kind, Chunked):
        return [key for key in range(position + 1) if key // kind.size == position // kind.size]
    return list(range(position + 1))


def is_decoding(sequence):
    return sequence.prompt_length <= sequence.logits_from == len(sequence.tokens) - 1


def prefix_hashes(sequence):
    hashes = [hash(sequence.root or 0)]
    for token in sequence.tokens + sequence.draft:
        hashes.append(hash((hashes[-1], token)))
    return hashes[1:]


class Simulation:
    def __init__(
        self,
        layers,
        block,
        blocks,
        *,
        budget=64,
        max_batch_size=8,
        config=None,
        crosses=False,
        tier=None,
        state=0,
        **reuse,
    ):
        storage = [KV(rule, 1, 3 if isinstance(rule, Chunked) else 2) for rule in layers]
        storage += [Recurrent(1, 1, 1, 1, 1)] * (state > 0)
        # A state takes about so many times the bytes of a layer's block.
        scale = 64 // max(state, 1)
        self.layout = PageLayout(storage, block, lambda own: own.head_size * scale, crosses)
        pages = blocks * self.layout.pages_per_full_block + 2 * self.layout.state_pages
        self.cache = KvCache(self.layout, pages, **reuse)
        self.events, self.mirror = EventLog(self.cache, 10**6, 10_000), Mirror()
        self.offloader = Offloader([tier], bytes, self.cache, self, None) if tier else None
        config = config or SchedulerConfig()
        self.scheduler = Scheduler(self.cache, config, max_batch_size, self.offloader)
        self.runner = ModelRunner(self, SimpleNamespace(run=self._forward), self.scheduler)
        self.budget = budget
        self.memory = {}
        self.preempted = []
        self.fetched = self.encoded = self.rejected = self.forked = 0

    @property
    def live(self):
        return self.scheduler.running + self.scheduler.waiting

    def add(self, prompt, outputs=1, *, root=None, open_ended=False, logits_from=None, keep=()):
        """Returns the sequence, or None if it could never fit."""
        source = None
        if self.layout.cross:  # The root stands for the encoder's input.
            source = EncoderPrompt(b"", 3 + 7 * (root or 0), load=None)
        capacity = self.cache.capacity(10_000, source.length if source else 0)
        if len(prompt) > capacity:
            return None
        final = min(len(prompt) + outputs - 1, capacity)
        first = len(prompt) - 1 if logits_from is None else min(logits_from, len(prompt) - 1)
        sequence = ModelSequence(list(prompt), final, first, open_ended, root, source=source)
        sequence.retention = Retention(keep)
        sequence.marks = {*snapshot_marks(prompt, [END_OF_TURN], None), first}
        self.scheduler.add(sequence)
        return sequence

    def run(self, prompt=None, outputs=1, **options):
        sequence = prompt and self.add(prompt, outputs, **options)
        for _ in range(20_000):
            if not self.live:
                self._finish_reads()
                assert self.cache.pool.held == 0
                return sequence
            self.step()
        raise AssertionError("a request never ends")

    def step(self):
        self._finish_reads()
        before = list(self.scheduler.running)
        chunks = self.scheduler.schedule(self.budget)
        self.preempted += [sequence for sequence in before if sequence.table is None]
        awaiting = [sequence for sequence in self.scheduler.running if sequence.awaits_source]
        fetching = self.offloader and self.offloader._fetches
        assert (
            (not awaiting and not fetching) <= sum(count for _, _, count in chunks) <= self.budget
        )
        self._scheduled = [sequence for sequence, _, _ in chunks]
        self.runner.run(chunks)
        for sequence, _, count in chunks:
            self._draw(sequence, sequence.computed + count - len(sequence.tokens))
        self.runner.commit(chunks)
        for sequence, _, _ in chunks:
            if len(sequence.tokens) > sequence.final_length:
                self.scheduler.remove(sequence)
        for sequence in awaiting[:1]:
            self.encoded += 1
            sequence.table.cross.filled = True
            for place, page in enumerate(sequence.table.cross.pages):
                self.memory[page] = {"cross": (sequence.root, place)}
        self.check_accounts()

    def copy_page(self, source, destination):
        self.memory[destination] = dict(self.memory[source])

    def export_pages(self, pages):
        return [
            memoryview(pickle.dumps(self.memory.get(page, {})).ljust(_PAGE_BYTES)) for page in pages
        ]

    def import_pages(self, pages, fill):
        buffers = [memoryview(bytearray(_PAGE_BYTES)) for _ in pages]
        whole = fill(buffers)
        for page, buffer in zip(pages, buffers, strict=True):
            self.memory[page] = pickle.loads(buffer) if whole else {}
        self.fetched += whole
        return whole

    def _finish_reads(self):
        if self.offloader:
            wait([read for fetch in self.offloader._fetches for read in fetch.reads])
            self.offloader.finish_reads()

    def guess(self, numbers):
        """Gives drafts to the sequences that decode. Most of their tokens are right."""
        for sequence in filter(is_decoding, self.scheduler.running):
            sequence.draft = []
            for _ in range(min(numbers.randrange(7), sequence.final_length - len(sequence.tokens))):
                sequence.draft.append(prefix_hashes(sequence)[-1] % 3 + (numbers.random() < 0.2))

    def fork(self, numbers):
        """As a beam does: the child has another last token."""
        if parents := list(filter(is_decoding, self.scheduler.running)):
            parent = numbers.choice(parents)
            is_level = parent.computed == parent.logits_from
            if is_level and parent.table.blocks == -(-parent.computed // self.layout.block):
                child = parent.twin()
                child.tokens[-1], child.draft, child.open_ended = 7, [], True
                self.scheduler.fork(parent, child)
                self.forked += child.table is not None

    def _draw(self, sequence, guesses):
        rows = prefix_hashes(sequence)[len(sequence.tokens) - 1 :]
        for place in range(guesses + 1):
            sequence.tokens.append(rows[place] % 3)
            if place < guesses and sequence.tokens[-1] != sequence.draft[place]:
                self.rejected += 1
                break

    def _forward(self, batch):
        block, sequences = self.layout.block, self._scheduled
        wanted_rows, reads, writes = [], [], []
        for span, (sequence, (row, slot, rows)) in enumerate(
            zip(sequences, batch.spans, strict=True)
        ):
            assert (
                batch.tokens[row : row + rows]
                == (sequence.tokens + sequence.draft)[slot : slot + rows]
            )
            assert batch.positions[row : row + rows] == list(range(slot, slot + rows))
            wanted_rows += [row + n for n in range(rows) if slot + n >= sequence.logits_from]
            hashes = prefix_hashes(sequence)
            if self.layout.state_pages:
                writes += self._advance_state(batch.states[span], hashes, slot, rows)
            if sequence.source:
                keys, tables, size = batch.kinds[-1]
                length, pages = sequence.source.length, tables[span][0]
                assert keys[row : row + rows] == [(0, 0, length, 0)] * rows
                assert len(pages) == -(-length // block) * size
                reads += [
                    (self.memory[p], "cross", (sequence.root, n)) for n, p in enumerate(pages)
                ]
            for (kind, *_), (keys, tables, size) in zip(
                self.layout.kinds, batch.kinds, strict=False
            ):
                pages, gap_start, gap = tables[span]
                needed = set()
                for offset in range(rows):
                    lead_end, begin, end, _ = keys[row + offset]
                    seen = [*range(lead_end), *range(begin, end)]
                    assert seen == visible(kind, slot + offset)
                    needed.update(seen)
                for key in needed:
                    assert not gap_start <= key // block < gap_start + gap
                    entry = key // block - (gap if key // block >= gap_start else 0)
                    for part in range(size):
                        page = self.memory.setdefault(pages[entry * size + part], {})
                        if key >= slot:
                            page.pop("cross", None), page.pop("state", None)
                            page[key % block] = (hashes[key], kind, part)
                        reads.append((page, key % block, (hashes[key], kind, part)))
        assert batch.output_rows == wanted_rows
        assert len(dict(writes)) == len(writes)
        self.memory.update(writes)
        for page, place, expected in reads:  # After all writes, as in the kernels.
            assert page.get(place) == expected
        return Outputs()

    def _advance_state(self, table, hashes, slot, rows):
        """The state is the hash of its prefix. Returns the pages to write, with their contents."""
        assert len(table.pages) == self.layout.state_pages
        for part, page in enumerate(table.pages if slot else ()):
            assert self.memory[page] == {"state": (hashes[slot - 1], part)}
        assert all(0 < done <= rows for done, _ in table.saves)
        return [
            (page, {"state": (hashes[slot + done - 1], part)})
            for done, pages in table.saves
            for part, page in enumerate(pages)
        ]

    def check_accounts(self):
        pool = self.cache.pool
        tables = [sequence.table for sequence in self.scheduler.running]
        holders = Counter(e for table in tables for kind in table.kinds for e in kind.entries)
        holders.update(table.cross for table in tables if table.cross)
        holders.update(e for table in tables if table.state for e in table.state.entries)
        fetches = self.offloader._fetches if self.offloader else []
        holders.update(entry for fetch in fetches for _, entry in fetch.held)
        self.mirror.apply(self.events.drain(0))
        assert self.mirror.blocks == mirror_of(self.cache.tree)
        crossing = {root.entries[0] for root in self.cache.tree.roots.values()} | {
            table.cross for table in tables
        }
        assert sum(len(entry.pages) for entry in crossing if entry) <= self.cache.cross.limit
        nodes = list(self.cache.tree)
        cached = [e for node in nodes for e in node.entries if e and e not in holders]
        assert all(entry.holders == holders[entry] for entry in (*holders, *cached))
        assert all(node.children or node.users or any(node.entries) for node in nodes)
        assert sum(len(entry.pages) for entry in holders) == pool.held
        assert sum(len(entry.pages) for entry in cached) == pool.cached
        assert pool.free + pool.cached + pool.held == pool.total
        pages = [page for entry in (*holders, *cached) for page in entry.pages]
        assert len(pages) == len(set(pages))
        assert all(0 <= page < pool.total for page in pages)
