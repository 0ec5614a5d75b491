"""The RMS norm, which also does the residual addition before it."""

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as ops
from jaxinfer.layers.batch import Compute
from jaxinfer.layers.spec import Provider, WeightSpec


class AddNorm(nnx.Module):
    def __init__(self, provide: Provider, name: str, size: int, eps: float) -> None:
        self.scale = nnx.Param(provide(WeightSpec(((f"{name}.weight", (size,)),))))
        self.eps = eps

    def __call__(
        self, residual: jax.Array, update: ops.Partials, compute: Compute
    ) -> tuple[jax.Array, jax.Array]:
        """float32 [M, K] and partial sums [S, M, K] -> their sum, and its norm."""
        scale = self.scale.get_value()
        return ops.add_norm(
            residual, update, scale, eps=self.eps, dtype=compute.dtype, target=compute.target
        )

    def alone(self, x: jax.Array, compute: Compute) -> jax.Array:
        """The norm of float32 [M, K], with nothing to add."""
        return self(jnp.zeros_like(x), x[None], compute)[1]
