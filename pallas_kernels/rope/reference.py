"""Head norms, rotation and the cache write in `jax.numpy`."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arrays import pad_to, rounded
from pallas_kernels.matmul import total
from pallas_kernels.norm.reference import rms_norm
from pallas_kernels.pool import PAGE_SIZE, query_rows, storable


def rope_store(
    qkv: jax.Array,
    norms: jax.Array | None,
    rotation: jax.Array,
    pool: jax.Array,
    places: jax.Array,
    eps: float,
    dtype: str,
    prefill: bool,
) -> tuple[jax.Array, jax.Array]:
    (batch, width), kv_heads, size = places.shape, pool.shape[1], pool.shape[-1]
    heads = total(qkv)[: places.size].reshape(batch, width, -1, size)
    qk, v = heads[:, :, :-kv_heads], storable(heads[:, :, -kv_heads:])
    query_heads = qk.shape[2] - kv_heads
    if norms is not None:
        qk = rms_norm(qk, norms[(jnp.arange(qk.shape[2]) >= query_heads).astype(int)], eps)
    qk = _rotate(qk, rotation[: places.size].reshape(batch, width, 1, size))
    q, k = qk[:, :, :query_heads], qk[:, :, query_heads:]

    entries = lax.bitcast_convert_type(jnp.stack([k, v], axis=3).astype(dtype), pool.dtype)
    if prefill:
        pool = pool.at[places[:, 0] // PAGE_SIZE].set(entries.transpose(0, 2, 3, 1, 4))
    else:
        pool = pool.at[places // PAGE_SIZE, :, :, places % PAGE_SIZE].set(entries)
    q = q.astype(dtype).transpose(0, 2, 1, 3).reshape(batch, kv_heads, -1, size)
    return pad_to(q, query_rows(query_heads // kv_heads, width), size), pool


def _rotate(x: jax.Array, rotation: jax.Array) -> jax.Array:
    (low, high), (cos, sin) = jnp.split(x, 2, axis=-1), jnp.split(rotation, 2, axis=-1)
    turned = (rounded(low * cos) - rounded(high * sin), rounded(high * cos) + rounded(low * sin))
    return jnp.concatenate(turned, axis=-1)
