"""The layouts that attention reads.

A layer's plain pool is one array [P, J, 2, PAGE_SIZE, D], keys first. A packed pool is a pair of
tuples, for keys and for values: codes [P, J, PAGE_SIZE, n], then any scales [P, J, m, PAGE_SIZE].

A latent pool is [P, PAGE_SIZE, n]: each token's latent, which is both key and value, and then its
rotary key. In fp8 it is a tuple of one array of codes.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.arrays import round_up
from pallas_kernels.kv_formats import KV_FORMATS, check_kv_format
from pallas_kernels.target import Target

PAGE_SIZE = 64

Pool = Any  # Any of these layouts, of arrays or of their types.


def pool_type(
    pages: int,
    kv_heads: int,
    head_dim: int,
    dtype: DTypeLike,
    target: Target,
    kv_dtype: str | None = None,
) -> Pool:
    """A plain pool must start finite: attention multiplies the unused end of a page by zero.

    A packed one may start with any bytes.
    """
    if kv_dtype is not None:
        return _packed_type((pages, kv_heads), head_dim, kv_dtype)
    return jax.ShapeDtypeStruct((pages, kv_heads, 2, PAGE_SIZE, head_dim), _plain(dtype, target))


def latent_pool_type(
    pages: int, size: int, dtype: DTypeLike, target: Target, kv_dtype: str | None = None
) -> Pool:
    """For `size` values a token. As with `pool_type`, a plain pool must start finite."""
    if kv_dtype is None:
        return jax.ShapeDtypeStruct((pages, PAGE_SIZE, size), _plain(dtype, target))
    if kv_dtype != "fp8":
        raise ValueError(
            f"the only packed format of latent attention's cache is fp8, not {kv_dtype}"
        )
    check_kv_format(kv_dtype, size)
    return (jax.ShapeDtypeStruct((pages, PAGE_SIZE, size // 2), jnp.uint16),)


def _plain(dtype: DTypeLike, target: Target) -> jnp.dtype:
    """The references read and write either type, so a pool does not depend on any op's choice."""
    if not target.has_kernels:
        # XLA:CPU converts a whole bfloat16 pool to float32 and back at each write.
        return jnp.dtype(f"uint{8 * jnp.dtype(dtype).itemsize}")
    return jnp.dtype(dtype)


def _packed_type(lead: tuple[int, int], head_dim: int, kv_dtype: str) -> Pool:
    check_kv_format(kv_dtype, head_dim)

    def side(codes: jax.ShapeDtypeStruct, *scales: jax.ShapeDtypeStruct) -> Pool:
        return (
            jax.ShapeDtypeStruct((*lead, PAGE_SIZE, codes.size), codes.dtype),
            *(jax.ShapeDtypeStruct((*lead, s.size, PAGE_SIZE), s.dtype) for s in scales),
        )

    return tuple(side(*codec.types(head_dim)) for codec in KV_FORMATS[kv_dtype])


def kv_heads_of(pool: Pool) -> int:
    return jax.tree.leaves(pool)[0].shape[1]


def head_dim_of(pool: Pool) -> int:
    """Every packed format gives a key a byte an element, in 16-bit words."""
    return 2 * pool[0][0].shape[-1] if isinstance(pool, tuple) else pool.shape[-1]


def check_format(pool: Pool, kv_dtype: str | None, scales: jax.Array | None) -> None:
    if isinstance(pool, tuple) != (kv_dtype is not None):
        raise ValueError(f"this pool was not made for kv_dtype={kv_dtype}")
    if scales is not None and kv_dtype != "fp8":
        raise ValueError(f"key and value scales are for fp8, not kv_dtype={kv_dtype}")


def storable(values: jax.Array) -> jax.Array:
    """Zero for what is not finite in bfloat16, so that a page cannot harm its next owner.

    Keys are stored as they are: a mask hides them from others, and their owner sees the fault.
    """
    return jnp.where(jnp.abs(values) < 3e38, values, 0.0)


def query_rows(group: int, width: int) -> int:
    """R in the query layout [B, J, R, D], where row g * W + w is token w's g-th head of a group.

    The rows past group * width are padding with any value, and fill a copy or a tensor-core tile.
    """
    return round_up(group * width, 8 if group * width <= 64 else 64)
