"""Several steps of one stream in one program, for a host that cannot launch them singly in time."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import pallas_kernels as ops
from jaxinfer.speculation.drafter import Seen
from jaxinfer.speculation.model import DraftModel
from jaxinfer.steps import forward, rounds
from jaxinfer.steps.forward import Setup
from jaxinfer.steps.state import MAILBOX_STEPS, RECORD_SIZE, State
from jaxinfer.weights.models import Models


def burst(setup: Setup, k: int, steps: int, models: Models, state: State) -> State:
    """`records` then has those of every step, which are k + 1 each."""
    if not k and models.drafter and not isinstance(models.drafter, DraftModel):
        return _observed_together(setup, steps, models, state)

    def step(state: State) -> tuple[State, None]:
        if k:
            return rounds.speculate(setup, 1, k, models, state), None
        return forward.decode(setup, 1, models, state), None

    return _repeat(setup, step, steps, k + 1, state)[0]


def _observed_together(setup: Setup, steps: int, models: Models, state: State) -> State:
    """The drafter sees these plain steps as one run, which costs it no more than one of them."""
    (first, _), drafter = forward.next_tokens(setup, 1, state), models.drafter
    layers, kept = models.split(state.layers)
    assert drafter is not None
    first, state = lax.optimization_barrier((first, state))  # Or XLA copies `control` for later.

    def step(state: State) -> tuple[State, Seen]:
        batch, settings = forward.next_tokens(setup, 1, state)
        hidden, layers, taps = models.target(batch, state.layers, drafter.taps)
        state = state._replace(layers=layers)
        state = forward.sample_next(setup, models.target, state, batch, settings, hidden)
        return state, Seen(hidden[0], tuple(tap[0] for tap in taps))

    state, seen = _repeat(setup, step, steps, 1, state._replace(layers=layers))
    sampled, gained = state.records[:steps, 0], state.records[:steps, -1]
    fed = jnp.concatenate([first.tokens, sampled[None, :-1]], axis=1)
    run = dataclasses.replace(first, tokens=fed, lengths=gained.sum(keepdims=True))
    padding = (0, len(run.as_rows(fed)) - steps), (0, 0)
    with jax.named_scope("observe"):
        kept = drafter.observe(run, jax.tree.map(lambda x: jnp.pad(x, padding), seen), kept)
    return state._replace(layers=(*state.layers, *kept))


def _repeat(
    setup: Setup, step: Callable[[State], tuple[State, Any]], steps: int, width: int, state: State
) -> tuple[State, Any]:
    """A step writes `width` records. Its second results are stacked."""

    def once(state: State, envelope: jax.Array) -> tuple[State, Any]:
        state, made = step(state)
        if not setup.posts:
            return state, (state.records[:width], made)
        posted = ops.post(state.records, width * RECORD_SIZE, envelope, setup.compute.target)
        return state, (posted, made)

    rank = setup.split.rank() if setup.split.ranks > 1 else 0
    low, high, first = setup.control.view(state.control, "mailbox")[rank]
    serials = first + jnp.arange(steps)
    places = serials % MAILBOX_STEPS * math.prod(setup.mailbox_shape)
    envelopes = jnp.stack(jnp.broadcast_arrays(low, high, places, serials), axis=1)
    state, (written, made) = lax.scan(once, state, envelopes)
    control = state.control.at[setup.control.index("mailbox", rank, 2)].add(steps)
    records = forward.overwritten(state.records, written.reshape(steps * width, -1))
    return state._replace(control=control, records=records), made
