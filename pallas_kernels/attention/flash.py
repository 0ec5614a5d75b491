"""What a block of the attention kernel does with one split: flash attention over its pages."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.mask import CAUSAL, AttentionMask
from pallas_kernels.attention.pages import PackedPages, Pages
from pallas_kernels.attention.splits import TILE, Splits
from pallas_kernels.mosaic import PER_ROW, WGMMA, Ref
from pallas_kernels.pool import PAGE_SIZE
from pallas_kernels.target import Target

_FLOOR = -1e30  # Stands for minus infinity where a difference of two must not be NaN.
_KEYS, _VALUES = range(2)

Running = tuple[jax.Array, jax.Array, jax.Array]


@dataclass(frozen=True)
class Job:
    pages: Pages
    splits: Splits
    width: int
    softmax_scale: float
    target: Target
    mask: AttentionMask


class Inputs(NamedTuple):
    queries: Ref
    pool: list[Ref]
    table: Ref
    starts: Ref
    scales: Ref | None
    gates: Ref | None = None  # These two only in prefill. Otherwise the merge applies them.
    sinks: Ref | None = None
    shares: Ref | None = None  # As `share_out` gives them.


class Scratch(NamedTuple):
    queries: Ref
    pages: Any
    pages_arrived: Ref
    queries_arrived: Ref
    out: Ref | None
    # None, unless a second warpgroup decodes: barriers for the key tile and for the value tile.
    decoded: Ref
    free: Ref


class Walk:
    """One split of one sequence. Step i is its i-th page."""

    def __init__(
        self,
        job: Job,
        inputs: Inputs,
        scratch: Scratch,
        sequence: jax.Array,
        start: jax.Array,
        split: jax.Array,
        together: jax.Array | None = None,
    ) -> None:
        """With `together`, it walks that many neighbouring splits, and `split` counts in those."""
        self.job, self.inputs, self.scratch = job, inputs, scratch
        self.splits = job.splits if together is None else job.splits.grouped(together)
        self.sequence, self.start, self.split = sequence, start, split
        tile, rows = lax.axis_index("tile"), inputs.queries.shape[2]
        tiles = -(-rows // TILE)
        self.head, self.first_row = lax.div(tile, tiles), lax.rem(tile, tiles) * TILE
        self.rows = min(rows, TILE)
        self.copies = job.splits.copies(rows)
        self.steps = self.splits.steps(split, lax.div(start + (job.width - 1), PAGE_SIZE))

    def position(self, step: jax.Array) -> jax.Array:
        return self.splits.page(self.split, step) * PAGE_SIZE

    def written(self, step: jax.Array) -> jax.Array:
        return self.start + self.job.width - self.position(step)

    def fill_stages(self) -> None:
        pl.loop(0, jnp.minimum(self.steps, self.job.splits.stages))(self._fetch)

    def wait_for(self, step: jax.Array) -> jax.Array:
        """Returns the page's stage."""
        stage = lax.rem(step, self.job.splits.stages)
        plgpu.barrier_wait(self.scratch.pages_arrived.at[stage])
        return stage

    def refill(self, step: jax.Array, commit: bool = False) -> None:
        """Every warp must be done with the step's stage, which committing shared memory shows."""

        @pl.when(step + self.job.splits.stages < self.steps)
        def _() -> None:
            if commit:
                plgpu.commit_smem()
            self._fetch(step + self.job.splits.stages)

    def _fetch(self, step: jax.Array) -> None:
        job, inputs, stage = self.job, self.inputs, lax.rem(step, self.job.splits.stages)
        page = inputs.table[self.sequence, self.splits.page(self.split, step)]
        index, arrived = page * inputs.queries.shape[1] + self.head, self.scratch.pages_arrived
        destinations = job.pages.destinations(self.scratch.pages, stage)
        for array, destination in zip(inputs.pool, destinations, strict=True):
            plgpu.copy_gmem_to_smem(array.at[index], destination, arrived.at[stage])


