"""What every back end is made from, and what it offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from numpy.typing import NDArray

from echoic.config import KvCacheConfig
from echoic.errors import ConfigError
from echoic.graph.adapters import LowRank
from echoic.graph.batch import Batch, Logits, Outputs, Penalty, SampleParams, TokenLogprobs
from echoic.graph.graph import Graph
from echoic.graph.ops import Attention, Op
from echoic.graph.storage import KV, PageLayout, Storage
from echoic.graph.weights import Checkpoint, DType, Matrix, Quantization, Weight

DEFAULT_MEMORY_FRACTIONS = {"cpu": 0.25, "cuda": 0.9}
_MAX_PAGES = 2**31 - 1


class BackendPlan(NamedTuple):
    storage: Sequence[Storage]
    dtype: DType
    cache: KvCacheConfig
    crosses: bool = False
    device: str = "cpu"
    quantization: Quantization | None = None
    attention: str = "auto"
    threads: int | None = None
    ranks: int = 1


class Program(Protocol):
    """A compiled graph, for the engine's thread. Without room, it raises `MemoryError`."""

    def run(self, batch: Batch) -> Outputs | None:
        """None once the back end is cancelled."""

    def start(self, batch: Batch) -> None:
        """Begins a run in instalments, and abandons any earlier one."""

    def resume(self, seconds: float) -> Outputs | None:
        """Works for about so long. Returns the outputs once they are complete."""

    def stop(self) -> None:
        """Frees what a run in instalments holds, its outputs too."""


