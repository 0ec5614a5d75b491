"""What one block of the matmul kernel does: one body for every format, decoding and prefill.

The weights are the tensor core's left operand and the rows its right one. So eight rows cost what
one does, packed weights are decoded in registers, and a row's bits ignore its neighbours.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.formats.planes import PANEL
from pallas_kernels.lowering import streaming
from pallas_kernels.matmul.feeds import Feed, PackedFeed, feeds_for
from pallas_kernels.matmul.tables import Table
from pallas_kernels.matmul.tiles import Tiles, share
from pallas_kernels.mosaic import Ref
from pallas_kernels.target import Target
from pallas_kernels.weights import Matrix

_TRANSPOSED = plgpu.Layout.WGMMA_TRANSPOSED
_PREFETCHERS = 3  # Blocks for each processor. Later ones start when memory is busy.


class _Pipeline(NamedTuple):
    """One warpgroup's stages of rows, and a barrier for each."""

    x_smem: Ref
    arrived: Ref


class _Lookup(NamedTuple):
    """One warpgroup's copy of a table, and a barrier for it."""

    smem: Ref
    arrived: Ref


class Place(NamedTuple):
    """Which tile of rows, of outputs and of inputs a block takes."""

    m: Any
    n: Any
    split: Any


@dataclass(frozen=True)
class Block:
    """What a block has, whichever matrix it reads."""

    tiles: Tiles
    target: Target
    place: Place
    x_ref: Ref
    table_refs: dict[Table, Ref]
    out_ref: Ref  # float32 for partial sums, or bfloat16 for finished ones.
    pipelines: list[_Pipeline]
    handover: list[Ref]  # With several warpgroups: their sums, and a barrier for them.
    squares: bool = False  # Whether relu squared finishes the sums of one matrix.


@dataclass(frozen=True)
class _Panel:
    """64 outputs of one matrix, and the shared memory that they stream through."""

    feed: Feed
    refs: Any  # The matrix, with refs in place of its arrays.
    index: jax.Array
    buffer: Ref


