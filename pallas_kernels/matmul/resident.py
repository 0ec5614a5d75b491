"""The matmul for a few rows and a format with a table, with one block on each processor.

The block's warpgroups share the table, which then has room for so many copies that no two look-ups
meet in a memory bank. They also share one split of the rows. Each takes one panel after another,
and its pipeline runs on from panel to panel. The bits are the usual kernel's.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.formats.planes import PANEL, STRIP
from pallas_kernels.lowering import streaming
from pallas_kernels.matmul import decoders
from pallas_kernels.matmul.feeds import PackedFeed
from pallas_kernels.matmul.tables import whole_table
from pallas_kernels.matmul.tiles import Product, Tiles
from pallas_kernels.mosaic import Ref
from pallas_kernels.target import Target
from pallas_kernels.weights import Matrix


class _Scratch(NamedTuple):
    weights: Ref  # Each warpgroup's stages, one after another.
    arrived: Ref  # For each of those.
    rows: Ref  # [steps, rows, depth]
    table: Ref
    filled: Ref  # For the last two.


def multiply(
    x: jax.Array, parts: list[Matrix], product: Product, tiles: Tiles, target: Target
) -> jax.Array:
    """float32 partial sums [S, M, N], for one tile of rows, parts of one format and even splits."""
    (format,), stages = product.formats, tiles.workers * tiles.stages
    feed = PackedFeed(format, table := whole_table(format), target)
    blocks, steps = target.processors // tiles.splits, product.inputs // tiles.splits // tiles.depth

    def body(x_ref: Ref, refs: list[Matrix], table_ref: Ref, out_ref: Ref, smem: _Scratch) -> None:
        streaming.read_once(target, runs_only=True)
        own, split = lax.axis_index("warpgroup"), lax.axis_index("split")
        panels = (lax.axis_index("block") + own * blocks, blocks * tiles.workers)
        worker = _Worker(tiles, feed, refs, out_ref.at[split], smem, own, split * steps, *panels)
        pl.when(own == 0)(lambda: mosaic.fetch_run(table_ref, smem.table, smem.filled))
        pl.loop(0, jnp.minimum(worker.turns, tiles.stages))(worker.fetch)
        mosaic.wait_for_earlier_kernels(target)

        @pl.when(own == 0)
        def _() -> None:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                inputs = pl.ds((worker.first_step + step) * tiles.depth, tiles.depth)
                plgpu.copy_gmem_to_smem(x_ref.at[:, inputs], smem.rows.at[step], smem.filled)

        plgpu.barrier_wait(smem.filled)
        pl.loop(0, lax.div(worker.turns, steps))(worker.multiply)

    scratch = _Scratch(
        feed.buffer(stages, tiles.depth),
        plgpu.Barrier(num_barriers=stages),
        mosaic.swizzled((steps, tiles.rows, tiles.depth), jnp.bfloat16),
        plgpu.SMEM((table.nbytes // 4,), jnp.uint32),
        plgpu.Barrier(num_arrivals=1 + steps),
    )
    return mosaic.kernel(
        body,
        f"{product.kind}_{product.outputs}x{product.inputs}",
        target,
        {"block": blocks, "split": tiles.splits},
        warpgroups=tiles.workers,
        reduction_bytes=0,
        out_type=jax.ShapeDtypeStruct((tiles.splits, len(x), product.outputs), jnp.float32),
        scratch_types=[scratch],
    )(x, parts, table.words())


@dataclass(frozen=True)
class _Worker:
    """One warpgroup. A turn is one stage's worth of its work, counted over all its panels."""

    tiles: Tiles
    feed: PackedFeed
    parts: list[Any]
    out_ref: Ref
    smem: _Scratch
    own: jax.Array
    first_step: jax.Array
    first_panel: jax.Array
    stride: int  # From one of its panels to the next.

    @property
    def turns(self) -> jax.Array:
        left = self.out_ref.shape[1] // PANEL - self.first_panel
        return lax.div(left + self.stride - 1, self.stride) * self._steps

    def fetch(self, turn: jax.Array) -> None:
        panel = self.first_panel + lax.div(turn, self._steps) * self.stride
        step, stage = self.first_step + lax.rem(turn, self._steps), self._stage(turn)

        def start(part: Any, first: int) -> None:
            source = self.feed.source(part, panel - first, step, self.tiles.depth)
            mosaic.fetch_run(source, self.smem.weights.at[stage], self.smem.arrived.at[stage])

        edges = itertools.accumulate((part.words.shape[0] for part in self.parts), initial=0)
        for part, (first, end) in zip(self.parts, itertools.pairwise(edges), strict=True):
            pl.when((panel >= first) & (panel < end))(functools.partial(start, part, first))

    def multiply(self, index: jax.Array) -> None:
        """The `index`-th of its panels."""
        accumulate = functools.partial(self._accumulate, index * self._steps, self.turns)
        sums = pl.run_scoped(accumulate, plgpu.ACC((PANEL, self.tiles.rows), jnp.float32))
        out = self.out_ref.at[:, pl.ds((self.first_panel + index * self.stride) * PANEL, PANEL)]
        out.T[...] = plgpu.layout_cast(sums * (1 / decoders.UNIT), plgpu.Layout.WGMMA_TRANSPOSED)

    @property
    def _steps(self) -> int:
        return self.smem.rows.shape[0]

    def _stage(self, turn: jax.Array) -> jax.Array:
        return self.own * self.tiles.stages + lax.rem(turn, self.tiles.stages)

    def _accumulate(self, first_turn: jax.Array, turns: jax.Array, acc: Ref) -> jax.Array:
        smem, tiles = self.smem, self.tiles

        @pl.loop(0, self._steps)
        def _(step: jax.Array) -> None:
            stage = self._stage(turn := first_turn + step)
            plgpu.barrier_wait(smem.arrived.at[stage])
            strips = self.feed.operands(smem.weights.at[stage], smem.table, step, tiles.depth)
            for index, operand in enumerate(strips):
                plgpu.wgmma(acc, operand, smem.rows.at[step, :, pl.ds(index * STRIP, STRIP)].T)
                plgpu.wgmma_wait(0)  # So many threads have registers for one strip at a time.

            @pl.when(turn + tiles.stages < turns)
            def _() -> None:
                plgpu.commit_smem()  # Every warp has read the stage before it is refilled.
                self.fetch(turn + tiles.stages)

        return acc[...]
