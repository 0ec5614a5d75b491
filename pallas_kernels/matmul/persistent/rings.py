"""The rings of shared memory that a segment's operands stream through, and the products of them.

A stage of rows is 128 bytes deep. A strip of packed weights takes two such stages of bfloat16.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.formats.planes import PANEL, STRIP
from pallas_kernels.matmul import fp8
from pallas_kernels.matmul.feeds import Feed, PackedFeed
from pallas_kernels.matmul.persistent.schedule import Schedule
from pallas_kernels.matmul.persistent.walk import Tile
from pallas_kernels.mosaic import WGMMA, Ref

_HALF = STRIP // 2
_PROMOTED = 128  # The most rows whose FP8 partial sums fit in registers beside the whole sums.


class Buffers(NamedTuple):
    rows: Ref
    weights: list[Ref]  # For each matrix: its panels' stages, end to end.
    scales: Ref  # None, unless the rows are FP8.


class Barriers(NamedTuple):
    rows: Ref
    weights: Ref
    free: Ref  # For each stage of rows: every warpgroup has read it, and the weights with it.


class Operands(NamedTuple):
    """In global memory."""

    rows: Ref
    scales: Ref | None
    matrices: tuple[Any, ...]


@dataclass(frozen=True)
class Ring:
    schedule: Schedule
    feeds: list[Feed]  # One, or a gate's and an up's. All are packed, or none.
    quantised: bool  # Whether the rows are FP8.

    @property
    def depth(self) -> int:
        """The inputs of one step."""
        return STRIP if isinstance(self.feeds[0], PackedFeed) else _HALF

    @property
    def parts(self) -> int:
        """The stages of rows that one step takes."""
        return 1 if self.quantised else self.depth // _HALF

    @property
    def weight_stages(self) -> int:
        return -(-self.schedule.stages // self.parts)

    @property
    def _panels(self) -> int:
        """Of each matrix, in a tile."""
        return 2 * self.schedule.panels // len(self.feeds)

    def buffers(self) -> Buffers:
        stages, rows = self.schedule.stages, self.schedule.rows
        weights = [
            feed.buffer(self._panels * self.weight_stages, self.depth) for feed in self.feeds
        ]
        if not self.quantised:
            return Buffers(mosaic.swizzled((stages, rows, _HALF), jnp.bfloat16), weights, None)
        codes = mosaic.swizzled((stages, rows, STRIP), fp8.DTYPE)
        return Buffers(codes, weights, plgpu.SMEM((stages, rows), jnp.float32))

    def barriers(self) -> Barriers:
        stages = self.schedule.stages
        free: Any = plgpu.Barrier
        if self.schedule.cluster > 1:
            free = functools.partial(plgpu.ClusterBarrier, collective_axes=("member",))
        return Barriers(
            plgpu.Barrier(num_arrivals=1 + self.quantised, num_barriers=stages),
            plgpu.Barrier(num_arrivals=2 * self.schedule.panels, num_barriers=self.weight_stages),
            free(num_arrivals=2, num_barriers=stages),
        )

    def fetch(
        self, source: Operands, smem: Buffers, barriers: Barriers, tile: Tile, done: jax.Array
    ) -> None:
        stages, rows = self.schedule.stages, pl.ds(tile.row, self.schedule.rows)
        width, shared = smem.rows.shape[-1], "member" if self.schedule.cluster > 1 else None

        def fetch_weights(step: jax.Array) -> None:
            stage = lax.rem(done + step, self.weight_stages)
            for feed, refs, buffer in zip(self.feeds, source.matrices, smem.weights, strict=True):
                for panel in range(self._panels):
                    run = feed.source(refs, tile.panel + panel, tile.first + step, self.depth)
                    place = buffer.at[panel * self.weight_stages + stage]
                    mosaic.fetch_run(run, place, barriers.weights.at[stage])

        @pl.loop(0, tile.steps)
        def _(step: jax.Array) -> None:
            for part in range(self.parts):
                number = (done + step) * self.parts + part
                stage = lax.rem(number, stages)
                wait = functools.partial(plgpu.barrier_wait, barriers.free.at[stage])
                pl.when(number >= stages)(wait)
                if part == 0:
                    if self.depth == STRIP:
                        plgpu.commit_smem()  # Orders the decoders' reads before the copies.
                    fetch_weights(step)
                inputs = pl.ds((tile.first + step) * self.depth + part * width, width)
                copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=barriers.rows.at[stage])
                copy(source.rows.at[rows, inputs], smem.rows.at[stage], collective_axes=shared)
                if source.scales is not None:
                    copy(source.scales.at[tile.first + step, rows], smem.scales.at[stage])

    def drain(self, barriers: Barriers, steps: jax.Array) -> None:
        """Waits until every stage has been read, so that the next segment may use the memory."""
        used = jnp.minimum(steps * self.parts, self.schedule.stages)
        pl.loop(0, used)(lambda stage: plgpu.barrier_wait(barriers.free.at[stage]))
        plgpu.commit_smem()

    def multiply(
        self,
        smem: Buffers,
        barriers: Barriers,
        own: jax.Array,
        tile: Tile,
        done: jax.Array,
    ) -> list[jax.Array]:
        """Warpgroup `own`'s float32 [64, rows] for each of `panels(own)`, before any factor."""
        reader = _Reader(self, smem, barriers, own, tile, done)
        if self.quantised:
            return reader.promoted_sums()
        step = reader.add_packed if self.parts == 2 else reader.add_dense

        def accumulate(*sums: Ref) -> list[jax.Array]:
            pl.loop(0, tile.steps)(functools.partial(step, sums))
            return [acc[...] for acc in sums]

        kind = plgpu.ACC((PANEL, self.schedule.rows), jnp.float32)
        sums = pl.run_scoped(accumulate, *[kind] * self.schedule.panels)
        if self.parts == 1:
            reader.free(tile.steps - 1)
        return sums

    def panels(self, own: Any) -> list[tuple[Any, Any]]:
        """Which matrix, and which of the tile's panels in it, warpgroup `own` multiplies."""
        count = self.schedule.panels
        if len(self.feeds) == 1:
            return [(0, own * count + index) for index in range(count)]
        return [(own, 0)] if count == 1 else [(0, own), (1, own)]


