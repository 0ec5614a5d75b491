"""Draws each row's next token."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.native import ops as native
from pallas_kernels.sampling import reference
from pallas_kernels.sampling.noise import seeds_from
from pallas_kernels.sampling.reference import Filters
from pallas_kernels.target import Choice, Target

__all__ = ["Filters", "choose_sample", "sample"]


def choose_sample(target: Target) -> Choice:
    return target.choose("sample", native=True)


@functools.partial(jax.jit, static_argnames="target")
def sample(logits: jax.Array, words: jax.Array, filters: Filters, *, target: Target) -> jax.Array:
    """float32 [B, V] -> int32 [B]: the argmax of the kept logits / temperature + noise.

    `words` is int32 [B, 4], and seeds the noise. A row that holds NaN or infinity gets some id
    below V.
    """
    if (choice := choose_sample(target)).native:
        numbers = [filters.temperature, filters.top_p, -jnp.log(filters.min_p)]
        tokens = native.sample(logits, jnp.hstack([words, filters.top_k]), jnp.hstack(numbers))
        return jnp.minimum(tokens, logits.shape[1] - 1)
    if not choice.kernel:
        return reference.sample(logits, seeds_from(words), filters)
    from pallas_kernels.sampling import kernel

    return kernel.sample(logits, seeds_from(words), filters, target)