def attend(walk: Walk) -> tuple[jax.Array, jax.Array]:
    """Softmax attention over the split's pages: the result [64, D], and log2 of its mass [64]."""
    job, inputs, scratch = walk.job, walk.inputs, walk.scratch
    row, key = (
        plgpu.broadcasted_iota(jnp.int32, (TILE, PAGE_SIZE), axis, layout=WGMMA) for axis in (0, 1)
    )
    key_scale, value_scale = (1 if inputs.scales is None else inputs.scales[i] for i in (0, 1))
    factor = job.softmax_scale * math.log2(math.e) * key_scale
    take_page = _take_page if scratch.free is None else _take_decoded_page

    def step(index: jax.Array, running: Running) -> Running:
        first = walk.position(index)
        positions = walk.start + lax.rem(row + walk.first_row, job.width)
        if walk.copies > 1:
            positions = walk.start + lax.rem(lax.rem(row, walk.rows), job.width)
        visible = job.mask.allows(key + first, positions, walk.start + (job.width - 1))
        if walk.copies > 1:
            copy = lax.rem(lax.div(first, job.splits.run * PAGE_SIZE), walk.copies)
            visible &= lax.div(row, walk.rows) == copy
        return take_page(walk, index, visible, factor, running)

    source = inputs.queries.at[walk.sequence, walk.head, pl.ds(walk.first_row, walk.rows)]
    for copy in range(walk.copies):
        place = scratch.queries.at[pl.ds(copy * walk.rows, walk.rows)]
        plgpu.copy_gmem_to_smem(source, place, scratch.queries_arrived)
    if scratch.free is None:
        walk.fill_stages()
    else:
        plgpu.barrier_arrive(scratch.free.at[_KEYS])
    plgpu.barrier_wait(scratch.queries_arrived)
    # Every split has a page. Saying so removes a branch that would spill registers.
    steps = jnp.maximum(walk.steps, 1)
    peak, mass, out = lax.fori_loop(0, steps, step, nothing_yet(job.pages.value_size))
    if job.mask != CAUSAL:  # A row that saw no key gives zeros, and its peak gives it no weight.
        mass = jnp.maximum(mass, 1.0)
    return out * spread(value_scale / mass, out), peak + jnp.log(mass) * math.log2(math.e)


def _take_page(
    walk: Walk, step: jax.Array, visible: jax.Array, factor: Any, running: Running
) -> Running:
    """A lone warpgroup's step. It decodes any values while the tensor cores score the keys."""
    pages, buffers, stage = walk.job.pages, walk.scratch.pages, walk.wait_for(step)
    keys = pages.keys(buffers, stage)
    scores = _scores(walk, keys, lambda: pages.prepare_values(buffers, stage, walk.written(step)))
    scores *= pages.gain(buffers, stage) * factor
    if pages.frees_stage:
        plgpu.commit_smem()
        walk.refill(step)
    weights, running = _weigh(scores, visible, running)
    running = gather(weights, pages.values(buffers, stage), running)
    if not pages.frees_stage:
        walk.refill(step, commit=True)
    return running


def decode_pages(walk: Walk) -> None:
    """The second warpgroup's part. It fills each tile while the first is busy with the other."""
    pages, buffers = walk.job.pages, walk.scratch.pages
    decoded, free = walk.scratch.decoded, walk.scratch.free
    walk.fill_stages()

    @pl.loop(0, walk.steps)
    def _(step: jax.Array) -> None:
        stage = walk.wait_for(step)
        plgpu.barrier_wait(free.at[_KEYS])
        pages.keys(buffers, stage)
        plgpu.barrier_arrive(decoded.at[_KEYS])
        plgpu.barrier_wait(free.at[_VALUES])
        pages.prepare_values(buffers, stage, walk.written(step))
        plgpu.commit_smem()
        plgpu.barrier_arrive(decoded.at[_VALUES])
        walk.refill(step)


