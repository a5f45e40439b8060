"""A speech model: what all its transcriptions share."""

import threading

from echoic.engine.client import EngineClient
from echoic.errors import CheckpointError, ConfigError, RequestError
from echoic.inputs.audio.clips import ClipReader
from echoic.speech.vocabulary import Vocabulary

_MOST_WINDOWS = 8
_MOST_DEFAULT_LAYERS = 4


class Listener:
    def __init__(self, client: EngineClient) -> None:
        info = client.info
        reader, tokenizer = info.inputs.source_reader, info.inputs.tokenizer
        if not isinstance(reader, ClipReader):
            raise RequestError(f"{info.name} is no speech model, such as Whisper")
        if tokenizer is None:
            raise ConfigError("transcription needs a tokenizer, and none was loaded")
        self.client = client
        self.reader = reader
        self.vocabulary = Vocabulary(tokenizer, info.generation, reader.vocab_size)
        # More would evict each other's encoder pass between two requests.
        fitting = info.inputs.pool_capacity // (reader.positions + reader.max_positions)
        self.most_windows = max(1, min(_MOST_WINDOWS, fitting))
        self.turns = threading.Semaphore(self.most_windows)
        """Each window that is being decoded holds one."""

    def alignment_heads(self) -> list[tuple[int, int]]:
        """Pairs of a layer and a head: those that the checkpoint names, or the last layers'."""
        info = self.client.info
        layers, heads = len(info.layout.layers), info.layout.all_kinds[-1].kv_heads
        every = [(layer, head) for layer in range(layers) for head in range(heads)]
        named = info.generation.get("alignment_heads")
        if not named:
            return every[max(layers // 2, layers - _MOST_DEFAULT_LAYERS) * heads :]
        found = [pair for pair in every if isinstance(named, list) and list(pair) in named]
        if not found:
            raise CheckpointError("alignment_heads names none of the decoder's heads")
        return found
