"""Causal grouped-query attention over a page pool, for decoding, verifying and prefill."""

import functools

import jax

from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.attention import reference
from pallas_kernels.backend import Backend


@functools.partial(jax.jit, static_argnames=("heads", "width", "backend", "prefill"))
def paged_attention(
    queries: jax.Array,
    pool: jax.Array,
    table: jax.Array,
    starts: jax.Array,
    *,
    heads: int,
    width: int,
    backend: Backend,
    prefill: bool,
) -> jax.Array:
    """Returns [M, H * D]: B * W rows, then any values up to the backend's row multiple.

    The pool must already hold these tokens' own keys and values.

    queries  [B, J, R, D], as `pool.query_rows` describes
    table    int32 [B, pages]: each sequence's pages, in order
    starts   int32 [B]: each sequence's first position. In prefill, W is one whole page.

    Outside prefill a token's bits do not depend on W or on its place among the W.
    """
    if backend is Backend.PORTABLE:
        out = reference.paged_attention(queries, pool, table, starts, heads, width, prefill)
        return pad_to(out, round_up(len(out), backend.row_multiple), out.shape[1])
    from pallas_kernels.attention import kernel

    return kernel.paged_attention(queries, pool, table, starts, heads, width, backend, prefill)
