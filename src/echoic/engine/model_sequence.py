"""A sequence, as the model sees it. The scheduler carries it, and reads none of these fields."""

from dataclasses import dataclass

from echoic.engine.multimodal.attention_capture import AttentionCapture
from echoic.engine.multimodal.media_state import MediaState
from echoic.engine.scheduling.scheduler import Chunk, Scheduler
from echoic.engine.scheduling.sequence import Sequence
from echoic.graph.adapters import Adapter
from echoic.inputs.encoder_prompt import EncoderPrompt


@dataclass(eq=False, slots=True)
class ModelSequence(Sequence):
    adapter: Adapter | None = None
    media: MediaState | None = None
    source: EncoderPrompt | None = None
    """An encoder's input, which all its positions attend to."""
    capture: AttentionCapture | None = None

    def __post_init__(self) -> None:
        Sequence.__post_init__(self)  # A dataclass with slots has no bare `super()`.
        self.source_length = self.source.length if self.source else 0
        self.spans = self.media.spans if self.media else []

    def ready_until(self, end: int) -> int:
        return self.media.ready_until(self.computed, end) if self.media else end


ModelChunk = Chunk[ModelSequence]
ModelScheduler = Scheduler[ModelSequence]