def scratch_for(tiles: Tiles, matrices: int) -> list[Any]:
    """The types of a block's `pipelines` and `handover`."""
    stages, count = tiles.crews * tiles.stages, tiles.warpgroups
    pipeline = _Pipeline(
        mosaic.swizzled((stages, tiles.rows, tiles.depth), jnp.bfloat16),
        plgpu.Barrier(num_arrivals=1 + tiles.panels * matrices // count, num_barriers=stages),
    )
    handover = [
        mosaic.swizzled((tiles.threads, PANEL, tiles.rows), jnp.float32, 32),
        plgpu.Barrier(num_arrivals=tiles.threads),
    ]
    return [[pipeline] * count, handover if tiles.threads > 1 else []]


def run_block(block: Block, matrices: tuple[Matrix, ...], skip: Any) -> None:
    """Output panel n comes from panel n + skip of each matrix.

    The buffers are scoped, so a stack needs the shared memory of its widest part only.
    """
    tiles = block.tiles
    feeds = feeds_for(matrices, block.target)
    indices = [block.place.n * tiles.panels + i for i in range(tiles.panels)]

    def run(buffers: list[Ref], lookups: list[dict[Table, _Lookup]]) -> None:
        spare = iter(buffers)
        panels = [
            _Panel(feed, refs, index + skip, next(spare))
            for index in indices
            for feed, refs in zip(feeds, matrices, strict=True)
        ]
        if tiles.threads == 1:
            sums, factors = _multiply(block, 0, 0, panels, lookups[0])
            _store(block, indices, list(map(scaled, sums, factors)))
            return
        (handed, ready), number = block.handover, lax.axis_index("warpgroup")

        def finish(factors: list[Any]) -> None:
            plgpu.barrier_wait(ready)
            sums = [plgpu.load(handed.at[i], layout=mosaic.WGMMA) for i in range(tiles.threads)]
            runs = (sums[i : i + tiles.crews] for i in range(0, len(sums), tiles.crews))
            totals = (functools.reduce(jnp.add, run) for run in runs)
            _store(block, indices, list(map(scaled, totals, factors)))

        def multiply(own: int) -> None:
            crew = number - own * tiles.crews if tiles.crews > 1 else 0
            (handed[number],), factors = _multiply(block, own, crew, panels, lookups[own])
            plgpu.barrier_arrive(ready)
            if own == 0:
                pl.when(crew == 0)(functools.partial(finish, factors))

        if tiles.warpgroups == 1:
            multiply(0)
        else:
            lax.cond(number < tiles.crews, lambda: multiply(0), lambda: multiply(1))

    lookup = {
        table: _Lookup(plgpu.SMEM((table.nbytes // 4,), jnp.uint32), plgpu.Barrier())
        for feed in feeds
        if (table := feed.table)
    }
    pl.run_scoped(
        run,
        [feed.buffer(tiles.crews * tiles.stages, tiles.depth) for _ in indices for feed in feeds],
        [lookup] * tiles.warpgroups,
        collective_axes=("warpgroup",) if tiles.threads > 1 else (),
    )


def _store(block: Block, indices: list[jax.Array], sums: list[jax.Array]) -> None:
    """Each panel has one sum, or a gate's and then an up's."""
    rows = pl.ds(block.place.m * block.tiles.rows, block.tiles.rows)
    out, idle = block.out_ref.at[block.place.split, rows], block.pipelines[0].x_smem
    destinations = [out.at[:, pl.ds(index * PANEL, PANEL)] for index in indices]
    if len(sums) > len(destinations):
        pairs = zip(sums[::2], sums[1::2], strict=True)
        _store_narrow(destinations, [gated(*pair) for pair in pairs], idle)
    elif out.dtype != jnp.float32:
        _store_narrow(destinations, list(map(squared, sums)) if block.squares else sums, idle)
    else:
        for destination, value in zip(destinations, sums, strict=True):
            destination.T[...] = plgpu.layout_cast(value, _TRANSPOSED)


def gated(gate: jax.Array, up: jax.Array) -> jax.Array:
    return gate / (1 + jnp.exp(-gate)) * up


def squared(x: jax.Array) -> jax.Array:
    return jnp.maximum(x, 0.0) * x


def _multiply(
    block: Block, own: int, crew: Any, every: list[_Panel], lookups: dict[Table, _Lookup]
) -> tuple[list[jax.Array], list[Any]]:
    """Its own panels' float32 [64, rows] over its inputs, and the factor of every panel.

    Parts must be added before that factor, which may round.
    """
    tiles, (x_smem, arrived) = block.tiles, block.pipelines[own]
    panels = every if tiles.warpgroups == 1 else [every[own]]
    lone = block.x_ref.shape[0] == tiles.rows  # Then all of a token's experts read this tile.
    rows = pl.ds(0 if lone else block.place.m * tiles.rows, tiles.rows)
    inputs, base = block.x_ref.shape[1], crew * tiles.stages
    run, runs = (crew, tiles.crews) if tiles.crews > 1 else (block.place.split, tiles.splits)
    first, steps = share(run, inputs, runs, tiles.depth)
    groups = _groups(panels, tiles.rows, block.target)

    def fetch_weights(step: Any, stage: Any) -> None:
        for panel in panels:
            source = panel.feed.source(panel.refs, panel.index, first + step, tiles.depth)
            mosaic.fetch_run(source, panel.buffer.at[stage], arrived.at[stage])

    def prefetch_weights(step: Any) -> None:
        for one in panels:
            if isinstance(one.feed, PackedFeed):
                streaming.prefetch(one.feed.source(one.refs, one.index, first + step, tiles.depth))

    def fetch_rows(step: Any, stage: Any) -> None:
        source = block.x_ref.at[rows, pl.ds((first + step) * tiles.depth, tiles.depth)]
        plgpu.copy_gmem_to_smem(source, x_smem.at[stage], arrived.at[stage])

    def operands(panel: _Panel, stage: Any, step: Any) -> Iterator[Any]:
        table: Any = lookups[panel.feed.table].smem if panel.feed.table else None
        return panel.feed.operands(panel.buffer.at[stage], table, step, tiles.depth)

    def accumulate(start: Any, end: Any, *sums: Ref) -> list[jax.Array]:
        @pl.loop(start, end)
        def _(step: jax.Array) -> None:
            stage = base + lax.rem(step, tiles.stages)
            plgpu.barrier_wait(arrived.at[stage])
            for group, acc in zip(groups, sums, strict=True):
                found = [operands(panel, stage, first + step) for panel in group]
                for index, operand in enumerate(map(_stacked, *found)):
                    columns = pl.ds(index * operand.shape[1], operand.shape[1])
                    plgpu.wgmma(acc, operand, x_smem.at[stage, :, columns].T)
            plgpu.wgmma_wait(0)

            @pl.when(step + tiles.stages < steps)
            def _() -> None:
                plgpu.commit_smem()  # Every warp has read the stage before it is refilled.
                fetch_weights(step + tiles.stages, stage)
                fetch_rows(step + tiles.stages, stage)

        totals = [acc[...] for acc in sums]
        return [x[i : i + PANEL] for x in totals for i in range(0, len(x), PANEL)]

    ahead = jnp.minimum(steps, tiles.stages)
    for table, lookup in lookups.items():
        fetch = functools.partial(mosaic.fetch_run, block.table_refs[table], *lookup)
        pl.when(crew == 0)(fetch)
    pl.loop(0, ahead)(lambda step: fetch_weights(step, base + step))
    mosaic.wait_for_earlier_kernels(block.target)
    pl.loop(0, ahead)(lambda step: fetch_rows(step, base + step))
    if tiles.prefetched and mosaic.overlaps(block.target):
        # The stages are full by now, so memory would idle until the rows come and one is free.
        order = block.place.n * tiles.splits + block.place.split
        count = jnp.where(order < _PREFETCHERS * block.target.processors, tiles.prefetched, 0)
        pl.loop(ahead, jnp.minimum(steps, ahead + count))(prefetch_weights)
    factors = [panel.feed.factor(panel.refs, panel.index) for panel in every]
    for lookup in lookups.values():
        plgpu.barrier_wait(lookup.arrived)
    types = [plgpu.ACC((len(group) * PANEL, tiles.rows), jnp.float32) for group in groups]

    def between(start: Any, end: Any) -> list[jax.Array]:
        return pl.run_scoped(functools.partial(accumulate, start, end), *types)

    if tiles.parts == tiles.crews:
        return between(0, steps), factors

    def add(part: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        start, count = share(part, inputs, tiles.parts, tiles.depth)
        return list(map(jnp.add, sums, between(start, start + count)))

    zeros = plgpu.layout_cast(jnp.zeros((PANEL, tiles.rows), jnp.float32), mosaic.WGMMA)
    return lax.fori_loop(0, tiles.parts, add, [zeros] * len(panels)), factors


def _groups(panels: list[_Panel], rows: int, target: Target) -> list[list[_Panel]]:
    """The panels that take one product together. That changes no bit.

    Off Hopper, each warp loads all the rows for each product, which bounds a tile's speed. With
    more than 64 rows, two panels' sums and operands would not fit a thread's registers.
    """
    together = len({type(panel.feed) for panel in panels}) == 1 and 32 <= rows <= 64
    return [panels] if together and not target.is_hopper else [[one] for one in panels]


def _stacked(*operands: Any) -> Any:
    if len(operands) == 1:
        return operands[0]
    return jnp.concatenate([x if isinstance(x, jax.Array) else x[...] for x in operands])


def scaled(sums: jax.Array, factor: jax.Array | float | None) -> jax.Array:
    if isinstance(factor, jax.Array):
        factor = lax.broadcast_in_dim(factor, sums.shape, [0])
    return sums if factor is None else sums * factor


def _store_narrow(destinations: list[Ref], values: list[jax.Array], x_smem: Ref) -> None:
    """Goes through the idle stages: from registers, 16-bit stores would fill half sectors."""
    plgpu.commit_smem()
    for stage, (destination, value) in enumerate(zip(destinations, values, strict=True)):
        staging = x_smem.at[stage, :, :PANEL]
        staging.T[...] = plgpu.layout_cast(value.astype(destination.dtype), _TRANSPOSED)
        plgpu.commit_smem()
        for row in range(0, staging.shape[0], 8):  # Only eight rows of it are contiguous.
            plgpu.copy_smem_to_gmem(staging.at[pl.ds(row, 8)], destination.at[pl.ds(row, 8)])
    plgpu.wait_smem_to_gmem(0)
