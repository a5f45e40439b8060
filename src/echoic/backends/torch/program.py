"""A recorded forward pass."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from echoic.backends.torch.step import Step
from echoic.graph.ops import Tensor

Function = Callable[..., torch.Tensor]
"""Takes the step, then its inputs."""


class _Op(NamedTuple):
    function: Function
    inputs: tuple[Tensor | None, ...]


class Program:
    def __init__(self) -> None:
        self.widths: list[int] = []
        self._ops: list[_Op] = []
        self._last_use: dict[int, int] = {}
        self.result = Tensor(-1)

    def record(self, width: int, function: Function, *inputs: Tensor | None) -> Tensor:
        number = len(self._ops)
        self._ops.append(_Op(function, inputs))
        self.widths.append(width)
        self._last_use |= {used: number for used in (*inputs, number) if used is not None}
        return Tensor(number)

    def run(self, step: Step) -> torch.Tensor:
        *_, result = self.run_in_parts(step)
        return result

    def run_in_parts(self, step: Step) -> Iterator[torch.Tensor | None]:
        """Yields None after each op, and then the result."""
        live: dict[int, torch.Tensor] = {}
        for number, (function, inputs) in enumerate(self._ops):
            values: list[torch.Tensor] = [None if used is None else live[used] for used in inputs]
            if values and not len(values[0]):  # A chunk that needs no logits.
                live[number] = values[0].new_empty((0, self.widths[number]))
            else:
                live[number] = function(step, *values)
            for used in {*inputs, number} - {self.result}:
                if used is not None and self._last_use[used] == number:
                    del live[used]
            yield None
        yield live[self.result]
