"""The RMS norm in `jax.numpy`."""

import jax
from jax import lax

from pallas_kernels.arrays import halving_sum


def rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    # Without the barriers XLA may fuse a square into the addition after it, or redo the sum for
    # every element, and it decides by the batch's shape.
    squares = lax.optimization_barrier(x * x)
    factor = lax.optimization_barrier(lax.rsqrt(halving_sum(squares) / x.shape[-1] + eps))
    return x * factor * scale


def add_norm(
    residual: jax.Array, partials: jax.Array, scale: jax.Array, eps: float, dtype: str
) -> tuple[jax.Array, jax.Array]:
    for partial in partials:
        residual = residual + partial
    return residual, rms_norm(residual, scale, eps).astype(dtype)
