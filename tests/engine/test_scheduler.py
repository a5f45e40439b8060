"""The scheduler on bare sequences, without a model."""

from echoic.cache import KvCache
from echoic.config import SchedulerConfig
from echoic.engine.scheduling.scheduler import Scheduler
from echoic.engine.scheduling.sequence import Sequence
from echoic.graph.attention import Full
from echoic.graph.storage import KV, PageLayout


def test_no_chunk_cuts_a_span():
    scheduler = Scheduler(KvCache(PageLayout([KV(Full(), 1, 1)], 4), 20), SchedulerConfig(), 1)
    scheduler.add(sequence := Sequence(list(range(30)), 30, 29, spans=[range(8, 20)]))
    ends = []
    while sequence.computed < 30:
        scheduler.advance(scheduler.schedule(5))
        ends.append(sequence.computed)
    assert ends == [5, 8, 20, 25, 30]
