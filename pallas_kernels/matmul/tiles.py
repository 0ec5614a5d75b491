"""How the matmul kernel divides its work: as `tiles.json` says for a card and shape, or by rule.

`benchmarks.matmul_tiles` writes that file. The rules were measured on an H100 80GB HBM3, and
follow a target's processors and shared memory.
"""

import dataclasses
import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arrays import round_up
from pallas_kernels.formats.layouts import GRIDS, LAYOUTS
from pallas_kernels.formats.planes import PANEL, STRIP
from pallas_kernels.matmul import fp8
from pallas_kernels.matmul.tables import tables_for, whole_table
from pallas_kernels.target import Target
from pallas_kernels.weights import ALIGN

TABLE = Path(__file__).with_name("tiles.json")
FIXED = ("splits", "fused", "parts")  # These change bits, so they may not follow the row count.
_LONG_PREFILL = 512
_NARROW = 1024  # Outputs of an expert.
_SHORT = 4096  # Inputs, up to which a product loses by prefetching.
_FOR_LARGEST_TILE = 128 << 10  # Bytes of shared memory, in any format.


@dataclass(frozen=True)
class Tiles:
    rows: int  # Rows a block.
    panels: int  # Panels of 64 outputs a block, from each weight.
    depth: int  # Inputs a pipeline stage.
    stages: int
    splits: int = 1  # Blocks that share a panel's inputs, each giving one partial sum.
    fused: bool = True  # If not, a gate and an up are one wide product, which may be split.
    warpgroups: int = 1  # With two, a fused gate and up have one each.
    workers: int = 0  # If any, `resident.py` runs, with this many warpgroups in each block.
    parts: int = 1  # Runs of an unsplit product's inputs, which a block sums apart and adds.
    crews: int = 1  # One takes the parts in turn, or each part has its own. Each has `warpgroups`.
    prefetched: int = 0  # Steps after `stages` that the first blocks have the L2 cache load.

    @property
    def threads(self) -> int:
        """Pallas's word for all of a block's warpgroups."""
        return self.crews * self.warpgroups


@dataclass(frozen=True)
class Product:
    """One call of the kernel. Sizes are padded."""

    weights: tuple[tuple[tuple[str, int], ...], ...]  # For each, its parts' formats and outputs.
    inputs: int
    activate: bool
    rows: int  # For experts, of one tile.
    prefill: bool = False
    experts: int = 0  # The tiles that are sent to experts.
    fp8_rows: fp8.Scheme | None = None

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.weights[0])

    @property
    def gated(self) -> bool:
        return len(self.weights) == 2

    @property
    def bits(self) -> float:
        return min(LAYOUTS[format].bits if format in LAYOUTS else 16 for format in self.formats)

    @property
    def formats(self) -> set[str]:
        return {format for weight in self.weights for format, _ in weight}

    @property
    def looks_up(self) -> bool:
        """Whether any part's decoder needs a table."""
        return bool(self.formats & GRIDS.keys())

    @property
    def quantises(self) -> bool:
        """Whether any part multiplies in FP8."""
        return bool(self.fp8_rows and self.formats & set(fp8.FORMATS))

    @property
    def kind(self) -> str:
        kind = ("matmul", "squared", "gated")[self.activate * len(self.weights)]
        return f"experts_{kind}" if self.experts else kind

    @property
    def name(self) -> str:
        """Of everything but the rows."""
        weights = ("+".join(f"{n}:{format}" for format, n in weight) for weight in self.weights)
        phase = " prefill" * self.prefill
        return f"{self.kind} {','.join(dict.fromkeys(weights))} x {self.inputs}{phase}"

    @property
    def bucket(self) -> str:
        if self.experts:
            return f"{self.experts} tiles of {self.rows}"
        long = self.prefill and self.rows % _LONG_PREFILL == 0
        return "long" if long else f"{round_up(self.rows, 8)} rows"


def grouped_rows(wanted: float, target: Target) -> int:
    """The rows of a grouped product's tile. Its caller lays them out, so no rule may cut them."""
    most = 128 if target.holds(_FOR_LARGEST_TILE) else 64
    return next((rows for rows in (8, 16, 32, 64) if wanted <= rows), most)


def split_unit(inputs: int) -> int:
    """Splits begin at multiples of this, which every depth divides."""
    return 256 if inputs % 256 == 0 else ALIGN


