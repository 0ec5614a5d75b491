"""A round of speculative decoding: draft, verify, accept and roll back, in one pure function.

The model samples a token at every drafted position, exactly as plain decoding would. A draft is
accepted only if it equals the token sampled for its position, so no drafter can change the output.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxinfer.speculation.drafter import Seen
from jaxinfer.speculation.model import DraftModel
from jaxinfer.steps import forward, token_masks
from jaxinfer.steps.forward import Setup
from jaxinfer.steps.state import COUNT, Column, State
from jaxinfer.weights.models import Models


def speculate(setup: Setup, rows: int, k: int, models: Models, state: State) -> State:
    """Advances each row's slot by 1 to k + 1 tokens. `records` then has k + 1 rows a slot."""
    target, drafter, width = models.target, models.drafter, k + 1
    anchors, settings = forward.next_tokens(setup, rows, state)
    assert drafter is not None and anchors.lengths is not None
    layers, kept = models.split(state.layers)
    with jax.named_scope("draft"):
        choose = functools.partial(forward.draw, setup, state, anchors.slots, settings)
        (drafts, offered), kept = drafter.propose(anchors, k, choose, kept)
        offered = jnp.full(rows, k) if offered is None else offered
        drafts = forward.forced(setup, state, anchors, settings, drafts)
        offered = jnp.where(settings[Column.FORCED][:, 0] > 0, k, offered)

    fed = jnp.concatenate([anchors.tokens, drafts], axis=1)
    batch = dataclasses.replace(anchors, tokens=fed, lengths=None)
    hidden, layers, taps = target(batch, layers, drafter.taps)
    logits = target.logits(hidden, setup.compute)
    run, place = jnp.divmod(jnp.arange(fed.size), width)
    slots, each = anchors.slots, settings.of(run)
    allowed = forward.masked(setup, logits[: fed.size], state.masks[slots[run], place], each)
    tokens = forward.draw(setup, state, slots[run], each, allowed, drafts[run], place)
    tokens = forward.forced(setup, state, anchors, settings, tokens.reshape(rows, width))
    records = forward.records(setup, target, each, tokens.ravel(), logits)

    wrong = (tokens[:, :k] != drafts) | (jnp.arange(k) >= offered[:, None])
    accepted = jnp.where(wrong, jnp.arange(k), k).min(axis=1)
    mask_drafts = setup.control.view(state.control, "mask_drafts")[slots]
    lengths = (
        jnp.minimum(accepted + 1, token_masks.open_rows(fed, mask_drafts, settings))
        * anchors.lengths
    )
    batch = dataclasses.replace(batch, lengths=lengths)
    layers = target.commit(batch, layers)
    with jax.named_scope("observe"):
        kept = drafter.observe(batch, Seen(hidden, taps), kept)

    latest = jnp.take_along_axis(tokens, lengths[:, None] - 1, axis=1, mode="clip")[:, 0]
    counts = COUNT * (jnp.arange(width) < lengths[:, None])
    records = records.at[:, -2:].set(jnp.stack([offered, lengths], axis=1)[run])
    state = state._replace(
        layers=(*layers, *kept),
        token_stats=state.token_stats.at[slots[:, None], tokens].add(counts),
        records=forward.overwritten(state.records, records),
    )
    return forward.advance(setup, state, batch, latest)


def peek_drafts(setup: Setup, rows: int, k: int, models: Models, state: State) -> State:
    """Leaves the next round's drafts in the first k columns of `records`, for the host."""
    assert models.drafter is not None
    (anchors, settings), (layers, kept) = (
        forward.next_tokens(setup, rows, state),
        models.split(state.layers),
    )
    choose = functools.partial(forward.draw, setup, state, anchors.slots, settings)
    drafts, kept = models.drafter.propose(anchors, k, choose, kept)
    records = forward.overwritten(state.records, drafts.tokens)
    return state._replace(layers=(*layers, *kept), records=records)


def catch_up(setup: Setup, rows: int, models: Models, state: State) -> State:
    """A prefill for the draft model alone."""
    (layers, kept), drafter = models.split(state.layers), models.drafter
    assert isinstance(drafter, DraftModel)
    return state._replace(layers=(*layers, *drafter.read(forward.pages(setup, rows, state), kept)))
