"""The Mosaic GPU paged attention: a block takes up to 64 query rows of one key/value head.

Outside prefill a page's index decides its split, and a second kernel merges the splits in order.
A page that a token cannot see changes none of its bits. So the result follows the token's position
alone, and verifying k + 1 tokens gives what decoding them one by one does.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.attention import flash, paired
from pallas_kernels.attention.flash import Inputs, Job, Scratch, Walk
from pallas_kernels.attention.mask import CAUSAL, AttentionMask
from pallas_kernels.attention.merge import merge
from pallas_kernels.attention.pages import PackedPages, Pages, PlainPages
from pallas_kernels.attention.splits import TILE, Splits, choose, share_out
from pallas_kernels.lowering import streaming
from pallas_kernels.mosaic import WGMMA, Ref, shared_bytes
from pallas_kernels.pool import Pool
from pallas_kernels.target import Target


def paged_attention(
    queries: jax.Array,
    pool: Pool,
    table: jax.Array,
    starts: jax.Array,
    scales: jax.Array | None,
    heads: int,
    width: int,
    target: Target,
    prefill: bool,
    kv_dtype: str | None,
    splits: Splits | None = None,
    gates: jax.Array | None = None,
    sinks: jax.Array | None = None,
    mask: AttentionMask = CAUSAL,
    softmax_scale: float | None = None,
) -> jax.Array:
    size = queries.shape[-1]
    scale = softmax_scale or size**-0.5
    pages = PackedPages(pool, size, kv_dtype, target) if kv_dtype else PlainPages(pool, size)
    in_pairs = target.is_hopper and heads // queries.shape[1] % 2 == 0
    if prefill and in_pairs and not kv_dtype and mask == CAUSAL and not splits:
        inputs = Inputs(queries, pages.arrays, table, starts, None, gates, sinks)
        return paired.prefill(inputs, heads, scale, target)
    arrays = (queries, pages, table, starts, scales, gates)
    return attend(*arrays, heads, width, scale, target, prefill, splits, sinks, mask)


def attend(
    queries: jax.Array,
    pages: Pages,
    table: jax.Array,
    starts: jax.Array,
    scales: jax.Array | None,
    gates: jax.Array | None,
    heads: int,
    width: int,
    softmax_scale: float,
    target: Target,
    prefill: bool,
    splits: Splits | None,
    sinks: jax.Array | None = None,
    mask: AttentionMask = CAUSAL,
) -> jax.Array:
    (_, kv_heads, rows, size), value_size, batch = queries.shape, pages.value_size, len(starts)
    tiles = -(-rows // TILE)
    all_tiles = batch * kv_heads * tiles
    whole = prefill or mask.one_split
    splits = splits or choose(pages, whole, kv_heads, batch, all_tiles, table.shape[1], target)
    job = Job(pages, splits, width, softmax_scale, target, mask)
    while job.splits.stages > 1 and not target.holds(shared_bytes(_scratch(job, rows, size))):
        job = replace(job, splits=replace(splits, stages=job.splits.stages - 1))
    lead = (batch, kv_heads, splits.count)
    partials = [
        jax.ShapeDtypeStruct((*lead, rows, value_size), jnp.bfloat16),
        jax.ShapeDtypeStruct((*lead, tiles * TILE), jnp.float32),
    ]
    result = [jax.ShapeDtypeStruct((batch * width, heads * value_size), queries.dtype)]
    inputs = Inputs(queries, pages.arrays, table, starts, scales)
    grid = {"split": splits.blocks, "sequence": batch}
    if prefill:
        inputs = inputs._replace(gates=gates, sinks=sinks)
    elif splits.shares:
        inputs, grid = inputs._replace(shares=share_out(splits, starts)), {"share": splits.shares}
    results = mosaic.kernel(
        functools.partial(_prefill_body if prefill else _split_body, job),
        "prefill_attention" if prefill else "attention",
        target,
        grid | {"tile": kv_heads * tiles},
        reduction_bytes=0,
        out_type=result if prefill else partials,
        scratch_types=[_scratch(job, rows, size)],
        warpgroups=splits.warpgroups,
    )(inputs)
    return (
        results[0] if prefill else merge(job, results[0], results[1], starts, gates, sinks, heads)
    )


def _scratch(job: Job, rows: int, size: int) -> Scratch:
    pages, splits = job.pages, job.splits
    # A result leaves through the queries' tile or the keys'. Hopper has room for it otherwise.
    borrows = not job.target.is_hopper or pages.value_size == size
    handover = plgpu.Barrier(num_barriers=2) if splits.warpgroups > 1 else None
    return Scratch(
        mosaic.swizzled((TILE, size), jnp.bfloat16),
        pages.scratch(splits.stages),
        plgpu.Barrier(num_arrivals=len(pages.arrays), num_barriers=splits.stages),
        plgpu.Barrier(num_arrivals=splits.copies(rows)),
        None if borrows else mosaic.swizzled((TILE, pages.value_size), jnp.bfloat16),
        decoded=handover,
        free=handover,
    )


def _staging(job: Job, scratch: Scratch) -> Ref:
    """A warp reads and writes only its own rows of the queries' tile."""
    return scratch.queries.at[:, : job.pages.value_size] if scratch.out is None else scratch.out


