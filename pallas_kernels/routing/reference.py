"""Routing in `jax.numpy`."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arrays import halving_sum
from pallas_kernels.partials import total

TINY = 1e-20  # Keeps a sum of sigmoids from being zero.


@dataclass(frozen=True)
class Routing:
    experts: int
    chosen: int
    scoring: Literal["softmax", "sigmoid"]
    normalise: bool  # Whether the chosen scores are divided by their sum.
    scale: float = 1.0
    shared_gate: bool = False  # Whether one more logit gives a shared expert's share.


def route(
    logits: jax.Array, bias: jax.Array | None, routing: Routing
) -> tuple[jax.Array, jax.Array]:
    logits, gate = jnp.split(total(logits), [routing.experts], axis=1)
    if routing.scoring == "sigmoid":
        scores = jax.nn.sigmoid(logits)
    else:
        scores = jnp.exp(logits - logits.max(axis=1, keepdims=True))
        scores /= halving_sum(scores)
    _, ids = lax.top_k(scores if bias is None else scores + bias, routing.chosen)
    shares = jnp.take_along_axis(scores, ids, axis=1)
    if routing.normalise:
        shares /= halving_sum(shares) + TINY
    gates = [jax.nn.sigmoid(gate[:, :1])] * routing.shared_gate
    return ids, jnp.hstack([shares * routing.scale, *gates])
