"""Chooses each token's experts, and how much each one counts."""

import functools

import jax

from pallas_kernels.routing import reference
from pallas_kernels.routing.reference import Routing
from pallas_kernels.target import Choice, Target

__all__ = ["Routing", "choose_route", "route"]


def choose_route(target: Target) -> Choice:
    return target.choose("route")


@functools.partial(jax.jit, static_argnames=("routing", "target"))
def route(
    logits: jax.Array, bias: jax.Array | None, *, routing: Routing, target: Target
) -> tuple[jax.Array, jax.Array]:
    """Returns int32 ids and float32 shares, each [M, chosen], best first. Ties go to the lower id.

    logits  float32 partial sums [S, M, E or more]. Later columns are ignored.
    bias    float32 [E], added to the scores to choose, but not to the shares

    The ids are valid even where the logits are not finite.
    """
    if not choose_route(target).kernel:
        return reference.route(logits, bias, routing)
    from pallas_kernels.routing import kernel

    return kernel.route(logits, bias, routing, target)
