"""The residual addition and the RMS norm that follows it."""

import functools

import jax

from pallas_kernels.native import ops as native
from pallas_kernels.norm import reference
from pallas_kernels.partials import Partials, total
from pallas_kernels.target import Choice, Target


def choose_add_norm(target: Target) -> Choice:
    return target.choose("add_norm", native=True)


@functools.partial(jax.jit, static_argnames=("eps", "dtype", "target"))
def add_norm(
    residual: jax.Array,
    partials: Partials,
    scale: jax.Array,
    *,
    eps: float,
    dtype: str,
    target: Target,
) -> tuple[jax.Array, jax.Array]:
    """Adds `partials` to residual [M, K], then normalises it and scales it by [K].

    All three are float32. Returns the new residual, and the normalised rows in `dtype`.
    """
    if (choice := choose_add_norm(target)).kernel:
        from pallas_kernels.norm import kernel

        return kernel.add_norm(residual, partials, scale, eps, dtype, target)
    sums = partials if isinstance(partials, jax.Array) else total(partials)[None]
    return (native if choice.native else reference).add_norm(residual, sums, scale, eps, dtype)


@functools.partial(jax.jit, static_argnames=("dtype", "target"))
def add_up(partials: Partials, *, dtype: str, target: Target) -> jax.Array:
    """`total` in `dtype`, for a matmul. Unlike XLA's kernel, this one lets that start early."""
    if not choose_add_norm(target).kernel:
        return total(partials).astype(dtype)
    from pallas_kernels.norm import kernel

    return kernel.add_up(partials, jax.eval_shape(total, partials).shape, dtype, target)
