"""How the matmul kernel divides its work. The constants were measured on an H100 80GB HBM3."""

from dataclasses import dataclass

from pallas_kernels.arrays import round_up
from pallas_kernels.formats.planes import PANEL
from pallas_kernels.weights import ALIGN

_PROCESSORS = 132


@dataclass(frozen=True)
class Tiles:
    """Only `splits` changes a result's bits, so it alone may not follow the row count."""

    rows: int  # Rows a block.
    panels: int  # Panels of 64 outputs a block, from each weight.
    depth: int  # Inputs a pipeline stage.
    stages: int
    splits: int  # Blocks that share a panel's inputs, each giving one partial sum.


def split_unit(inputs: int) -> int:
    """Splits begin at multiples of this, which every depth divides."""
    return 256 if inputs % 256 == 0 else ALIGN


def is_too_narrow_to_gate(outputs: int) -> bool:
    """A gated block cannot be split, so a narrow weight would leave most processors idle."""
    return outputs <= _PROCESSORS // 2 * PANEL


def choose(rows: int, outputs: int, inputs: int, bits: float, gated: bool, prefill: bool) -> Tiles:
    """`outputs` and `inputs` are the weight's padded sizes."""
    unit = split_unit(inputs)
    splits = 1
    if not (prefill or gated):
        splits = max(1, min(round(3 * _PROCESSORS * PANEL / outputs), inputs // unit, 8))
    many = outputs // PANEL > 4 * _PROCESSORS
    # Plain FP8 alone has stages of a power of two bytes, and unsplit it then streams 12% slower.
    halved = many and bits == 8 and not (prefill or gated) and inputs > unit
    if halved:
        splits = 2
    if rows > 32:
        depth, stages = (64, 3) if bits == 16 else (128, 2)
        return Tiles(64 if rows <= 64 else 128, 1 if gated else 2, depth, stages, splits)
    depth = min(unit, 64 if bits == 16 else 128 if bits > 6 and not halved else 256)
    # Many blocks hide each other's waits, and with a third stage they would not all be resident.
    crowded = gated or (bits < 16 and many)
    return Tiles(round_up(rows, 8), 1, depth, 2 if crowded else 3, splits)


def choose_for_experts(
    rows: int, tiles: int, outputs: int, inputs: int, bits: float, gated: bool
) -> Tiles:
    """Experts are never split: their number already gives many blocks."""
    depth = min(split_unit(inputs), 64 if bits == 16 else 128 if bits > 6 or rows > 8 else 256)
    # A block that has its processor to itself must hide the memory's latency alone.
    alone = tiles * outputs // PANEL <= 2 * _PROCESSORS
    stages = max(2, min(4 if alone else 2, inputs // depth))
    return Tiles(rows, 1 if gated or rows <= 16 else 2, depth, stages, 1)