class Backend(ABC):
    """Owns one model's packed weights and its pool of pages, and never decides what a page holds.

    Graphs are compiled, then the pool is opened, and from then on it is the engine's thread's,
    but for the methods that say otherwise.
    """

    name: ClassVar[str]
    lowerings: ClassVar[Mapping[type[Op], Callable[..., Any]]]
    max_head_size: ClassVar[int]
    page_format: ClassVar[str]
    """Changes whenever the bytes of a page change their meaning."""
    most_step_tokens: ClassVar[int]
    kernels: str
    threads: int
    numerics: dict[str, Any]
    """All that the back end adds to a fingerprint."""
    multiplies_per_second: float
    """A guess, which the token budget corrects after one step."""
    memory: int
    """The bytes that the pool's fraction is of, once it is open."""

    def __init__(self, plan: BackendPlan, beside: "Backend | None" = None) -> None:
        """`beside` is a back end whose threads this one is to share."""
        self._check_heads([own.head_size for own in plan.storage if isinstance(own, KV)])
        self.plan = plan
        self.packed: dict[Matrix, Any] = {}
        """Each has `nbytes`."""
        block = plan.cache.tokens_per_block
        self.layout = PageLayout(plan.storage, block, self._layer_bytes, plan.crosses)

    def compile(self, graph: Graph, checkpoint: Checkpoint) -> Program:
        """Refuses what it lacks before it reads a weight."""
        if lacking := {type(op).__name__ for op in graph.ops if type(op) not in self.lowerings}:
            raise ConfigError(f"the {self.name} back end cannot run {', '.join(sorted(lacking))}")
        self._check_heads([op.head_size for op in graph.ops if isinstance(op, Attention)])
        return self._compile(graph, checkpoint)

    @classmethod  # noqa: B027
    def check_fit(
        cls,
        name: str,
        graphs: Sequence[Graph],
        dtype: DType,
        quantization: Quantization | None,
        scheme: str = "",
    ) -> None:
        """Refuses weights that its memory cannot hold, if it can tell without trying."""

    def export_matrices(self) -> dict[str, NDArray[Any]]:
        """By the names under which it asks a checkpoint for them. For any thread."""
        raise ConfigError(f"the {self.name} back end cannot save a model; use the cpu one")

    @abstractmethod
    def pack_adapter(self, changes: Mapping[Weight, LowRank]) -> Any:
        """For `Batch.adapters`, from what it adds to parts of linear layers. For any thread."""

    @abstractmethod
    def update(self, checkpoint: Checkpoint, names: Collection[str]) -> None:
        """Takes these tensors anew, into the memory that they have."""

    @abstractmethod
    def open_pool(self, step_rows: int) -> int:
        """Gets ready for steps of so many rows. Returns the number of pages."""

    @abstractmethod
    def copy_page(self, source: int, destination: int) -> None: ...

    @abstractmethod
    def export_pages(self, pages: Sequence[int]) -> list[memoryview]:
        """Their bytes, valid until they are next written. For any thread."""

    @abstractmethod
    def import_pages(self, pages: Sequence[int], fill: Callable[[list[memoryview]], bool]) -> bool:
        """`fill` writes such bytes, and says whether it could. For any thread."""

    def copy_to_host(self, pages: Sequence[int], slots: Sequence[memoryview]) -> None:
        """Into slots of `host_memory`, one for each page. For any thread."""
        for slot, page in zip(slots, self.export_pages(pages), strict=True):
            slot[:] = page

    def copy_from_host(self, pages: Sequence[int], slots: Sequence[memoryview]) -> None:
        """The way back, in a back end that has `host_memory`."""
        raise NotImplementedError

    def host_memory(self, size: int) -> memoryview | None:
        """Room for pages that leave the device. None if the pool is on the host itself."""
        return None

    def penalize(self, logits: Logits, row: int, penalty: Penalty) -> None:
        penalty.apply(logits[row])

    @abstractmethod
    def sample(self, logits: Logits, draws: Sequence[SampleParams]) -> list[int]:
        """One token for each draw; -1 if its row has NaN, +inf or no finite logit."""

    @abstractmethod
    def score(
        self, logits: Logits, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[TokenLogprobs]: ...

    @abstractmethod
    def cancel(self) -> None:
        """Ends the present run soon, and all later ones at once. For any thread."""

    def close(self) -> None:  # noqa: B027
        """Ends any processes of its own, once nothing more will run."""

    @abstractmethod
    def measure(self, format: str | None) -> float:
        """Multiplications plus additions a second in a format; for None, bytes read. Any thread."""

    @abstractmethod
    def _layer_bytes(self, declared: KV) -> int:
        """Of one block."""

    @abstractmethod
    def _compile(self, graph: Graph, checkpoint: Checkpoint) -> Program: ...

    def _check_heads(self, sizes: list[int]) -> None:
        if (size := max(sizes, default=0)) > self.max_head_size:
            raise ConfigError(
                f"head_dim={size} is past the {self.name} back end's limit of {self.max_head_size}"
            )

    def _count_pages(self) -> int:
        """The smaller of the user's two limits. The default fraction cuts no `max_tokens`, and one
        request's states come on top of those positions."""
        cache, per_block = self.plan.cache, self.layout.pages_per_position_block
        block_bytes = per_block * self.layout.page_bytes
        fraction = cache.memory_fraction or DEFAULT_MEMORY_FRACTIONS[self.plan.device]
        states = self.layout.running_state_pages(cache.enable_block_reuse)
        state_bytes = states * self.layout.page_bytes
        blocks = ((room := int(self.memory * fraction)) - state_bytes) // block_bytes
        if cache.max_tokens is not None:
            wanted = -(-cache.max_tokens // self.layout.block)
            blocks = min(blocks, wanted) if cache.memory_fraction else wanted
        if blocks <= 0:
            beside = f", beside one request's states of {state_bytes}, in {room}" * (states > 0)
            raise ConfigError(
                f"free_memory_fraction={fraction} leaves no room for a block of {block_bytes} bytes"
                + beside
            )
        if (needed := blocks * block_bytes + state_bytes) > self.memory:
            raise ConfigError(
                f"KvCacheConfig.max_tokens={cache.max_tokens} needs {needed / 1e9:.1f} GB, "
                f"and this process may use {self.memory / 1e9:.1f} GB"
            )
        return min(blocks, (_MAX_PAGES - states) // per_block) * per_block + states
