from collections.abc import Sequence
from enum import Enum
from typing import overload

import numpy as np
from numpy.typing import NDArray

from echoic.graph.ops import Floats, KindBatch, SampleParams, TokenLogprobs

ROW_PADDING: int
MAX_HEAD_SIZE: int

class Format(Enum):
    float32 = ...
    float16 = ...
    bfloat16 = ...
    int8 = ...
    int4 = ...

class Activation(Enum):
    none = ...
    silu = ...
    gelu_tanh = ...
    gelu = ...
    quick_gelu = ...
    relu = ...

class Routing(Enum):
    softmax = ...
    softmax_of_chosen = ...
    sigmoid_input = ...

class Matrix:
    @property
    def bytes(self) -> int: ...

class Norm:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, weights: Floats, epsilon: float, bias: Floats, /) -> None: ...

class Pages:
    page_bytes: int
    head_size: int
    def __init__(
        self, format: Format, count: int, layers: int, heads: int, head_size: int, block: int, /
    ) -> None: ...
    def copy(self, source: int, destination: int, /) -> None: ...
    def memory(self, page: int, /) -> NDArray[np.uint8]: ...

class Memory:
    def __init__(self, size: int, /) -> None: ...

def supported_sets() -> list[str]: ...
def agrees_with_portable(name: str, /) -> bool: ...

class Device:
    def __init__(self, kernels: str, threads: int, /) -> None: ...
    def new_matrix(
        self, format: Format, outputs: int, inputs: int, gated: bool, bias: Floats, /
    ) -> Matrix: ...
    def pack(
        self, matrix: Matrix, data: NDArray[np.uint8], format: Format, first: int, count: int, /
    ) -> None: ...
    def sample(self, logits: Floats, draws: Sequence[SampleParams], /) -> list[int]: ...
    def score(
        self, logits: Floats, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int], /
    ) -> list[TokenLogprobs]: ...
    def measure_bandwidth(self, memory: Memory, streams: int, ask_ahead: bool, /) -> float: ...
    def measure_multiply_add(self, format: Format, rounds: int, /) -> float: ...

class Program:
    def __init__(self, device: Device, /) -> None: ...
    def features(self, width: int, /) -> int: ...
    def join_rows(self, x: int, count: int, /) -> int: ...
    def embed(self, table: Matrix, scale: float, /) -> int: ...
    def norm(self, x: int, norm: Norm, residual: int, /) -> int: ...
    def linear(
        self,
        x: int,
        matrix: Matrix,
        norm: Norm,
        activation: Activation,
        soft_cap: float,
        residual: int,
        /,
    ) -> int: ...
    def experts(
        self,
        x: int,
        router: int,
        gate_and_up: Sequence[Matrix],
        down: Sequence[Matrix],
        chosen: int,
        routing: Routing,
        activation: Activation,
        residual: int,
        /,
    ) -> int: ...
    def rotation(
        self,
        frequencies: Sequence[float],
        axes: Sequence[int],
        amplitude: float,
        query_growth: float,
        growth_period: int,
        kind: int,
        /,
    ) -> int: ...
    def attention(
        self,
        qkv: int,
        rotation: int,
        pages: Pages,
        kind: int,
        layer: int,
        heads: int,
        scale: float,
        soft_cap: float,
        query_norm: Norm,
        key_norm: Norm,
        bias: Sequence[float],
        /,
    ) -> int: ...
    def write_keys(self, x: int, rotation: int, pages: Pages, kind: int, layer: int, /) -> None: ...
    def cross_attention(
        self,
        x: int,
        rotation: int,
        pages: Pages,
        kind: int,
        layer: int,
        heads: int,
        scale: float,
        /,
    ) -> int: ...
    def embed_positions(self, table: Matrix, offset: int, /) -> int: ...
    def unfold(self, x: int, start: int, width: int, /) -> int: ...
    def log_mel(self, x: int, filters: Sequence[float], /) -> int: ...
    def output_rows(self, x: int, /) -> int: ...
    def finish(self, result: int, /) -> None: ...
    def cancel(self) -> None: ...
    @property
    def result_width(self) -> int: ...
    def run(
        self,
        tokens: list[int],
        positions: list[int],
        spans: list[tuple[int, int, int]],
        kinds: list[KindBatch],
        output_rows: list[int],
        result: Floats,
        features: Floats | None = None,
        feature_rows: Sequence[int] = (),
        watches: Sequence[tuple[int, int, int]] = (),
        probabilities: Floats | None = None,
    ) -> bool: ...
    def start(
        self,
        tokens: list[int],
        positions: list[int],
        spans: list[tuple[int, int, int]],
        kinds: list[KindBatch],
        output_rows: list[int],
        result: Floats,
        features: Floats | None = None,
        feature_rows: Sequence[int] = (),
        watches: Sequence[tuple[int, int, int]] = (),
        probabilities: Floats | None = None,
    ) -> None:
        """The caller keeps `result` and `features` alive until `stop`."""
    def resume(self, seconds: float, /) -> bool: ...
    def stop(self) -> None: ...