@dataclass(frozen=True)
class _Reader:
    """One warpgroup's pass over one tile."""

    ring: Ring
    smem: Buffers
    barriers: Barriers
    own: Any
    tile: Tile
    done: jax.Array

    def add_dense(self, sums: tuple[Ref, ...], step: jax.Array) -> None:
        weights, rows = self._weights(step), self._rows(step)
        for acc, (_, stage) in zip(sums, weights, strict=True):
            plgpu.wgmma(acc, stage, rows.T)
        plgpu.wgmma_wait(len(sums))
        pl.when(step > 0)(lambda: self.free(step - 1))

    def add_packed(self, sums: tuple[Ref, ...], step: jax.Array) -> None:
        strips = [
            next(feed.operands(stage, None, self.tile.first + step, STRIP))
            for feed, stage in self._weights(step)
        ]
        halves = [self._rows(step, part) for part in (0, 1)]
        for part, rows in enumerate(halves):
            for acc, strip in zip(sums, strips, strict=True):
                plgpu.wgmma(acc, strip[:, part * _HALF : (part + 1) * _HALF], rows.T)
        for part in (0, 1):
            plgpu.wgmma_wait(len(sums) * (1 - part))
            self.free(step, part)

    def promoted_sums(self) -> list[jax.Array]:
        """The tensor cores add FP8 products with few digits, so each strip's sum starts anew."""
        rows = self.ring.schedule.rows
        height = rows // (1 if rows <= _PROMOTED else 2 if rows < 2 * _PROMOTED else 4)
        spans = [pl.ds(first, height) for first in range(0, rows, height)]

        def add(step: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            ((feed, stage),) = self._weights(step)
            (weights, scale), codes = feed.codes(stage), self._rows(step)
            scales = self.smem.scales.at[self._stage(step)]
            terms = (
                _scaled_product(weights, scale, codes.at[span], scales.at[span]) for span in spans
            )
            sums = [total + next(terms) for total in sums]
            self.free(step)
            return sums

        zeros = plgpu.layout_cast(jnp.zeros((PANEL, height), jnp.float32), WGMMA)
        sums = lax.fori_loop(0, self.tile.steps, add, [zeros] * len(spans))
        return [jnp.concatenate(sums, axis=1)]

    def free(self, step: jax.Array, part: int = 0) -> None:
        plgpu.barrier_arrive(self.barriers.free.at[self._stage(step, part)])

    def _stage(self, step: jax.Array, part: int = 0) -> jax.Array:
        return lax.rem((self.done + step) * self.ring.parts + part, self.ring.schedule.stages)

    def _rows(self, step: jax.Array, part: int = 0) -> Ref:
        stage = self._stage(step, part)
        plgpu.barrier_wait(self.barriers.rows.at[stage])
        return self.smem.rows.at[stage]

    def _weights(self, step: jax.Array) -> list[tuple[Any, Ref]]:
        stages = self.ring.weight_stages
        stage = lax.rem(self.done + step, stages)
        plgpu.barrier_wait(self.barriers.weights.at[stage])
        return [
            (self.ring.feeds[matrix], self.smem.weights[matrix].at[panel * stages + stage])
            for matrix, panel in self.ring.panels(self.own)
        ]


def _scaled_product(weights: jax.Array, scale: jax.Array, rows: Ref, row_scales: Ref) -> jax.Array:
    shape = (PANEL, rows.shape[0])

    def multiply(acc: Ref) -> jax.Array:
        plgpu.wgmma(acc, weights, rows.T)
        per_row = plgpu.load(row_scales, layout=WGMMA.reduce(0), optimized=False)
        factors = plgpu.layout_cast(lax.broadcast_in_dim(per_row, shape, [1]), WGMMA)
        return factors * lax.broadcast_in_dim(scale, shape, [0]) * acc[...]

    return pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))