def _take_decoded_page(
    walk: Walk, step: jax.Array, visible: jax.Array, factor: Any, running: Running
) -> Running:
    pages, buffers = walk.job.pages, walk.scratch.pages
    assert isinstance(pages, PackedPages) and pages.shares_work
    decoded, free = walk.scratch.decoded, walk.scratch.free
    plgpu.barrier_arrive(free.at[_VALUES])
    plgpu.barrier_wait(decoded.at[_KEYS])
    scores = _scores(walk, pages.key_tile(buffers), lambda: None) * factor
    # After the last page the tile is kept, since the result may leave through it.
    pl.when(step + 1 < walk.steps)(lambda: plgpu.barrier_arrive(free.at[_KEYS]))
    weights, running = _weigh(scores, visible, running)
    plgpu.barrier_wait(decoded.at[_VALUES])
    return gather(weights, pages.values(buffers, step), running)


def nothing_yet(size: int) -> Running:
    peak = plgpu.layout_cast(jnp.full(TILE, _FLOOR, jnp.float32), PER_ROW)
    mass = plgpu.layout_cast(jnp.zeros(TILE, jnp.float32), PER_ROW)
    return peak, mass, plgpu.layout_cast(jnp.zeros((TILE, size), jnp.float32), WGMMA)


def _scores(walk: Walk, keys: Ref, meanwhile: Callable[[], None]) -> jax.Array:
    def multiply(acc: Ref) -> jax.Array:
        plgpu.wgmma(acc, walk.scratch.queries, keys.T)
        meanwhile()
        return acc[...]

    return pl.run_scoped(multiply, plgpu.ACC((TILE, PAGE_SIZE), jnp.float32))


def _weigh(scores: jax.Array, visible: jax.Array, running: Running) -> tuple[jax.Array, Running]:
    """A page's weights, from scores in powers of two, and the sums in terms of the new peak."""
    (peak, mass, out), scores = running, jnp.where(visible, scores, -jnp.inf)
    new_peak = jnp.maximum(peak, scores.max(axis=1))
    weights, decay = jnp.exp2(scores - spread(new_peak, scores)), jnp.exp2(peak - new_peak)
    mass = mass * decay + weights.sum(axis=1)
    return weights.astype(jnp.bfloat16), (new_peak, mass, out * spread(decay, out))


def gather(weights: jax.Array, values: Ref, running: Running) -> Running:
    peak, mass, out = running
    add = pl.run_state(lambda acc: plgpu.wgmma(acc, weights, values))
    return peak, mass, add(plgpu.ACC.init(out))


def spread(per_row: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(per_row, like.shape, [0])


def with_sink(out: jax.Array, log_mass: jax.Array, sinks: Ref | None, head: Any) -> jax.Array:
    if sinks is None:
        return out
    return out * spread(1 / (1 + jnp.exp2(sinks[head] * math.log2(math.e) - log_mass)), out)


def gated(x: jax.Array, gates: Ref, layout: Any) -> jax.Array:
    """x times the sigmoid of partial sums [S, *x.shape]."""
    parts = (plgpu.load(gates.at[i], layout=layout, optimized=False) for i in range(gates.shape[0]))
    return x / (1 + jnp.exp(-functools.reduce(jnp.add, parts)))


def finish_prefill(
    out: jax.Array, inputs: Inputs, sequence: Any, head: Any, staging: Ref, out_ref: Ref
) -> None:
    """Gates a head's results, and sends them through a buffer that tensor cores have just read."""
    tokens, size = pl.ds(sequence * PAGE_SIZE, PAGE_SIZE), out.shape[1]
    if inputs.gates is not None:
        out = gated(out, inputs.gates.at[:, tokens, pl.ds((2 * head + 1) * size, size)], WGMMA)
    plgpu.commit_smem()
    staging[...] = out.astype(staging.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staging, out_ref.at[tokens, pl.ds(head * size, size)])
    plgpu.wait_smem_to_gmem(0)
