"""A speech model: what all its transcriptions share."""

import threading

from echoic.engine.build import Assembly
from echoic.errors import CheckpointError, ConfigError, RequestError
from echoic.inputs.audio.clips import ClipReader
from echoic.speech.vocabulary import Vocabulary

_MOST_WINDOWS = 8
_MOST_DEFAULT_LAYERS = 4


class Listener:
    def __init__(self, parts: Assembly) -> None:
        reader, tokenizer = parts.input_processor.source_reader, parts.input_processor.tokenizer
        if not isinstance(reader, ClipReader):
            raise RequestError(f"{parts.model.files.name} is no speech model, such as Whisper")
        if tokenizer is None:
            raise ConfigError("transcription needs a tokenizer, and none was loaded")
        self.parts = parts
        self.reader = reader
        self.vocabulary = Vocabulary(tokenizer, parts.model.generation, reader.vocab_size)
        # More would evict each other's encoder pass between two requests.
        fitting = parts.input_processor.pool_capacity // (reader.positions + reader.max_positions)
        self.most_windows = max(1, min(_MOST_WINDOWS, fitting))
        self.turns = threading.Semaphore(self.most_windows)
        """Each window that is being decoded holds one."""

    def alignment_heads(self) -> list[tuple[int, int]]:
        """Pairs of a layer and a head: those that the checkpoint names, or the last layers'."""
        model = self.parts.model
        layers, heads = len(model.config.kinds), model.config.heads
        every = [(layer, head) for layer in range(layers) for head in range(heads)]
        named = model.generation.get("alignment_heads")
        if not named:
            return every[max(layers // 2, layers - _MOST_DEFAULT_LAYERS) * heads :]
        found = [pair for pair in every if isinstance(named, list) and list(pair) in named]
        if not found:
            raise CheckpointError("alignment_heads names none of the decoder's heads")
        return found
