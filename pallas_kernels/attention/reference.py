"""Paged attention in `jax.numpy`.

It loops over sequences (tokens, outside prefill) and over each one's pages, so every product and
sum has one shape, whatever the batch.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arrays import rounded
from pallas_kernels.attention.mask import CAUSAL, AttentionMask
from pallas_kernels.kv_formats import KV_FORMATS
from pallas_kernels.partials import total
from pallas_kernels.pool import PAGE_SIZE, Pool

_Running = tuple[jax.Array, jax.Array, jax.Array]


class Source(NamedTuple):
    # A page's number, and how many of its tokens are written -> float32 keys and values [J, T, D]
    read: Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
    restore: Callable[[jax.Array], jax.Array]  # What a weighted sum of those values still needs.
    value_size: int


def paged_attention(
    queries: jax.Array,
    pool: Pool,
    table: jax.Array,
    starts: jax.Array,
    scales: jax.Array | None,
    heads: int,
    width: int,
    prefill: bool,
    kv_dtype: str | None,
    gates: jax.Array | None = None,
    sinks: jax.Array | None = None,
    mask: AttentionMask = CAUSAL,
    softmax_scale: float | None = None,
) -> jax.Array:
    size = queries.shape[-1]
    q = queries.astype(jnp.float32) * (softmax_scale or size**-0.5)
    if scales is not None:
        q *= scales[0]
    read = functools.partial(_read, pool, kv_dtype, queries.dtype)
    restore = KV_FORMATS[kv_dtype][1].restore if kv_dtype else lambda row: row
    source = Source(read, restore, size)
    out = attend_rows(q, source, table, starts, heads, width, prefill, sinks, mask)
    if scales is not None:
        out *= scales[1]
    if gates is not None:
        pairs = total(gates[:, : len(out), : 2 * heads * size]).reshape(-1, heads, 2, size)
        out = rounded(out) * jax.nn.sigmoid(pairs[:, :, 1])
    return out.reshape(len(out), -1).astype(queries.dtype)


def attend_rows(
    q: jax.Array,
    source: Source,
    table: jax.Array,
    starts: jax.Array,
    heads: int,
    width: int,
    prefill: bool,
    sinks: jax.Array | None = None,
    mask: AttentionMask = CAUSAL,
) -> jax.Array:
    """Scaled float32 queries [B, J, R, D] -> float32 [B * W, H, value size]"""
    batch, kv_heads, _, size = q.shape
    group = heads // kv_heads
    span = width if prefill else 1  # Tokens that attend together.
    spans = width // span
    q = q[:, :, : group * width].reshape(batch, kv_heads, group, spans, span, size)
    q = q.transpose(0, 3, 1, 2, 4, 5).reshape(batch * spans, kv_heads, group * span, size)

    sinks = None if sinks is None else jnp.repeat(sinks, span)

    def attend(index: jax.Array, out: jax.Array) -> jax.Array:
        sequence = lax.div(index, spans)
        positions = starts[sequence] + lax.rem(index, spans) + jnp.arange(group * span) % span
        last = starts[sequence] + width - 1 if mask.whole_run else positions[-1]
        result = _attend(q[index], source, table[sequence], positions, last, sinks, mask)
        return out.at[index].set(result)

    # XLA inlines a loop that it knows to run once, and then compiles the body differently.
    count = lax.optimization_barrier(jnp.int32(len(q)))
    out = lax.fori_loop(0, count, attend, jnp.zeros_like(q[..., : source.value_size]))
    out = out.reshape(batch * spans, heads, span, -1).transpose(0, 2, 1, 3)
    return out.reshape(batch * width, heads, -1)


def _read(
    pool: Pool, kv_dtype: str | None, dtype: jnp.dtype, page: jax.Array, written: jax.Array
) -> tuple[jax.Array, jax.Array]:
    if kv_dtype is None:
        entries = lax.bitcast_convert_type(pool[page], dtype).astype(jnp.float32)
        return entries[:, 0], entries[:, 1]
    keys, values = (
        codec.decode(codes[page], *(s[page].swapaxes(1, 2) for s in scales))
        for codec, (codes, *scales) in zip(KV_FORMATS[kv_dtype], pool, strict=True)
    )
    # The rest of the page may hold any bytes, and zero times an infinity is NaN.
    return keys, jnp.where(jnp.arange(PAGE_SIZE)[:, None] < written, values, 0.0)


def _attend(
    q: jax.Array,
    source: Source,
    pages: jax.Array,
    positions: jax.Array,
    last: jax.Array,
    sinks: jax.Array | None,
    mask: AttentionMask,
) -> jax.Array:
    """q [J, R, D] at positions [R], which see no key past `last`."""

    def read_page(page: jax.Array, running: _Running) -> _Running:
        peak, mass, out = running
        keys, values = source.read(pages[page], last + 1 - page * PAGE_SIZE)
        scores = jnp.einsum("jrd,jtd->jrt", q, keys, precision="highest")
        visible = mask.allows(page * PAGE_SIZE + jnp.arange(PAGE_SIZE), positions[:, None], last)
        scores = jnp.where(visible, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        values = jnp.einsum("jrt,jtd->jrd", weights, values, precision="highest")
        return new_peak, mass * decay + weights.sum(axis=-1, keepdims=True), out * decay + values

    zeros = jnp.zeros_like(q[..., :1])
    # A finite peak, since a whole page may be hidden.
    peak, mass = (zeros - 1e30, zeros) if sinks is None else (sinks.reshape(zeros.shape), zeros + 1)
    start = (peak, mass, jnp.zeros_like(q[..., : source.value_size]))
    _, mass, out = lax.fori_loop(0, last // PAGE_SIZE + 1, read_page, start)
    return source.restore(out / (jnp.maximum(mass, 1) if mask.first else mass))
