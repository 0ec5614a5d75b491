"""The RMS norm in `jax.numpy`."""

import jax
from jax import lax

from pallas_kernels.arrays import halving_sum, rounded


def rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    mean_square = rounded(halving_sum(rounded(x * x)) / x.shape[-1])
    return x * lax.rsqrt(mean_square + eps) * scale


def add_norm(
    residual: jax.Array, partials: jax.Array, scale: jax.Array, eps: float, dtype: str
) -> tuple[jax.Array, jax.Array]:
    for partial in partials:
        residual = residual + partial
    return residual, rms_norm(residual, scale, eps).astype(dtype)
