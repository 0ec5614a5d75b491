"""Launches the Mosaic GPU matmul: over a weight, a stack, experts, or each head's own matrix."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.formats.planes import PANEL
from pallas_kernels.lowering import streaming
from pallas_kernels.matmul import activation, resident
from pallas_kernels.matmul.block import Block, Place, run_block, scratch_for
from pallas_kernels.matmul.feeds import feeds_for
from pallas_kernels.matmul.fp8 import Scheme
from pallas_kernels.matmul.persistent import kernel as persistent
from pallas_kernels.matmul.persistent.schedule import STORED_ROWS, Schedule, choose_schedule
from pallas_kernels.matmul.tables import Table
from pallas_kernels.matmul.tiles import Product, Tiles, choose, side_by_side, spacer_bytes
from pallas_kernels.mosaic import Ref
from pallas_kernels.target import Target
from pallas_kernels.weights import ALIGN, Experts, Matrix, Packed, Weight, parts_of, stack

_Segment = tuple[Matrix, ...]  # A run of outputs: from one matrix, or from a gate and an up one.


def matmul(
    x: jax.Array,
    weights: tuple[Weight, ...],
    target: Target,
    prefill: bool,
    tiles: Tiles | None = None,
    activate: bool = False,
    fp8_rows: Scheme | None = None,
    schedule: Schedule | None = None,
) -> jax.Array:
    """float32 partial sums [S, M, N], or their activation, bfloat16 [1, M, N].

    Two weights always give silu(gate) * up. With `activate`, one gives relu squared.
    N may be left padded. Given `tiles` and no `schedule`, the persistent kernel does not run.
    """
    if x.shape[1] < weights[0].shape[1]:
        raise ValueError(f"rows of {x.shape[1]} cannot multiply {weights[0].shape}")
    rows, how = len(x), {"prefill": prefill, "fp8_rows": fp8_rows}
    product = product_of(weights, activate, rows, **how)
    is_free = tiles is None and schedule is None
    tiles = tiles or choose(product, target)
    if not tiles.fused:
        both = (stack(weights),)
        if is_free:
            schedule = choose_schedule(product_of(both, False, rows, **how), tiles.splits, target)
        whole = dataclasses.replace(tiles, fused=True)
        partials = matmul(x, both, target, prefill, whole, False, fp8_rows, schedule)
        return activation.activate(partials, weights[0].shape[0], target)[None]
    schedule = choose_schedule(product, tiles.splits, target) if is_free else schedule
    segments = [tuple(map(flattened, one)) for one in zip(*map(parts_of, weights), strict=True)]
    sizes = [segment[0].shape[0] for segment in segments]
    *starts, outputs = itertools.accumulate((round_up(n, ALIGN) for n in sizes), initial=0)

    def work(block: Block, segments: list[_Segment], _: None) -> None:
        first = lax.axis_index("n") * (tiles.panels * PANEL)
        for matrices, start, end in zip(segments, starts, [*starts[1:], outputs], strict=True):
            run = functools.partial(run_block, block, matrices, -start // PANEL)
            run() if len(segments) == 1 else pl.when((first >= start) & (first < end))(run)

    if schedule:
        x = pad_to(x, max(round_up(rows, STORED_ROWS), schedule.rows), product.inputs)
        out = persistent.multiply(x, segments, None, product, tiles.splits, schedule, target)
    else:
        x = pad_to(x, round_up(rows, tiles.rows), product.inputs)
        if tiles.workers:
            out = resident.multiply(x, [matrix for (matrix,) in segments], product, tiles, target)
        else:
            out = _launch(work, x, segments, None, product, tiles, target)
    if starts[-1] == sum(sizes[:-1]):
        return out[:, :rows]
    runs = [out[:, :rows, start : start + size] for start, size in zip(starts, sizes, strict=True)]
    return jnp.concatenate(runs, axis=-1)


def grouped_matmul(
    x: jax.Array,
    weights: tuple[Experts, ...],
    owners: jax.Array,
    rows: int,
    activate: bool,
    target: Target,
    tiles: Tiles | None = None,
    after: jax.Array | None = None,
    prefill: bool = False,
    fp8_rows: Scheme | None = None,
    scales: jax.Array | None = None,
    may_split: bool = False,
) -> jax.Array:
    """Tile t of `rows` rows times expert `owners[t]`: [S, T * rows, N], with N left padded.

    An x of one tile serves as every tile. A tile whose owner is negative is left unwritten.
    `after` may be the result of a matmul that has waited for the owners. The experts are then
    fetched while that one runs. With `scales`, x has been rounded to FP8 already. S is 1 unless it
    `may_split` into partial sums, which suits a few tiles.
    """
    matrices = tuple(weight.matrices for weight in weights)
    how = {"experts": len(owners), "prefill": prefill, "fp8_rows": fp8_rows}
    product = product_of(matrices, activate, rows, **how)
    segments, panels = [tuple(map(flattened, matrices))], product.outputs // PANEL

    def work(block: Block, segments: list[_Segment], others: list[Ref]) -> None:
        if after is None:
            mosaic.wait_for_earlier_kernels(target)
        owner = others[0][lax.axis_index("m")]
        pl.when(owner >= 0)(lambda: run_block(block, segments[0], owner * panels))
        # Even with no work, or the next kernel could pass the one before this.
        if after is not None:
            mosaic.wait_for_earlier_kernels(target)

    x, is_lone = pad_to(x, product.inputs), len(x) < rows * len(owners)
    if not (tiles or is_lone) and (schedule := choose_schedule(product, 1, target)):
        return persistent.multiply(x, segments, owners, product, 1, schedule, target, scales)
    if (tiles := tiles or choose(product, target)).rows != rows:
        raise ValueError(f"{product.name} has no room for tiles of {rows} rows on {target.kind}")
    tiles = side_by_side(tiles) if may_split else tiles
    return _launch(work, x, segments, (owners, after), product, tiles, target)


def sliced_matmul(
    x: jax.Array, weights: Experts, rows: int, target: Target, into: jax.Array | None = None
) -> jax.Array:
    """Each matrix [N, K] times its own columns of x [M, E * K] -> bfloat16 [M or more, E * N]

    N is a multiple of 128, K is padded to one, and a tile has `rows` rows. `into` takes the place
    of the result, and may have more columns after each matrix's, which it keeps.
    """
    x, (outputs, inputs) = pad_to(x, round_up(len(x), rows), x.shape[1]), weights.shape
    inputs, given = round_up(inputs, ALIGN), None if into is None else mosaic.new_ref(into[None])
    product = product_of((weights.matrices,), False, rows, experts=weights.count * len(x) // rows)
    tiles = choose(product, target)

    def body(x_ref: Ref, matrix: Any, tables: Any, *refs: Any) -> None:
        out_ref, *scratch = refs if given is None else (given, *refs)
        own, place = lax.axis_index("matrix"), Place(lax.axis_index("m"), lax.axis_index("n"), 0)
        source = x_ref.at[:, pl.ds(own * inputs, inputs)]
        destination = out_ref.at[:, :, pl.ds(own * (out_ref.shape[2] // weights.count), outputs)]
        block = Block(tiles, target, place, source, tables, destination, *scratch)
        run_block(block, (matrix,), own * (outputs // PANEL))

    result = jax.ShapeDtypeStruct((1, len(x), weights.count * outputs), x.dtype)
    made = mosaic.kernel(
        body,
        f"sliced_matmul_{outputs}x{inputs}",
        target,
        {"m": len(x) // tiles.rows, "matrix": weights.count, "n": outputs // PANEL // tiles.panels},
        out_type=result if given is None else (),
        scratch_types=scratch_for(tiles, 1),
    )(x, flattened(weights.matrices), tables_of([(weights.matrices,)], target))
    return (made if given is None else mosaic.freeze(given))[0]


def _launch(
    work: Callable[[Block, list[_Segment], Any], None],
    x: jax.Array,
    segments: list[_Segment],
    others: Any,
    product: Product,
    tiles: Tiles,
    target: Target,
) -> jax.Array:
    def body(x_ref: Ref, refs: list[_Segment], other_refs: Any, *rest: Any) -> None:
        if product.rows <= (8 if product.experts else tiles.rows):  # No other block reads the same.
            streaming.read_once(target, runs_only=True)
        place = Place._make(map(lax.axis_index, Place._fields))
        tables, out_ref, pipelines, handover, *_ = rest
        block = Block(tiles, target, place, x_ref, tables, out_ref, pipelines, handover)
        work(dataclasses.replace(block, squares=product.activate), refs, other_refs)

    # The blocks that run together should share whichever operand is read more than once.
    grid = {"n": product.outputs // PANEL // tiles.panels, "split": tiles.splits}
    grid = {"m": product.experts} | grid if product.experts else grid | {"m": len(x) // tiles.rows}
    shape = (tiles.splits, grid["m"] * tiles.rows, product.outputs)
    spacer = spacer_for(product, tiles, grid, target)
    return mosaic.kernel(
        body,
        f"{product.kind}_{product.outputs}x{product.inputs}",
        target,
        grid,
        out_type=jax.ShapeDtypeStruct(shape, x.dtype if product.activate else jnp.float32),
        scratch_types=[*scratch_for(tiles, len(product.weights)), *spacer],
        warpgroups=tiles.threads,
    )(x, segments, others, tables_of(segments, target))


def tables_of(segments: Iterable[_Segment], target: Target) -> dict[Table, Any]:
    feeds = (feed for segment in segments for feed in feeds_for(segment, target))
    return {feed.table: feed.table.words() for feed in feeds if feed.table}


def spacer_for(product: Product, tiles: Tiles, grid: dict[str, int], target: Target) -> list[Any]:
    spare = spacer_bytes(product, tiles, math.prod(grid.values()), target)
    return [plgpu.SMEM((spare // 4,), jnp.uint32)] if spare else []


def product_of(weights: tuple[Weight, ...], activate: bool, rows: int, **more: Any) -> Product:
    def describe(part: Matrix) -> tuple[str, int]:
        format = part.format if isinstance(part, Packed) else "bfloat16"
        return format, round_up(part.shape[0], ALIGN)

    parts = tuple(tuple(map(describe, parts_of(weight))) for weight in weights)
    inputs = round_up(weights[0].shape[1], ALIGN)
    return Product(parts, inputs, activate or len(weights) == 2, rows, **more)


def flattened(matrix: Matrix) -> Matrix:
    """A panel's words become one run, and experts one tall matrix. No byte moves."""
    if not isinstance(matrix, Packed):
        return jax.tree.map(lambda values: values.reshape(-1, values.shape[-1]), matrix)
    words = matrix.words.reshape(-1, matrix.words.shape[-2] * matrix.words.shape[-1])
    gain = None if matrix.gain is None else matrix.gain.reshape(-1)
    return dataclasses.replace(matrix, words=words, gain=gain)
