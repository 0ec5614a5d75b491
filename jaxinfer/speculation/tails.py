"""Stores one vector per page, its *tail*, for the last accepted token in that page.

A sequence finds its latest vector through its page table, even after a prefix-cache hit. A round or
burst that leaves a page keeps a stale tail there, but pages that decoding wrote are never shared.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxinfer.layers.batch import Batch, Capacity, Compute
from pallas_kernels import PAGE_SIZE


@dataclass(frozen=True)
class PageVectors:
    """State that is one vector for each page."""

    size: int
    dtype: str = "float32"
    paged = True

    def state_type(self, capacity: Capacity, compute: Compute) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((capacity.pages, self.size), self.dtype)


def keep_tails(tails: jax.Array, batch: Batch, rows: jax.Array) -> jax.Array:
    """Stores each run's last committed one of `rows` [M, size]."""
    assert batch.lengths is not None
    (runs, width), last = batch.tokens.shape, jnp.maximum(batch.lengths - 1, 0)
    values = rows[jnp.arange(runs) * width + last]
    pages = jnp.where(batch.lengths > 0, _pages(batch, batch.starts + last), len(tails))
    return tails.at[pages].set(values.astype(tails.dtype), mode="drop")


def tails_before(tails: jax.Array, batch: Batch) -> jax.Array:
    """[B, size]: the vector of the position before each run, or zeros at position 0."""
    values = tails[_pages(batch, jnp.maximum(batch.starts - 1, 0))]
    return jnp.where(batch.starts[:, None] > 0, values, 0)


def _pages(batch: Batch, positions: jax.Array) -> jax.Array:
    columns = positions[:, None] // PAGE_SIZE
    return jnp.take_along_axis(batch.table, columns, axis=1, mode="clip")[:, 0]
