"""The steps of latent attention in `jax.numpy`."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arrays import rounded
from pallas_kernels.attention.reference import Source, attend_rows
from pallas_kernels.kv_formats.codecs import Fp8
from pallas_kernels.matmul import portable_product
from pallas_kernels.norm.reference import rms_norm
from pallas_kernels.partials import total
from pallas_kernels.pool import PAGE_SIZE, Pool, storable
from pallas_kernels.weights import Experts


def latent_store(
    ranks: jax.Array,
    norms: jax.Array,
    rotation: jax.Array,
    pool: Pool,
    places: jax.Array,
    scales: jax.Array | None,
    rank: int,
    eps: float,
    dtype: str,
    prefill: bool,
) -> tuple[jax.Array, Pool]:
    ends = [len(norms) - rank, len(norms), len(norms) + rotation.shape[1] // 2]
    query, latent, key, _ = jnp.split(total(ranks), ends, axis=1)
    parts = (storable(rms_norm(latent, norms[-rank:], eps)), rotate(key, rotation))
    entries = jnp.concatenate(parts, axis=1)[: places.size].reshape(*places.shape, -1)

    def store(array: jax.Array) -> jax.Array:
        if isinstance(pool, tuple):
            (bits,) = Fp8().encode(Fp8().saturate(entries / (1 if scales is None else scales[0])))
        else:
            bits = lax.bitcast_convert_type(entries.astype(dtype), array.dtype)
        if prefill:
            return array.at[places[:, 0] // PAGE_SIZE].set(bits)
        return array.at[places // PAGE_SIZE, places % PAGE_SIZE].set(bits)

    return rms_norm(query, norms[:-rank], eps).astype(dtype), jax.tree.map(store, pool)


def rotate(x: jax.Array, rotation: jax.Array) -> jax.Array:
    """x [..., M, T], whose values pair with their neighbours."""
    cos, sin = jnp.split(rotation, 2, axis=-1)
    neighbours = jnp.flip(x.reshape(*x.shape[:-1], -1, 2), axis=-1).reshape(x.shape)
    return rounded(x * cos) + rounded(neighbours * sin)


def head_products(x: jax.Array, weights: Experts, prefill: bool) -> jax.Array:
    """x [H, M, K], each head times its own matrix -> float32 [H, M, N]"""
    return lax.map(lambda one: portable_product(one[0], one[1], prefill), (x, weights.matrices))


def attend(
    queries: jax.Array,
    pool: Pool,
    table: jax.Array,
    starts: jax.Array,
    scales: jax.Array | None,
    heads: int,
    width: int,
    rank: int,
    prefill: bool,
) -> jax.Array:
    """Scaled queries [B, 1, R, C + T] -> [B * W, H * C]"""

    def read(page: jax.Array, written: jax.Array) -> tuple[jax.Array, jax.Array]:
        if isinstance(pool, tuple):
            rows = Fp8().decode(pool[0][page])
        else:
            rows = lax.bitcast_convert_type(pool[page], queries.dtype).astype(jnp.float32)
        return rows[None], rows[None, :, :rank]

    key_scale, value_scale = (1, 1) if scales is None else scales
    q, source = queries.astype(jnp.float32) * key_scale, Source(read, lambda row: row, rank)
    out = attend_rows(q, source, table, starts, heads, width, prefill) * value_scale
    return out.reshape(len(out), -1).astype(queries.dtype)
