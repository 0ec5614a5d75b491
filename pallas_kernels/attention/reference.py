"""Paged attention in `jax.numpy`.

It loops over sequences (tokens, outside prefill) and over each one's pages, so every product and
sum has one shape, whatever the batch.
"""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.pool import PAGE_SIZE

_Running = tuple[jax.Array, jax.Array, jax.Array]


def paged_attention(
    queries: jax.Array,
    pool: jax.Array,
    table: jax.Array,
    starts: jax.Array,
    heads: int,
    width: int,
    prefill: bool,
) -> jax.Array:
    batch, kv_heads, _, size = queries.shape
    group = heads // kv_heads
    span = width if prefill else 1  # Tokens that attend together.
    spans = width // span
    q = queries[:, :, : group * width].reshape(batch, kv_heads, group, spans, span, size)
    q = q.transpose(0, 3, 1, 2, 4, 5).reshape(batch * spans, kv_heads, group * span, size)
    q = q.astype(jnp.float32) * size**-0.5

    def attend(index: jax.Array, out: jax.Array) -> jax.Array:
        sequence = lax.div(index, spans)
        positions = starts[sequence] + lax.rem(index, spans) + jnp.arange(group * span) % span
        return out.at[index].set(_attend(q[index], pool, table[sequence], positions, queries.dtype))

    # XLA inlines a loop that it knows to run once, and then compiles the body differently.
    count = lax.optimization_barrier(jnp.int32(len(q)))
    out = lax.fori_loop(0, count, attend, jnp.zeros_like(q))
    out = out.reshape(batch * spans, heads, span, size).transpose(0, 2, 1, 3)
    return out.reshape(batch * width, heads * size).astype(queries.dtype)


def _attend(
    q: jax.Array, pool: jax.Array, pages: jax.Array, positions: jax.Array, dtype: jnp.dtype
) -> jax.Array:
    """q [J, R, D] at positions [R], of which the last is the highest."""

    def read_page(page: jax.Array, running: _Running) -> _Running:
        peak, mass, out = running
        entries = lax.bitcast_convert_type(pool[pages[page]], dtype).astype(jnp.float32)
        scores = jnp.einsum("jrd,jtd->jrt", q, entries[:, 0], precision="highest")
        visible = page * PAGE_SIZE + jnp.arange(PAGE_SIZE) <= positions[:, None]
        scores = jnp.where(visible, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        values = jnp.einsum("jrt,jtd->jrd", weights, entries[:, 1], precision="highest")
        return new_peak, mass * decay + weights.sum(axis=-1, keepdims=True), out * decay + values

    zeros = jnp.zeros_like(q[..., :1])
    start = (zeros - jnp.inf, zeros, jnp.zeros_like(q))
    _, mass, out = lax.fori_loop(0, positions[-1] // PAGE_SIZE + 1, read_page, start)
    return out / mass
