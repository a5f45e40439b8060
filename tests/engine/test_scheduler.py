"""The scheduler stands alone: it needs no model, and stays short."""

import ast
from pathlib import Path

from echoic.cache import KvCache
from echoic.config import SchedulerConfig
from echoic.engine import scheduling
from echoic.engine.scheduling.scheduler import Scheduler
from echoic.engine.scheduling.sequence import Sequence
from echoic.graph.attention import Full
from echoic.graph.storage import KV, PageLayout

SOURCES = [path.read_text() for path in Path(scheduling.__file__).parent.glob("*.py")]


def test_it_imports_only_the_cache_and_settings():
    imported = {
        node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
        for source in SOURCES
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    others = {name for name in imported if name.startswith("echoic") and "scheduling" not in name}
    assert others == {"echoic.cache", "echoic.config", "echoic.outputs", "echoic.retention"}


def test_all_of_it_is_no_longer_than_one_file_may_be():
    assert sum(len(source.splitlines()) for source in SOURCES) <= 500


def test_no_chunk_cuts_a_span():
    scheduler = Scheduler(KvCache(PageLayout([KV(Full(), 1, 1)], 4), 20), SchedulerConfig(), 1)
    scheduler.add(sequence := Sequence(list(range(30)), 30, 29, spans=[range(8, 20)]))
    ends = []
    while sequence.computed < 30:
        scheduler.advance(scheduler.schedule(5))
        ends.append(sequence.computed)
    assert ends == [5, 8, 20, 25, 30]
