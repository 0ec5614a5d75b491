"""Sums over the vocabulary that give the same result at any batch size.

They add fixed-point integers, so the order that XLA picks does not matter.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.engine.runner import MAX_LOGPROBS
from jaxinfer.layers.split import ONE, Split
from pallas_kernels import rounded


def exact_sum(weights: jax.Array, split: Split = ONE) -> jax.Array:
    """float32 [B, V] in [0, 1] -> [B, 1], from three fixed-point digits of each weight."""
    base = float(1 << (31 - (split.ranks * weights.shape[-1]).bit_length()))
    sums = []
    for _ in range(3):
        digit = jnp.floor(weights * base)
        weights = weights * base - digit
        sums.append(digit.astype(jnp.int32).sum(axis=-1, keepdims=True))
    digits = [digit.astype(jnp.float32) for digit in split.exact_add(sums)]
    return ((digits[2] / base + digits[1]) / base + digits[0]) / base


def logprob_columns(
    logits: jax.Array, tokens: jax.Array, vocab_size: int, split: Split = ONE
) -> jax.Array:
    """A record's logprob columns, for `tokens` [B] under `logits` [B, V]."""
    peak = split.peak(logits)
    log_total = rounded(jnp.log(exact_sum(jnp.exp(logits - peak), split)))
    chosen = split.pick(logits, tokens)
    top, top_ids = split.largest(split.below(logits, vocab_size), min(MAX_LOGPROBS, vocab_size))
    unused = ((0, 0), (0, MAX_LOGPROBS - top.shape[1]))
    chosen, top = (lax.bitcast_convert_type(x - peak - log_total, jnp.int32) for x in (chosen, top))
    return jnp.concatenate([chosen, jnp.pad(top_ids, unused), jnp.pad(top, unused)], axis=1)
