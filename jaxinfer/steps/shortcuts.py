"""Gives the tokens of `sampling.sample` in far fewer kernels, where it can prove that it does.

That function searches for its filters' limits in some fifty passes. But a token is kept if too few
tokens, and too little mass, lie strictly above it, and that takes one pass to check.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.steps.sampling import Settings, gaps_below, gumbel, masses_of, sample
from jaxinfer.steps.state import Column
from pallas_kernels import rounded

_FEW = 64  # The largest top_k that is looked for among candidates.
_BLOCKS = (256, 16)  # Candidates are the best blocks of the first size, then of the second.
_MOST_GUESSED = 8  # With more rows, some row's unfiltered draw is nearly always filtered out.

Guess = tuple[jax.Array, jax.Array]  # Tokens [B], and whether all are certain.


def sample_quickly(logits: jax.Array, settings: Settings) -> jax.Array:
    """float32 [B, V] -> int32 [B]"""
    sampled, top_k = settings[Column.TEMPERATURE] > 0, settings[Column.TOP_K]

    def greedy(logits: jax.Array, _: Settings) -> Guess:
        return jnp.argmax(logits, axis=-1), jnp.array(True)

    def no_guess(logits: jax.Array, _: Settings) -> Guess:
        return jnp.zeros(len(logits), jnp.int32), jnp.array(False)

    ways: list[tuple[jax.Array, Callable[[jax.Array, Settings], Guess]]] = [
        (~sampled, greedy),
        (~sampled | ((top_k > 0) & (top_k <= _FEW)), among_few),
        (top_k == 0, unfiltered if len(logits) <= _MOST_GUESSED else no_guess),
    ]
    first = jnp.select([suits.all() for suits, _ in ways], list(range(len(ways))), len(ways))
    branches = [functools.partial(way, logits, settings) for _, way in (*ways, (None, no_guess))]
    tokens, certain = lax.switch(first, branches)
    return lax.cond(certain, lambda: tokens, lambda: sample(logits, settings))


def unfiltered(logits: jax.Array, settings: Settings) -> Guess:
    """Without top-k: the best of all tokens is also the best of those kept, if it is one."""
    gaps = gaps_below(logits.max(axis=-1, keepdims=True), logits, settings)
    tokens = jnp.argmax(_scores(logits, gaps, jnp.arange(logits.shape[1]), settings), axis=-1)
    own = jnp.take_along_axis(gaps, tokens[:, None], axis=1)
    masses, needed = masses_of(jnp.exp(-gaps), settings, logits.shape[1])
    above = jnp.where(gaps < own, masses, 0).sum(axis=-1, keepdims=True)
    return tokens, _passes(own, above, needed, settings).all()


def among_few(logits: jax.Array, settings: Settings) -> Guess:
    """With a small top-k, filters about a thousand candidates by comparing each with each."""
    values, ids, best_left = _candidates(logits)
    peak, top_k = values.max(axis=-1, keepdims=True), settings[Column.TOP_K]
    gaps, greedy = gaps_below(peak, values, settings), settings[Column.TEMPERATURE] <= 0
    is_above = gaps[:, None, :] < gaps[:, :, None]
    within = is_above.sum(axis=-1) < top_k
    masses, needed = masses_of(jnp.where(within, jnp.exp(-gaps), 0), settings, logits.shape[1])
    above = jnp.where(is_above, masses[:, None, :], 0).sum(axis=-1)
    kept = greedy | (within & _passes(gaps, above, needed, settings))
    scores = jnp.where(kept, _scores(values, gaps, ids, settings), -jnp.inf)
    winners = jnp.where(scores == scores.max(axis=-1, keepdims=True), ids, logits.shape[1] - 1)
    # Tokens that tie at the limit all stay, so none may have been left out.
    ahead = (gaps < gaps_below(peak, best_left, settings)).sum(axis=-1, keepdims=True)
    return winners.min(axis=-1), (greedy | (ahead >= top_k) | (best_left == -jnp.inf)).all()


def _candidates(logits: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Values and ids [B, n] with each row's `_FEW` best among them, and the best of the rest."""
    values = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % _BLOCKS[0])), constant_values=-jnp.inf)
    ids = jnp.broadcast_to(jnp.arange(values.shape[1]), values.shape)
    best_left = jnp.full((len(logits), 1), -jnp.inf)
    for size in (size for size in _BLOCKS if values.shape[1] > _FEW * size):
        blocks = [x.reshape(len(x), -1, size) for x in (values, ids)]
        peaks, order = blocks[0].max(axis=-1), jnp.arange(values.shape[1] // size)
        mine, other = peaks[:, :, None], peaks[:, None, :]
        ranks = ((other > mine) | ((other == mine) & (order < order[:, None]))).sum(axis=-1)
        chosen = jnp.where(ranks[:, None, :] == jnp.arange(_FEW)[:, None], order, 0).max(axis=-1)
        values, ids = (
            jnp.take_along_axis(x, chosen[:, :, None], axis=1, mode="clip").reshape(len(x), -1)
            for x in blocks
        )
        left = jnp.where(ranks < _FEW, -jnp.inf, peaks).max(axis=-1, keepdims=True)
        best_left = jnp.maximum(best_left, left)
    return values, ids, best_left


def _scores(logits: jax.Array, gaps: jax.Array, ids: jax.Array, settings: Settings) -> jax.Array:
    noisy = rounded(gumbel(settings, ids)) - gaps
    return jnp.where(settings[Column.TEMPERATURE] > 0, noisy, logits)


def _passes(gaps: jax.Array, above: jax.Array, needed: jax.Array, settings: Settings) -> jax.Array:
    """Top-p and min-p, given the mass strictly `above` each token."""
    by_mass = (settings[Column.TOP_P] >= 1) | (above < needed)
    return by_mass & (gaps <= -jnp.log(settings[Column.MIN_P]))
