"""Adds up what a model takes, while its forward pass is recorded."""

from dataclasses import dataclass

from echoic.graph.ops import ModelCost


@dataclass
class Tally:
    weight_bytes: int = 0
    step_bytes: int = 0
    multiplies: int = 0
    output_multiplies: int = 0
    all_rows: bool = True
    """False once the pass has narrowed to the rows that need logits."""

    def count(self, size: int, weights: int) -> None:
        """A product with a matrix of `size` bytes."""
        self.step_bytes += size
        if self.all_rows:
            self.multiplies += weights
        else:
            self.output_multiplies += weights

    def cost(self, page_bytes: int) -> ModelCost:
        return ModelCost(
            self.weight_bytes, self.step_bytes, self.multiplies, self.output_multiplies, page_bytes
        )