def _prefill_body(job: Job, inputs: Inputs, out_ref: Ref, scratch: Scratch) -> None:
    # The last sequences of a long prompt have the most pages, so they start first.
    sequence = inputs.queries.shape[0] - 1 - lax.axis_index("sequence")
    mosaic.wait_for_earlier_kernels(job.target)

    def run(walk: Walk) -> None:
        head = lax.axis_index("tile")
        out = job.pages.restore(flash.with_sink(*flash.attend(walk), inputs.sinks, head), WGMMA)
        flash.finish_prefill(out, inputs, sequence, head, _staging(job, scratch), out_ref)

    start = inputs.starts[sequence]
    _share(Walk(job, inputs, scratch, sequence, start, lax.axis_index("split")), run)


def _split_body(
    job: Job, inputs: Inputs, out_ref: Ref, log_mass_ref: Ref, scratch: Scratch
) -> None:
    splits, rows, together = job.splits, inputs.queries.shape[2], None
    if rows <= TILE:
        streaming.read_once(job.target)
    mosaic.wait_for_earlier_kernels(job.target)
    if inputs.shares is None:
        sequence, block, blocks = lax.axis_index("sequence"), lax.axis_index("split"), splits.blocks
        start = inputs.starts[sequence]
    else:
        sequence, start, block, blocks = (
            inputs.shares[lax.axis_index("share"), i] for i in range(4)
        )
        together = jnp.minimum(lax.div(splits.count, blocks), splits.copies(rows))
    last = splits.last(start + (job.width - 1))

    def run(walk: Walk) -> None:
        out, log_mass = flash.attend(walk)
        staging = _staging(job, scratch)
        if isinstance(job.pages, PackedPages) and job.target.is_hopper:
            staging = job.pages.key_tile(scratch.pages)
        if splits.warpgroups > 1:
            plgpu.commit_smem()  # Nothing else shows that every warp has scored the last keys.
        staging[...] = out.astype(staging.dtype)
        plgpu.commit_smem()

        def send(split: jax.Array, copy: int) -> None:
            place, own = (
                (sequence, walk.head, split),
                staging.at[pl.ds(copy * walk.rows, walk.rows)],
            )
            plgpu.copy_smem_to_gmem(own, out_ref.at[*place, pl.ds(walk.first_row, walk.rows)])
            log_mass_ref[*place, pl.ds(walk.first_row, TILE)] = log_mass

        if together is None:
            send(walk.split, 0)
        else:
            first = walk.split * together
            for copy in range(walk.copies):
                split = first - lax.rem(first, walk.copies) + copy
                walked = (split >= first) & (split < first + together) & (split <= last)
                pl.when(walked)(functools.partial(send, split, copy))
        plgpu.wait_smem_to_gmem(0)

    def take(split: jax.Array) -> None:
        _share(Walk(job, inputs, scratch, sequence, start, split, together), run)

    if together is None and splits.blocks >= splits.count:
        pl.when(block <= last)(lambda: take(block))
    else:
        final = last if together is None else lax.div(last, together)
        turns = lax.div(final - block + blocks, blocks)
        pl.loop(0, turns)(lambda turn: take(block + turn * blocks))


def _share(walk: Walk, run: Callable[[Walk], None]) -> None:
    if walk.job.splits.warpgroups == 1:
        run(walk)
    else:
        lax.cond(
            lax.axis_index("warpgroup") == 0, lambda: run(walk), lambda: flash.decode_pages(walk)
        )
