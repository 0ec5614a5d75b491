"""The matmul in `jax.numpy`."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arrays import pad_to
from pallas_kernels.weights import Weight


def matmul(x: jax.Array, weight: Weight) -> jax.Array:
    """x [M, K] -> float32 [M, N]"""
    rows, inputs = x.shape
    # For one row XLA:CPU takes another routine, which is slower and adds in another order.
    x = pad_to(x, max(rows, 2), inputs)
    # The barrier keeps producers out of the product, where they would also change the routine.
    x, values = lax.optimization_barrier((x, weight.dequantize(x.dtype)))
    product = jnp.einsum(
        "mk,nk->mn", x, values, preferred_element_type=jnp.float32, precision=lax.Precision.HIGHEST
    )
    return product[:rows]
