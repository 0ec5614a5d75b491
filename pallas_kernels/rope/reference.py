"""Head norms, rotation and the cache write in `jax.numpy`."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arrays import pad_to, rounded
from pallas_kernels.kv_formats import KV_FORMATS
from pallas_kernels.kv_formats.codecs import Parts
from pallas_kernels.norm.reference import rms_norm
from pallas_kernels.partials import total
from pallas_kernels.pool import PAGE_SIZE, Pool, head_dim_of, kv_heads_of, query_rows, storable


def rope_store(
    qkv: jax.Array,
    norms: jax.Array | None,
    rotation: jax.Array | None,
    pool: Pool,
    places: jax.Array,
    scales: jax.Array | None,
    eps: float,
    dtype: str,
    prefill: bool,
    kv_dtype: str | None,
    gated: bool = False,
) -> tuple[jax.Array, Pool]:
    (batch, width), kv_heads, size = places.shape, kv_heads_of(pool), head_dim_of(pool)
    heads = total(qkv)[: places.size].reshape(batch, width, -1, size)
    if gated:
        parts = (heads[:, :, : -2 * kv_heads : 2], heads[:, :, -2 * kv_heads :])
        heads = jnp.concatenate(parts, axis=2)
    qk, v = heads[:, :, :-kv_heads], heads[:, :, -kv_heads:]
    query_heads = qk.shape[2] - kv_heads
    if norms is not None:
        qk = rms_norm(qk, norms[(jnp.arange(qk.shape[2]) >= query_heads).astype(int)], eps)
    if rotation is not None:
        qk = _rotate(qk, rotation[: places.size].reshape(batch, width, 1, -1))
    q, k = qk[:, :, :query_heads], qk[:, :, query_heads:]

    if kv_dtype is None:
        pool = _store(pool, jnp.stack([k, storable(v)], axis=3).astype(dtype), places, prefill)
    else:
        entries = (k, v) if scales is None else (k / scales[0], v / scales[1])
        pool = tuple(
            _store_packed(side, codec.encode(codec.saturate(x)), places, prefill)
            for side, codec, x in zip(pool, KV_FORMATS[kv_dtype], entries, strict=True)
        )
    q = q.astype(dtype).transpose(0, 2, 1, 3).reshape(batch, kv_heads, -1, size)
    return pad_to(q, query_rows(query_heads // kv_heads, width), size), pool


def _store(pool: jax.Array, entries: jax.Array, places: jax.Array, prefill: bool) -> jax.Array:
    entries = lax.bitcast_convert_type(entries, pool.dtype)
    if prefill:
        return pool.at[places[:, 0] // PAGE_SIZE].set(entries.transpose(0, 2, 3, 1, 4))
    return pool.at[places // PAGE_SIZE, :, :, places % PAGE_SIZE].set(entries)


def _store_packed(side: Parts, parts: Parts, places: jax.Array, prefill: bool) -> Parts:
    """Each part is [B, W, J, n]. In the pool, tokens are axis 2 of codes and axis 3 of scales."""

    def store(array: jax.Array, part: jax.Array, axis: int) -> jax.Array:
        if prefill:
            return array.at[places[:, 0] // PAGE_SIZE].set(jnp.moveaxis(part, 1, axis))
        between = (slice(None),) * (axis - 1)
        return array.at[places // PAGE_SIZE, *between, places % PAGE_SIZE].set(part)

    return tuple(map(store, side, parts, (2, 3)))


def _rotate(x: jax.Array, rotation: jax.Array) -> jax.Array:
    (cos, sin), half = jnp.split(rotation, 2, axis=-1), rotation.shape[-1] // 2
    low, high, still = jnp.split(x, [half, 2 * half], axis=-1)
    turned = (rounded(low * cos) - rounded(high * sin), rounded(high * cos) + rounded(low * sin))
    return jnp.concatenate([*turned, still], axis=-1)
