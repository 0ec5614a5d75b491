"""Chooses each token's experts, and how much each one counts."""

import functools

import jax

from pallas_kernels.matmul import choose_matmul, gated_matmul, matmul
from pallas_kernels.routing import reference
from pallas_kernels.routing.reference import Routing
from pallas_kernels.target import Choice, Target
from pallas_kernels.weights import ALIGN, Weight, stack

__all__ = ["Routing", "can_route_beside", "choose_route", "route", "route_beside"]


def choose_route(target: Target) -> Choice:
    return target.choose("route")


@functools.partial(jax.jit, static_argnames=("routing", "tokens", "target"))
def route(
    logits: jax.Array, bias: jax.Array | None, *, routing: Routing, tokens: int, target: Target
) -> tuple[jax.Array, jax.Array]:
    """Returns int32 ids and float32 shares, [tokens, chosen], best first.

    logits  float32 partial sums [S, M, E or more]. Later rows and columns are ignored.
    bias    float32 [E], added to the scores to choose, but not to the shares

    Ties go to the lower id, and the ids are valid even where the logits are not finite.
    With a `shared_gate`, the shares have one more column, for the shared expert.
    """
    if not choose_route(target).kernel:
        return reference.route(logits[:, :tokens], bias, routing)
    from pallas_kernels.routing import kernel

    ids, shares = kernel.route(logits, bias, routing, tokens, target)
    return ids, shares


def can_route_beside(target: Target, shared_size: int) -> bool:
    return choose_route(target).kernel and choose_matmul(target).kernel and not shared_size % ALIGN


@functools.partial(jax.jit, static_argnames=("routing", "tokens", "target"))
def route_beside(
    x: jax.Array,
    router: Weight,
    gate: Weight,
    up: Weight,
    bias: jax.Array | None,
    *,
    routing: Routing,
    tokens: int,
    target: Target,
) -> tuple[jax.Array, ...]:
    """For decoding: `route` on the router's product, and then a shared expert's `gated_matmul`.

    If it `can_route_beside`, that takes two kernels and not four. M is a multiple of 8.
    """
    size, how = up.shape[0], {"target": target, "prefill": False}
    if not can_route_beside(target, size):
        routed = route(
            matmul(x, router, **how), bias, routing=routing, tokens=tokens, target=target
        )
        return *routed, gated_matmul(x, gate, up, **how)
    from pallas_kernels.routing import kernel

    partials = matmul(x, stack([gate, up, router]), spare_columns=True, **how)
    return kernel.route(partials, bias, routing, tokens, target, size)
