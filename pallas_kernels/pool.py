"""The layouts that attention reads. A layer's pool is [P, J, 2, PAGE_SIZE, D], keys first."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.arrays import round_up
from pallas_kernels.backend import Backend

PAGE_SIZE = 64


def pool_type(
    pages: int, kv_heads: int, head_dim: int, dtype: DTypeLike, backend: Backend
) -> jax.ShapeDtypeStruct:
    """Its values must start finite: attention multiplies the unused end of a page by zero."""
    stored = jnp.dtype(dtype)
    if backend is Backend.PORTABLE:
        # XLA:CPU converts a whole bfloat16 pool to float32 and back at each write.
        stored = jnp.dtype(f"uint{8 * stored.itemsize}")
    return jax.ShapeDtypeStruct((pages, kv_heads, 2, PAGE_SIZE, head_dim), stored)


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
