"""The bfloat16 matmul on a CPU, in `jax.numpy`.

XLA's dot reorders the whole weight at every call, which takes most of a decode step. So a few rows
go through a loop that XLA fuses and vectorises, and that reads each weight once, where it lies.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.weights import RUN, Transposed, widen

_PARTIAL_SUMS = 2**19  # The most that exist at once, so that they stay in the cache.
_FAN_IN = 16


def few_rows(x: jax.Array, weight: Transposed) -> jax.Array:
    """x [M, K] -> float32 [M, N]. The order of its sums follows K alone."""
    (inputs, outputs), rows = weight.bits.shape, len(x)
    runs = inputs // RUN
    bits = weight.bits.reshape(runs, RUN, outputs)
    x = pad_to(x, inputs).astype(jnp.float32).reshape(rows, runs, RUN).transpose(1, 0, 2)
    blocks = -(-runs * rows * outputs // _PARTIAL_SUMS)
    width = min(outputs, round_up(-(-outputs // blocks), 64))

    def add_block(block: jax.Array | int, out: jax.Array) -> jax.Array:
        first = jnp.minimum(block * width, outputs - width)  # The last may overlap its neighbour.
        # Each term slices the weight itself, since XLA would copy a slice that several share.
        # A product of two bfloat16 values is exact, so fusing it with a sum changes no bit.
        terms = [
            x[:, :, i, None] * widen(lax.dynamic_slice(bits, (0, i, first), (runs, 1, width)))
            for i in range(RUN)
        ]
        even, odd = (functools.reduce(jnp.add, terms[i::2]) for i in (0, 1))
        return lax.dynamic_update_slice(out, _ordered_sum(even + odd), (0, first))

    out = jnp.zeros((rows, outputs), jnp.float32)
    if width == outputs:
        return add_block(0, out)
    return lax.fori_loop(0, -(-outputs // width), add_block, out)


def _ordered_sum(x: jax.Array) -> jax.Array:
    """Sums the first axis. XLA's `sum` picks its order from the whole shape."""
    while len(x) > 1:
        size = -(-len(x) // _FAN_IN)
        parts = [x[first : first + size] for first in range(0, len(x), size)]
        x = functools.reduce(jnp.add, (pad_to(part, size, *x.shape[1:]) for part in parts))
    return x[0]


def many_rows(x: jax.Array, weight: Transposed) -> jax.Array:
    """x [M, K] -> float32 [M, N]"""
    rows = len(x)
    x = pad_to(x, max(rows, 2), len(weight.bits))  # One row would take another routine.
    x, values = lax.optimization_barrier((x, weight.bits.view(jnp.bfloat16)))
    return jnp.dot(x, values, preferred_element_type=jnp.float32)[:rows]