def share(split: jax.Array, inputs: int, splits: int, depth: int) -> tuple[jax.Array, jax.Array]:
    """A split's first step of `depth` inputs, and how many it has."""
    unit = split_unit(inputs)
    first, end = (lax.div(jnp.int32(s * (inputs // unit)), splits) for s in (split, split + 1))
    return first * (unit // depth), (end - first) * (unit // depth)


def choose(product: Product, target: Target) -> Tiles:
    entries = measured().get(target.kind, {})
    # q8_z is only 3% wider than q8_0, so it takes those entries where it has none.
    entry = entries.get(product.name) or entries.get(product.name.replace("q8_z", "q8_0"), {})
    changes = {name: entry[name] for name in FIXED if name in entry} | entry.get(product.bucket, {})
    tiles = dataclasses.replace(by_rule(product, target, changes.get("fused")), **changes)
    return _resident(product, tiles, target) or tiles


def _resident(product: Product, tiles: Tiles, target: Target) -> Tiles | None:
    """For a wide IQ2 matrix and one tile of eight rows."""
    format, *others = product.formats
    if others or format not in GRIDS or GRIDS[format].width != 8 or not target.is_hopper:
        return None
    if product.experts or product.prefill or (product.activate and tiles.fused):
        return None
    made = dataclasses.replace(tiles, depth=2 * STRIP, stages=2, workers=6)
    jobs = len(product.weights) * product.outputs // PANEL * made.splits
    weights = made.workers * made.stages * 4 * LAYOUTS[format].words(made.depth)
    size = whole_table(format).nbytes + weights + 2 * made.rows * product.inputs // made.splits
    suits = product.rows <= 8 and product.inputs % (made.splits * made.depth) == 0
    return made if suits and jobs >= 4 * target.processors and target.holds(size + 2048) else None


@functools.cache
def measured() -> dict[str, Any]:
    """By card and a product's name: the fixed fields, and the others by its bucket."""
    return json.loads(TABLE.read_text())


def most_splits(outputs: int, inputs: int, target: Target) -> int:
    """Of a decode step's plain product, in any format. The rule splits FP8 the most."""
    splits = [by_rule(Product(((("fp8", outputs),),), inputs, False, 8), target).splits]
    for name, entry in measured().get(target.kind, {}).items():
        kind, parts, _, size, *_ = name.split()
        width = sum(map(int, re.findall(r"(\d+):", parts)))
        if (kind, int(size)) == ("matmul", inputs) and 0 <= width - outputs < 2 * ALIGN:
            splits.append(entry.get("splits", 1))
    return max(splits)


def by_rule(product: Product, target: Target, fused: bool | None = None) -> Tiles:
    tiles = _fastest(product, target.processors, fused)
    if target.is_hopper and product.experts and not product.prefill:
        tiles = _in_parts(product, tiles, target)
    if target.is_hopper and product.rows > 32 and not (product.prefill or product.experts):
        # Such a step is bound by its waits, which more and smaller blocks hide better.
        blocks = tiles.splits * product.outputs // PANEL * (1 if tiles.fused else 2)
        rows = tiles.rows if blocks >= target.processors // 2 else 64
        stages = 4 if product.bits == 16 and not product.activate else tiles.stages
        tiles = dataclasses.replace(tiles, rows=rows, panels=1, stages=stages)
    if target.is_hopper and product.rows <= 8 and product.inputs > _SHORT and product.bits < 16:
        is_plain = not (product.prefill or product.experts or product.looks_up)
        tiles = dataclasses.replace(tiles, prefetched=2 if is_plain else 0)
    if not (target.is_hopper or product.experts) and tiles.panels > 1 and product.bits < 16:
        tiles = dataclasses.replace(tiles, rows=min(tiles.rows, 64))  # See `block._groups`.
    smallest_depth = 64 if product.bits == 16 else STRIP
    # None of these changes a result's bits.
    for name, least in (("stages", 2), ("depth", smallest_depth), ("rows", 64), ("panels", 1)):
        if not target.holds(shared_bytes(product, tiles)):
            tiles = dataclasses.replace(tiles, **{name: min(least, getattr(tiles, name))})
    return tiles


def _in_parts(product: Product, tiles: Tiles, target: Target) -> Tiles:
    """One token's narrow experts are few blocks, which each take long over all the inputs."""
    if product.outputs > _NARROW:
        return tiles
    if product.formats <= GRIDS.keys() and not product.activate and product.inputs > _NARROW:
        # Whole, one token's 144 blocks would give twelve of 132 processors double work.
        panels = tiles.panels if product.rows <= 64 else 1  # Parts double the sums in registers.
        return dataclasses.replace(tiles, parts=3, stages=2, panels=panels)
    if not product.gated or product.inputs % 512 or product.looks_up:
        return tiles
    if product.rows > 8 or product.experts * product.outputs // PANEL > target.processors:
        return dataclasses.replace(tiles, parts=2)
    stages = tiles.stages if product.bits == 16 else 2
    return dataclasses.replace(tiles, parts=2, crews=2, warpgroups=2, stages=stages)


def side_by_side(tiles: Tiles) -> Tiles:
    """With a block for each part, which the reader adds.

    The bits stay the same only for weights without a `gain`, such as IQ2 and IQ3.
    """
    return dataclasses.replace(tiles, splits=tiles.parts, parts=1) if tiles.parts > 1 else tiles


def shared_bytes(product: Product, tiles: Tiles) -> int:
    """A block's buffers, if every weight had the widest of the formats."""
    panel = max(
        4 * LAYOUTS[format].words(tiles.depth) if format in LAYOUTS else 2 * PANEL * tiles.depth
        for format in product.formats
    )
    panels = tiles.panels * (len(product.weights) if tiles.fused else 1)
    # Two tables in one block take no more than the larger would alone.
    tables = (table.nbytes for format in product.formats for table in tables_for([format]).values())
    own = tiles.crews * tiles.stages * tiles.rows * tiles.depth * 2 + max(tables, default=0)
    return tiles.warpgroups * own + panels * round_up(tiles.crews * tiles.stages * panel, 1024)


def spacer_bytes(product: Product, tiles: Tiles, blocks: int, target: Target) -> int:
    """Shared memory that a block takes only to keep others off its processor.

    A kernel that starts beside another has its blocks heaped on whichever processors are free,
    and the fullest then decides its time. Short blocks and many blocks even out by themselves.
    """
    each, inputs = -(-blocks // target.processors), product.inputs // tiles.splits
    if not (target.is_hopper and target.overlaps) or each > 4 or inputs < 1024:
        return 0
    return max(0, target.shared_memory // (each + 1) + 1024 - shared_bytes(product, tiles))


def _fastest(product: Product, processors: int, fused: bool | None) -> Tiles:
    if product.experts:
        return _for_experts(product, processors)
    if product.gated and product.quantises and not product.formats <= set(fp8.FORMATS):
        fused = False  # The gate and the up need different rows.
    if fused is None:  # A fused block cannot be split, so a narrow one leaves processors idle.
        wide = product.outputs > processors // 2 * PANEL and not product.looks_up
        fused = not product.gated or product.prefill or wide
    if fused:
        return _for_dense(product, processors, product.outputs, product.activate)
    both = _for_dense(product, processors, 2 * product.outputs, False)
    return dataclasses.replace(both, fused=False)


def _for_dense(product: Product, processors: int, outputs: int, activate: bool) -> Tiles:
    rows, inputs, bits = product.rows, product.inputs, product.bits
    unit, whole = split_unit(inputs), product.prefill or activate
    splits = 1
    if not whole:
        splits = max(1, min(round(3 * processors * PANEL / outputs), inputs // unit, 8))
    many = outputs // PANEL > 4 * processors
    # Plain FP8 alone has stages of a power of two bytes, and unsplit it then streams 12% slower.
    halved = many and bits == 8 and not whole and inputs > unit
    if halved:
        splits = 2
    if product.looks_up and not whole:  # Only four blocks with tables fit a processor at once.
        splits = max(splits, min(round(16 * processors * PANEL / outputs), inputs // unit, 4))
    if product.looks_up and "bfloat16" in product.formats and rows <= 32:
        # A stage of bfloat16 is eight times as large, and every block has room for those.
        return Tiles(round_up(rows, 8), 1, STRIP, 3 if rows <= 8 else 2, splits)
    if rows > 32:
        depth, stages = (64, 3) if bits == 16 else (128, 2)
        return Tiles(64 if rows <= 64 else 128, 1 if activate else 2, depth, stages, splits)
    depth = min(unit, 64 if bits == 16 else 128 if bits > 6 and not halved else 256)
    # Many blocks hide each other's waits, and with a third stage they would not all be resident.
    crowded = activate or (bits < 16 and many)
    return Tiles(round_up(rows, 8), 1, depth, 2 if crowded else 3, splits)


def _for_experts(product: Product, processors: int) -> Tiles:
    """Their number usually gives enough blocks. `_in_parts` has the exceptions."""
    rows, inputs, bits = product.rows, product.inputs, product.bits
    depth = min(split_unit(inputs), 64 if bits == 16 else 128 if bits > 6 or rows > 8 else 256)
    # A block that has its processor to itself must hide the memory's latency alone.
    alone = product.experts * product.outputs // PANEL <= 2 * processors
    stages = max(2, min(4 if alone else 2, inputs // depth))
    return Tiles(rows, 1 if product.gated or rows <= 16 else 2, depth, stages)
