"""Launches the persistent matmul, and gives each warpgroup its part."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.arrays import round_up
from pallas_kernels.lowering import streaming
from pallas_kernels.matmul import fp8
from pallas_kernels.matmul.block import scaled
from pallas_kernels.matmul.feeds import feeds_for
from pallas_kernels.matmul.persistent import fp8_rows, results
from pallas_kernels.matmul.persistent.rings import Barriers, Buffers, Operands, Ring
from pallas_kernels.matmul.persistent.schedule import Schedule
from pallas_kernels.matmul.persistent.walk import Tile, Walk
from pallas_kernels.matmul.tiles import Product
from pallas_kernels.mosaic import Ref
from pallas_kernels.target import Target
from pallas_kernels.weights import ALIGN, Matrix

_FETCHER = 2  # The warpgroup that multiplies nothing.


class _Segment(NamedTuple):
    ring: Ring
    walk: Walk
    operands: Operands
    smem: Buffers
    barriers: Barriers


@dataclass(frozen=True)
class _Block:
    target: Target
    segments: list[_Segment]
    out_ref: Ref
    results: results.Scratch

    @property
    def registers(self) -> tuple[int, int]:
        """Of a thread that fetches, and of one that multiplies."""
        return (24, 240) if any(one.ring.quantised for one in self.segments) else (40, 232)


def multiply(
    x: jax.Array,
    segments: list[tuple[Matrix, ...]],
    owners: jax.Array | None,
    product: Product,
    splits: int,
    schedule: Schedule,
    target: Target,
    scales: jax.Array | None = None,
) -> jax.Array:
    """[splits, len(x), padded outputs]. The last tile of rows may lie partly outside both.

    With `scales`, x is already what `fp8_rows.quantise` gives.
    """
    rings = [
        Ring(schedule, feeds_for(one, target), bool(product.fp8_rows) and fp8.takes(one))
        for one in segments
    ]
    scheme, quantised = product.fp8_rows if product.quantises else None, None
    if scheme:
        quantised = fp8_rows.quantise(x, scheme, target) if scales is None else (x, scales)
    operands = [
        Operands(*quantised, one) if quantised and ring.quantised else Operands(x, None, one)
        for ring, one in zip(rings, segments, strict=True)
    ]
    edges = itertools.accumulate((round_up(one[0].shape[0], ALIGN) for one in segments), initial=0)
    spans = list(itertools.starmap(range, itertools.pairwise(edges)))
    row_tiles, width = -(-len(x) // schedule.rows), schedule.width(product.gated)
    blocks = min(target.processors, row_tiles * splits * product.outputs // width)
    clusters, dtype = blocks // schedule.cluster, jnp.bfloat16 if product.activate else jnp.float32

    def body(refs: list[Operands], experts: tuple[Ref, Ref], out_ref: Ref, *scratch: Any) -> None:
        if row_tiles == 1:  # No other block reads the same weights.
            streaming.read_once(target, runs_only=True)
        buffers, barriers, *rest = scratch
        walks = [Walk(product, schedule, splits, row_tiles, s, clusters, *experts) for s in spans]
        parts = list(map(_Segment, rings, walks, refs, buffers, barriers))
        _run(_Block(target, parts, out_ref, *rest))

    buffers = [ring.buffers() for ring in rings]
    cluster: Any = {"cluster": (schedule.cluster,), "cluster_names": ("member",)}
    return mosaic.kernel(
        body,
        f"{product.kind}_{product.outputs}x{product.inputs}",
        target,
        {"cluster": clusters},
        warpgroups=3,
        reduction_bytes=0,
        out_type=jax.ShapeDtypeStruct((splits, len(x), product.outputs), dtype),
        scratch_types=[
            plgpu.RefUnion(*buffers) if buffers[1:] else buffers,
            [ring.barriers() for ring in rings],
            results.scratch(dtype, product.gated and schedule.panels == 1),
        ],
        **(cluster if schedule.cluster > 1 else {}),
    )(operands, (owners, None if owners is None else (owners >= 0).sum(keepdims=True)))


def _run(block: _Block) -> None:
    mosaic.wait_for_earlier_kernels(block.target)
    warpgroup = lax.axis_index("warpgroup")
    multipliers = functools.partial(_multiply, block, warpgroup)
    if block.results.handed is not None:  # Then they read different matrices.
        each = [functools.partial(_multiply, block, own) for own in (0, 1)]
        multipliers = functools.partial(lax.cond, warpgroup == 0, *each)
    lax.cond(warpgroup == _FETCHER, lambda: _fetch(block), multipliers)


def _fetch(block: _Block) -> None:
    mosaic.keep_registers(block.registers[0], block.target)
    for ring, walk, operands, smem, barriers in block.segments:
        fetch = functools.partial(ring.fetch, operands, smem, barriers)
        ring.drain(barriers, walk.each(ring.depth, fetch))


def _multiply(block: _Block, own: Any) -> None:
    mosaic.keep_registers(block.registers[1], block.target)
    for segment in block.segments:
        segment.walk.each(segment.ring.depth, functools.partial(_take, block, segment, own))
    plgpu.wait_smem_to_gmem(0)


def _take(block: _Block, segment: _Segment, own: Any, tile: Tile, done: jax.Array) -> None:
    ring, panels = segment.ring, segment.ring.panels(own)
    sums = ring.multiply(segment.smem, segment.barriers, own, tile, done)
    factors = (
        ring.feeds[matrix].factor(
            segment.operands.matrices[matrix], tile.panel + panel, ring.quantised
        )
        for matrix, panel in panels
    )
    results.Results(block.out_ref, block.results, own, tile).store(
        list(map(scaled, sums, factors)), [panel for _, panel in panels], len(ring.feeds) == 2
    )
