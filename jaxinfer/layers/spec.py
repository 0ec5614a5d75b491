"""Describes weights before they are loaded.

A module asks a `Provider` for each of its weights. One provider only records the specs, for the
loader, the memory plan and the shardings. Another returns the real arrays inside a step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxinfer.layers.partition import Partition


@dataclass(frozen=True)
class WeightSpec:
    """Checkpoint tensors, joined along their first axis.

    A matrix [outputs, inputs] is packed for `matmul`. A vector stays float32.
    """

    sources: tuple[tuple[str, tuple[int, ...]], ...]  # (name in the checkpoint, shape)
    rows: tuple[Partition, ...] = ()  # A rank's rows of each source or expert. Empty means all.
    columns: Partition | None = None
    experts: int = 0  # Unless 0, the one source is this many matrices of equal height.
    owned: Partition | None = None  # Which of those a rank holds.
    unquantised: tuple[str, ...] = ()  # Sources that `quant` leaves alone, such as routers.
    typical: tuple[float, float] = (1.0, 0.1)  # A random vector's mean and deviation.
    coarse: bool = False  # It only makes guesses, so a copy with fewer bits would serve.

    @property
    def name(self) -> str:
        return self.sources[0][0]

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(shape for _, shape in self.sources)

    @property
    def is_matrix(self) -> bool:
        return len(self.sources[0][1]) == 2

    @property
    def is_divided(self) -> bool:
        return any(part and part.ranks > 1 for part in (*self.rows, self.columns, self.owned))

    def keeps_blocks(self, rows: int, columns: int) -> bool:
        """Whether each source, expert and shard begins at the edge of a block of this size."""

        def is_aligned(part: Partition | None, unit: int) -> bool:
            return part is None or part.ranks == 1 or part.is_aligned(unit)

        whole_rows = all(outputs // (self.experts or 1) % rows == 0 for outputs, _ in self.shapes)
        shards = [is_aligned(self.columns, columns), *(is_aligned(one, rows) for one in self.rows)]
        return whole_rows and all(shards)


Provider = Callable[[WeightSpec], Any]


def order_name(matrix: str) -> str:
    """The vector that gives the input of each of a reordered matrix's columns."""
    return matrix.removesuffix("weight") + "input_order"
