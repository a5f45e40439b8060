"""Reading a checkpoint's layers by name."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from echoic.errors import CheckpointError
from echoic.graph.ops import Linear, Op
from echoic.graph.weights import Checkpoint, Matrix, Norm, Precision, Weight

_BASE = "model."
_WRAPPER = re.compile(r"\b(model|language_model|backbone|(?<=vision_tower\.)vision_model)\.")


def spellings(name: str) -> tuple[str, ...]:
    """A base model is saved without its prefix, and a wrapped model with one more."""
    return name, name.removeprefix(_BASE), _BASE + name


def plain_name(name: str) -> str:
    """Checkpoints and `transformers` nest the same layers in different wrappers. It has none."""
    return _WRAPPER.sub("", name)


@dataclass(frozen=True)
class Weights:
    """A place in a checkpoint, with the habits of the layers that lie there. It reads no value."""

    checkpoint: Checkpoint
    prefix: str = ""
    precision: Precision = "normal"
    biased: bool = False
    optional_bias: str = ""
    """The name of a linear layer that may lack its bias."""
    width: int = 0
    """Of a norm, unless it is told another."""
    epsilon: float = 0.0
    centred: bool = False
    """Norms are layer norms, with a bias."""
    norm_offset: float = 0.0
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict, compare=False)
    """Of all that was found, as it is stored. A family may go on to see a tensor otherwise."""

    def at(self, prefix: str = "", **habits: Any) -> Self:
        return replace(self, prefix=self.prefix + prefix, **habits)

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self.checkpoint

    def first_present(self, *names: str) -> str:
        """Of tied tensors, a checkpoint may keep any."""
        return next((name for name in names if f"{name}.weight" in self), names[0])

    def tensor(self, name: str, *shape: int) -> Weight:
        weight = self.checkpoint.find(self._stored_name(name), *shape)
        self.shapes[weight.name] = shape
        return weight

    def in_any_shape(self, name: str, *shapes: tuple[int, ...]) -> Weight:
        """The last shape is the one that an error names."""
        for shape in shapes[:-1]:
            with suppress(CheckpointError):
                return self.tensor(name, *shape)
        return self.tensor(name, *shapes[-1])

    def stack(self, name: str, count: int, *shape: int) -> list[Weight]:
        whole = self.tensor(name, count, *shape)
        return [replace(whole, index=index) for index in range(count)]

    def matrix(self, layers: dict[str, int], *columns: int, gated: bool = False) -> Matrix:
        """`layers` maps the names of linear layers to their row counts."""
        parts = [self.tensor(f"{name}.weight", rows, *columns) for name, rows in layers.items()]
        biases = [self._bias(name, rows) for name, rows in layers.items() if self.biased]
        return Matrix(tuple(parts), tuple(biases), gated, self.precision)

    def linear(self, x: Op, name: str, rows: int, **fields: Any) -> Linear:
        return Linear(x, self.matrix({name: rows}, x.width), **fields)

    def table(self, name: str, rows: int, precision: Precision) -> Matrix:
        return self.at(biased=False, precision=precision).matrix({name: rows}, self.width)

    def norm(self, name: str, size: int | None = None) -> Norm:
        weights = self.tensor(f"{name}.weight", size := size or self.width)
        weights = weights.then("add", self.norm_offset) if self.norm_offset else weights
        return Norm(weights, self.epsilon, self._bias(name, size) if self.centred else None)

    def plain_norm(self, size: int) -> Norm:
        """An RMS norm without weights."""
        return Norm(Weight("", (size,)).then("add", 1), self.epsilon)

    def _stored_name(self, name: str) -> str:
        usual = self.prefix + name
        return next((own for own in spellings(usual) if own in self.checkpoint), usual)

    def _bias(self, name: str, size: int) -> Weight:
        if name == self.optional_bias and f"{name}.bias" not in self:
            return Weight("", (size,))
        return self.tensor(f"{name}.bias", size)
