"""Sampling in `jax.numpy`, by sorting."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.sampling.noise import Seeds, gumbel


class Filters(NamedTuple):
    """Each is [B, 1]. Top-k acts first, then top-p among those, then min-p.

    Tokens that tie at a limit all stay.
    """

    temperature: jax.Array  # With 0, the best logit's lowest id is taken.
    top_k: jax.Array  # int32. 0 keeps all.
    top_p: jax.Array
    min_p: jax.Array


def sample(logits: jax.Array, seeds: Seeds, filters: Filters) -> jax.Array:
    temperature, top_k, top_p, min_p = filters
    size, peak = logits.shape[1], logits.max(axis=1, keepdims=True)
    gaps = (peak - logits) / jnp.where(temperature > 0, temperature, 1)
    ordered = jnp.sort(gaps, axis=1)
    last = jnp.where(top_k > 0, jnp.minimum(top_k, size), size) - 1
    within = ordered <= jnp.take_along_axis(ordered, last, axis=1)
    masses = jnp.where(within, jnp.exp(-ordered), 0)
    above = masses.cumsum(axis=1) - masses
    within &= (top_p >= 1) | (above < top_p * masses.sum(axis=1, keepdims=True))
    limit = jnp.minimum(jnp.where(within, ordered, 0).max(axis=1, keepdims=True), -jnp.log(min_p))
    scores = jnp.where(gaps <= limit, gumbel(seeds, jnp.arange(size)) - gaps, -jnp.inf)
    return jnp.where(temperature > 0, scores, logits).argmax(axis=1)
