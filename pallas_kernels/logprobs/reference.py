"""Log-probabilities in `jax.numpy`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arrays import pad_to


class Logprobs(NamedTuple):
    finite: jax.Array  # bool [B]: whether all of a row's logits are. If not, the rest is arbitrary.
    chosen: jax.Array  # float32 [B]
    top_ids: jax.Array  # int32 [B, most], likeliest first
    top: jax.Array  # float32 [B, most]


def logprobs(
    logits: jax.Array, tokens: jax.Array, wanted: jax.Array, most: int, candidates: int
) -> Logprobs:
    every, count = jax.nn.log_softmax(logits), min(most, candidates)
    ids = lax.top_k(logits[:, :candidates], count)[1]
    values = jnp.take_along_axis(every, jnp.column_stack([tokens, ids]), axis=1, mode="clip")
    needed = jnp.arange(1 + count) < wanted[:, None]
    ids, values = jnp.where(needed[:, 1:], ids, 0), jnp.where(needed, values, 0)
    top_ids, top = pad_to(ids, most), pad_to(values[:, 1:], most)
    return Logprobs(jnp.isfinite(logits).all(axis=1), values[:, 0], top_ids, top)
