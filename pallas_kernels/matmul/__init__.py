"""Rows times a weight of any format."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.matmul import cpu, fp8, reference
from pallas_kernels.matmul.fp8 import Scheme
from pallas_kernels.native import ops as native
from pallas_kernels.target import Choice, Target
from pallas_kernels.weights import Stacked, Transposed, Weight


def choose_matmul(target: Target) -> Choice:
    """One choice for every product, experts' included, because `pack` lays weights out for it."""
    return target.choose("matmul", native=True)


@functools.partial(jax.jit, static_argnames=("target", "prefill", "spare_columns", "fp8_rows"))
def matmul(
    x: jax.Array,
    weight: Weight,
    *,
    target: Target,
    prefill: bool,
    spare_columns: bool = False,
    fp8_rows: Scheme | None = None,
) -> jax.Array:
    """x [M, K] times the weight's transpose, as float32 partial sums [S, M, N].

    The op that reads the result adds the partial sums, which saves a kernel; `total` does only
    that. S follows the weight's type and `prefill`, never M. For a weight that the program makes,
    see `Target.overlaps`.

    With `spare_columns`, zeros may follow the N outputs, which saves the copy that cuts them off.
    With `fp8_rows`, x is rounded to FP8 for the matrices that are FP8 too, as `fp8.py` describes.
    """
    if choose_matmul(target).native:
        return native.product(x, (weight,))[None]
    if not choose_matmul(target).kernel:
        return portable_product(x, weight, prefill, fp8_rows)[None]
    from pallas_kernels.matmul import kernel

    partials = kernel.matmul(x, (weight,), target, prefill, fp8_rows=fp8_rows)
    return partials if spare_columns else partials[..., : weight.shape[0]]


@functools.partial(jax.jit, static_argnames=("target", "prefill", "fp8_rows"))
def gated_matmul(
    x: jax.Array,
    gate: Weight,
    up: Weight,
    *,
    target: Target,
    prefill: bool,
    fp8_rows: Scheme | None = None,
) -> jax.Array:
    """silu(x gate^T) * (x up^T): [M, N] in x's dtype."""
    if choose_matmul(target).native:
        return native.product(x, (gate, up), native.Activation.GATED)
    if not choose_matmul(target).kernel:
        return portable_activation(x, (gate, up), prefill, fp8_rows)
    from pallas_kernels.matmul import kernel

    return kernel.matmul(x, (gate, up), target, prefill, fp8_rows=fp8_rows)[0, :, : up.shape[0]]


@functools.partial(jax.jit, static_argnames=("target", "prefill", "fp8_rows"))
def squared_matmul(
    x: jax.Array, up: Weight, *, target: Target, prefill: bool, fp8_rows: Scheme | None = None
) -> jax.Array:
    """relu(x up^T) ** 2: [M, N] in x's dtype."""
    if choose_matmul(target).native:
        return native.product(x, (up,), native.Activation.SQUARED)
    if not choose_matmul(target).kernel:
        return portable_activation(x, (up,), prefill, fp8_rows)
    from pallas_kernels.matmul import kernel

    padded = kernel.matmul(x, (up,), target, prefill, activate=True, fp8_rows=fp8_rows)
    return padded[0, :, : up.shape[0]]


def portable_activation(
    x: jax.Array, weights: tuple[Weight, ...], prefill: bool, fp8_rows: Scheme | None = None
) -> jax.Array:
    *gate, up = (portable_product(x, weight, prefill, fp8_rows) for weight in weights)
    return ((jax.nn.silu(gate[0]) if gate else jnp.maximum(up, 0)) * up).astype(x.dtype)


def portable_product(
    x: jax.Array, weight: Weight, prefill: bool, fp8_rows: Scheme | None = None
) -> jax.Array:
    if isinstance(weight, Stacked):
        return jnp.concatenate(
            [portable_product(x, part, prefill, fp8_rows) for part in weight.parts], axis=1
        )
    if fp8_rows and fp8.takes([weight]):
        return fp8.product(x, weight, fp8_rows)
    if isinstance(weight, Transposed):
        return cpu.many_rows(x, weight) if prefill else cpu.few_rows(x, weight)
    return reference.matmul(x, weight)
