"""The Mosaic GPU head norms, rotation and cache write: a block for one head of a few tokens."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.backend import Backend
from pallas_kernels.mosaic import Ref
from pallas_kernels.pool import PAGE_SIZE, query_rows, storable

_PREFILL_TILE = 32
# A warp a token, so that a head's norm needs no sum across warps.
_WARP_ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((4, 32), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)


def rope_store(
    qkv: jax.Array,
    norms: jax.Array | None,
    rotation: jax.Array,
    pool: jax.Array,
    places: jax.Array,
    eps: float,
    backend: Backend,
    prefill: bool,
) -> tuple[jax.Array, jax.Array]:
    (batch, width), kv_heads, size = places.shape, pool.shape[1], pool.shape[-1]
    heads = qkv.shape[-1] // size - 2 * kv_heads
    group = heads // kv_heads
    rows = query_rows(group, width)
    tile = _PREFILL_TILE if prefill else 4  # Tokens a block.
    run = tile if prefill else 1  # Tokens that lie together in the pool, and so move in one copy.
    tokens = round_up(batch * width, tile)
    pool_ref = jax.new_ref(pool.reshape(-1, size))

    def body(
        qkv_ref: Ref, norms_ref: Ref, rotation_ref: Ref, places_ref: Ref, q_ref: Ref, smem: Ref
    ) -> None:
        first, head = lax.axis_index("tile") * tile, lax.axis_index("head")
        mosaic.let_next_kernel_start(backend)
        mosaic.wait_for_earlier_kernels(backend)
        _fill(smem, qkv_ref, norms_ref, rotation_ref, first, head, heads, kv_heads, eps)
        plgpu.commit_smem()

        def store_query(token: jax.Array, source: Ref) -> None:
            block = lax.div(token, width) * kv_heads + lax.div(head, group)
            row = block * rows + lax.rem(head, group) * width + lax.rem(token, width)
            plgpu.copy_smem_to_gmem(source, q_ref.at[pl.ds(row, run)])

        def store_entry(token: jax.Array, source: Ref) -> None:
            place, index = places_ref[token], head - heads
            block = lax.div(place, PAGE_SIZE) * kv_heads + lax.rem(index, kv_heads)
            row = (block * 2 + lax.div(index, kv_heads)) * PAGE_SIZE + lax.rem(place, PAGE_SIZE)
            plgpu.copy_smem_to_gmem(source, pool_ref.at[pl.ds(row, run)])

        for offset in range(0, tile, run):
            token, source = first + offset, smem.at[pl.ds(offset, run)]
            real = token < batch * width
            pl.when(real & (head < heads))(functools.partial(store_query, token, source))
            pl.when(real & (head >= heads))(functools.partial(store_entry, token, source))
        plgpu.wait_smem_to_gmem(0)

    qkv, rotation = (pad_to(x, max(tokens, x.shape[-2]), x.shape[-1]) for x in (qkv, rotation))
    queries = mosaic.kernel(
        body,
        "rope_store",
        backend,
        {"tile": tokens // tile, "head": heads + 2 * kv_heads},
        out_type=jax.ShapeDtypeStruct((batch * kv_heads * rows, size), pool.dtype),
        scratch_types=[plgpu.SMEM((tile, size), pool.dtype)],
    )(qkv, norms, rotation, places.reshape(-1))
    return queries.reshape(batch, kv_heads, rows, size), jax.freeze(pool_ref).reshape(pool.shape)


def _fill(
    smem: Ref,
    qkv_ref: Ref,
    norms_ref: Ref | None,
    rotation_ref: Ref,
    first: jax.Array,
    head: jax.Array,
    heads: int,
    kv_heads: int,
    eps: float,
) -> None:
    """Puts one finished head of tokens `first` onwards in `smem`."""
    tile, size = smem.shape
    half, tokens = size // 2, pl.ds(first, tile)

    def halves(ref: Ref, start: Any) -> list[jax.Array]:
        parts = (ref.at[tokens, pl.ds(start + offset, half)] for offset in (0, half))
        return [plgpu.load(part, layout=_WARP_ROWS, optimized=False) for part in parts]

    def write(low: jax.Array, high: jax.Array) -> None:
        # In one store: jax 0.11.2 misplaces a store to the right half of this buffer.
        smem[...] = jnp.concatenate([low, high], axis=1).astype(smem.dtype)

    partials = [halves(qkv_ref.at[split], head * size) for split in range(qkv_ref.shape[0])]
    x = [functools.reduce(jnp.add, parts) for parts in zip(*partials, strict=True)]
    cos, sin = halves(rotation_ref, 0)
    pl.when(head >= heads + kv_heads)(lambda: write(*map(storable, x)))

    @pl.when(head < heads + kv_heads)
    def _() -> None:
        low, high = x
        if norms_ref is not None:
            factor = lax.rsqrt((low * low + high * high).sum(axis=1) * (1 / size) + eps)
            factor = lax.broadcast_in_dim(factor, low.shape, [0])
            scales = norms_ref.at[(head >= heads).astype(jnp.int32)]
            low, high = (
                part * factor * _across_rows(scales.at[pl.ds(offset, half)], tile)
                for part, offset in ((low, 0), (high, half))
            )
        write(low * cos - high * sin, high * cos + low * sin)


def _across_rows(ref: Ref, rows: int) -> jax.Array:
    values = plgpu.load(ref, layout=_WARP_ROWS.reduce(0), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(values, (rows, len(values)), [1]), _WARP_ROWS)
