"""Chooses each token's experts, and how much each one counts."""

import functools
from typing import Any

import jax

from pallas_kernels.matmul import choose_matmul, gated_matmul, matmul, squared_matmul
from pallas_kernels.partials import total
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


def can_route_beside(target: Target, *sizes: int) -> bool:
    """With products of these sizes."""
    aligned = not any(size % ALIGN for size in sizes)
    return choose_route(target).kernel and choose_matmul(target).kernel and aligned


@functools.partial(jax.jit, static_argnames=("routing", "tokens", "target"))
def route_beside(
    x: jax.Array,
    router: Weight,
    shared: tuple[Weight, ...],
    bias: jax.Array | None = None,
    narrow: Weight | None = None,
    *,
    routing: Routing,
    tokens: int,
    target: Target,
) -> tuple[jax.Array, ...]:
    """For decoding: `route` on the router's product, and then x's other products in its dtype.

    shared  a shared expert's gate and up, for `gated_matmul`, or its up, for `squared_matmul`
    narrow  any projection into the experts' latent space

    If it `can_route_beside`, all of that takes two kernels. M is a multiple of 8.
    """
    others, how = [] if narrow is None else [narrow], {"target": target, "prefill": False}
    beside = [("gated" if shared[1:] else "squared", shared[0].shape[0])]
    beside += [("plain", weight.shape[0]) for weight in others]
    if not can_route_beside(target, *(size for _, size in beside)):
        logits = matmul(x, router, **how)
        routed = route(logits, bias, routing=routing, tokens=tokens, target=target)
        activated: Any = gated_matmul if shared[1:] else squared_matmul
        plain = (total(matmul(x, weight, **how)).astype(x.dtype) for weight in others)
        return *routed, activated(x, *shared, **how), *plain
    from pallas_kernels.routing import kernel

    partials = matmul(x, stack([*shared, *others, router]), spare_columns=True, **how)
    return kernel.route(partials, bias, routing, tokens, target, beside)
