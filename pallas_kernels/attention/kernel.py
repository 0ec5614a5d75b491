"""The Mosaic GPU paged attention: a block takes up to 64 query rows of one key/value head.

Outside prefill, page p goes to split p % SPLITS, and a second kernel merges the splits in order.
A page that a token cannot see changes none of its bits. So the result follows the token's position
alone, and verifying k + 1 tokens gives what decoding them one by one does.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.arrays import round_up
from pallas_kernels.backend import Backend
from pallas_kernels.mosaic import PER_ROW, WGMMA, Ref
from pallas_kernels.pool import PAGE_SIZE

SPLITS = 16  # With 8 key/value heads, one long stream then covers an H100's 132 processors.
_TILE = 64
_STAGES = 2
_FLOOR = -1e30  # Stands for minus infinity where a difference of two must not be NaN.
_ONE_WARP = plgpu.Layout.TILED(
    plgpu.Tiling(((64,), (2,))), warp_dims=(plgpu.Replicated(4),), lane_dims=(-2,), vector_dim=-1
)

_Running = tuple[jax.Array, jax.Array, jax.Array]


def paged_attention(
    queries: jax.Array,
    pool: jax.Array,
    table: jax.Array,
    starts: jax.Array,
    heads: int,
    width: int,
    backend: Backend,
    prefill: bool,
) -> jax.Array:
    batch, kv_heads, rows, size = queries.shape
    tiles = -(-rows // _TILE)
    splits = 1 if prefill else min(SPLITS, table.shape[1])
    scratch = [
        mosaic.swizzled((_TILE, size), queries.dtype),
        mosaic.swizzled((_STAGES, 2 * PAGE_SIZE, size), pool.dtype),
        plgpu.Barrier(num_barriers=_STAGES + 1),
    ]
    if prefill:
        out_type = [jax.ShapeDtypeStruct((batch * width, heads * size), queries.dtype)]
    else:
        scratch.append(mosaic.swizzled((_TILE, size), jnp.float32))
        out_type = [
            jax.ShapeDtypeStruct((batch, kv_heads, splits, *shape), jnp.float32)
            for shape in ((rows, size), (tiles * _TILE,))
        ]
    results = mosaic.kernel(
        functools.partial(_prefill_body if prefill else _split_body, width, splits, backend),
        "prefill_attention" if prefill else "attention",
        backend,
        {"split": splits, "sequence": batch, "tile": kv_heads * tiles},
        out_type=out_type,
        scratch_types=scratch,
    )(queries, pool.reshape(-1, 2 * PAGE_SIZE, size), table, starts)
    return results[0] if prefill else _merge(results[0], results[1], starts, heads, width, backend)


def _prefill_body(width: int, splits: int, backend: Backend, *refs: Ref) -> None:
    q_ref, pool_ref, table_ref, starts_ref, out_ref, q_smem, kv_smem, arrived = refs
    # The last sequences of a long prompt have the most pages, so they start first.
    sequence, head = q_ref.shape[0] - 1 - lax.axis_index("sequence"), lax.axis_index("tile")
    mosaic.wait_for_earlier_kernels(backend)
    inputs = (q_ref, pool_ref, table_ref, q_smem, kv_smem, arrived)
    out, _ = _attend(*inputs, sequence, starts_ref[sequence], width, splits)
    size = q_ref.shape[-1]
    plgpu.commit_smem()
    q_smem[...] = out.astype(out_ref.dtype)
    plgpu.commit_smem()
    target = out_ref.at[pl.ds(sequence * width, width), pl.ds(head * size, size)]
    plgpu.copy_smem_to_gmem(q_smem, target)
    plgpu.wait_smem_to_gmem(0)


def _split_body(width: int, splits: int, backend: Backend, *refs: Ref) -> None:
    q_ref, pool_ref, table_ref, starts_ref, out_ref, log_mass_ref, *scratch, out_smem = refs
    sequence, split = lax.axis_index("sequence"), lax.axis_index("split")
    mosaic.let_next_kernel_start(backend)
    mosaic.wait_for_earlier_kernels(backend)
    start = starts_ref[sequence]

    @pl.when(split * PAGE_SIZE < start + width)
    def _() -> None:
        q_smem, kv_smem, arrived = scratch
        inputs = (q_ref, pool_ref, table_ref, q_smem, kv_smem, arrived)
        out, log_mass = _attend(*inputs, sequence, start, width, splits)
        head, first, rows = _tile(q_ref)
        log_mass_ref[sequence, head, split, pl.ds(first, _TILE)] = log_mass
        out_smem[...] = out
        plgpu.commit_smem()
        target = out_ref.at[sequence, head, split, pl.ds(first, rows)]
        plgpu.copy_smem_to_gmem(out_smem.at[:rows], target)
        plgpu.wait_smem_to_gmem(0)


def _tile(q_ref: Ref) -> tuple[jax.Array, jax.Array, int]:
    """This block's key/value head, its first query row, and how many rows it has."""
    tile, rows = lax.axis_index("tile"), q_ref.shape[2]
    tiles = -(-rows // _TILE)
    return lax.div(tile, tiles), lax.rem(tile, tiles) * _TILE, min(rows, _TILE)


def _attend(
    q_ref: Ref,
    pool_ref: Ref,
    table_ref: Ref,
    q_smem: Ref,
    kv_smem: Ref,
    arrived: Ref,
    sequence: jax.Array,
    start: jax.Array,
    width: int,
    splits: int,
) -> tuple[jax.Array, jax.Array]:
    """Softmax attention over this split's pages: the result [64, D], and log2 of its mass [64]."""
    split, (head, first, rows) = lax.axis_index("split"), _tile(q_ref)
    steps = lax.div(lax.div(start + (width - 1), PAGE_SIZE) - split, splits) + 1
    row, key = (
        plgpu.broadcasted_iota(jnp.int32, (_TILE, PAGE_SIZE), axis, layout=WGMMA) for axis in (0, 1)
    )

    def fetch(step: Any) -> None:
        page, stage = table_ref[sequence, step * splits + split], lax.rem(step, _STAGES)
        source = pool_ref.at[page * q_ref.shape[1] + head]
        plgpu.copy_gmem_to_smem(source, kv_smem.at[stage], arrived.at[stage])

    def read_page(step: jax.Array, running: _Running) -> _Running:
        stage = lax.rem(step, _STAGES)
        visible = key + (step * splits + split) * PAGE_SIZE <= start + lax.rem(row + first, width)
        plgpu.barrier_wait(arrived.at[stage])
        running = _add_page(q_smem, kv_smem.at[stage], visible, running)

        @pl.when(step + _STAGES < steps)
        def _() -> None:
            plgpu.commit_smem()  # Every warp has read the stage before it is refilled.
            fetch(step + _STAGES)

        return running

    source = q_ref.at[sequence, head, pl.ds(first, rows)]
    plgpu.copy_gmem_to_smem(source, q_smem.at[:rows], arrived.at[_STAGES])
    pl.loop(0, jnp.minimum(steps, _STAGES))(fetch)
    plgpu.barrier_wait(arrived.at[_STAGES])
    peak = plgpu.layout_cast(jnp.full(_TILE, _FLOOR, jnp.float32), PER_ROW)
    mass = plgpu.layout_cast(jnp.zeros(_TILE, jnp.float32), PER_ROW)
    out = plgpu.layout_cast(jnp.zeros(q_smem.shape, jnp.float32), WGMMA)
    peak, mass, out = lax.fori_loop(0, steps, read_page, (peak, mass, out))
    return out * _spread(1 / mass, out), peak + jnp.log(mass) * math.log2(math.e)


def _add_page(q_smem: Ref, page: Ref, visible: jax.Array, running: _Running) -> _Running:
    peak, mass, out = running

    def score(acc: Ref) -> jax.Array:
        plgpu.wgmma(acc, q_smem, page.at[:PAGE_SIZE].T)
        return acc[...]

    scores = pl.run_scoped(score, plgpu.ACC((_TILE, PAGE_SIZE), jnp.float32))
    scores = jnp.where(visible, scores * (q_smem.shape[1] ** -0.5 * math.log2(math.e)), -jnp.inf)
    new_peak = jnp.maximum(peak, scores.max(axis=1))
    weights, decay = jnp.exp2(scores - _spread(new_peak, scores)), jnp.exp2(peak - new_peak)

    def gather(acc: Ref) -> None:
        plgpu.wgmma(acc, weights.astype(page.dtype), page.at[PAGE_SIZE:])

    out = pl.run_state(gather)(plgpu.ACC.init(out * _spread(decay, out)))
    return new_peak, mass * decay + weights.sum(axis=1), out


def _spread(per_row: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(per_row, like.shape, [0])


def _merge(
    parts: jax.Array,
    log_masses: jax.Array,
    starts: jax.Array,
    heads: int,
    width: int,
    backend: Backend,
) -> jax.Array:
    """Weighs the splits [B, J, splits, R, D] by their masses. A block a token and head."""
    batch, kv_heads, splits, _, size = parts.shape
    group = heads // kv_heads

    def body(parts_ref: Ref, log_masses_ref: Ref, starts_ref: Ref, out_ref: Ref) -> None:
        token, head = lax.axis_index("token"), lax.axis_index("head")
        sequence, offset = lax.div(token, width), lax.rem(token, width)
        kv_head, row = lax.div(head, group), lax.rem(head, group) * width + offset
        mosaic.let_next_kernel_start(backend)
        mosaic.wait_for_earlier_kernels(backend)
        last = lax.div(starts_ref[sequence] + offset, PAGE_SIZE)
        # A split with no page wrote nothing, so the last real one is read again with no weight.
        places = [(sequence, kv_head, jnp.minimum(split, last), row) for split in range(splits)]
        logs = [log_masses_ref[place] for place in places]
        values = [plgpu.load(parts_ref.at[p], layout=_ONE_WARP, optimized=False) for p in places]
        peak = functools.reduce(jnp.maximum, logs)
        weights = [jnp.where(i <= last, jnp.exp2(log - peak), 0.0) for i, log in enumerate(logs)]
        out = functools.reduce(jnp.add, map(jnp.multiply, values, weights))
        out *= 1 / functools.reduce(jnp.add, weights)
        out_ref[token, pl.ds(head * size, size)] = out.astype(out_ref.dtype)

    rows = round_up(batch * width, backend.row_multiple)
    out_type = jax.ShapeDtypeStruct((rows, heads * size), jnp.bfloat16)
    grid = {"token": batch * width, "head": heads}
    run = mosaic.kernel(body, "attention_merge", backend, grid, out_type=out_type)
    return run(parts, log_masses, starts)
