"""Sampling on the device. Settings are data, so one program serves them all.

The token at a position is argmax(filtered logits / temperature + noise). The noise follows the
seed, the choice, the position and the token's id alone, and no step here mixes rows. On a mesh, V
is a rank's share of the vocabulary, and ranks exchange only a few numbers a row.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.layers.split import ONE, Split
from jaxinfer.steps.softmax import exact_sum
from jaxinfer.steps.state import COUNT, IN_PROMPT, STOPS, Column
from pallas_kernels import Filters, rounded
from pallas_kernels.sampling.noise import gumbel, seeds_from

_UNBOUNDED = 2**31 - 1
_CERTAIN = 2**30  # A probability of one, in the fixed point that top-p adds.
_HUGE = 1e38  # Extreme penalties saturate here, so that a difference of logits stays finite.
_NOISE = (Column.SEED_LOW, Column.SEED_HIGH, Column.CHOICE, Column.POSITION)
_FILTERS = (Column.TEMPERATURE, Column.TOP_K, Column.TOP_P, Column.MIN_P)


@dataclass(frozen=True)
class Settings:
    """Each row's entries of the slot table, as columns [B, 1]."""

    rows: jax.Array

    def __getitem__(self, column: Column) -> jax.Array:
        values = self.rows[:, column : column + 1]
        is_float = column >= Column.TEMPERATURE
        return lax.bitcast_convert_type(values, jnp.float32) if is_float else values

    @property
    def words(self) -> jax.Array:
        """What seeds the noise."""
        return jnp.hstack([self[column] for column in _NOISE])

    @property
    def filters(self) -> Filters:
        return Filters._make(self[column] for column in _FILTERS)

    def of(self, rows: jax.Array) -> "Settings":
        return Settings(self.rows[rows])

    def ahead(self, tokens: jax.Array) -> "Settings":
        """As they will be once each row has gained this many tokens [B, 1]."""
        return Settings(self.rows + tokens * (jnp.arange(len(Column)) == Column.POSITION))


def adjust(
    logits: jax.Array, settings: Settings, token_stats: jax.Array, bias: jax.Array
) -> jax.Array:
    """Applies the logit bias, the penalties and min_tokens. All arrays are [B, V]."""
    x, counts = logits + bias, token_stats // COUNT
    repetition = settings[Column.REPETITION]
    repeated = (counts > 0) | (token_stats & IN_PROMPT > 0)
    x = jnp.where(repeated, jnp.where(x > 0, x / repetition, x * repetition), x)
    # The clips also keep each product from fusing with the subtraction in only some programs.
    penalty = jnp.clip(counts * settings[Column.FREQUENCY], -_HUGE, _HUGE)
    penalty += jnp.where(counts > 0, settings[Column.PRESENCE], 0)
    x = jnp.clip(jnp.clip(x, -_HUGE, _HUGE) - penalty, -_HUGE, _HUGE)
    too_early = settings[Column.POSITION] + 1 < settings[Column.FIRST_STOP]
    x = jnp.where(too_early & (token_stats & STOPS > 0), -jnp.inf, x)
    return jnp.where(settings[Column.ADJUSTS] > 0, x, logits)


def sample(
    logits: jax.Array, settings: Settings, ids: jax.Array | None = None, split: Split = ONE
) -> jax.Array:
    """float32 [B, V] -> int32 [B]: the tokens that follow each row's position.

    This is `pallas_kernels.sample` for a mesh, and for any device. A drafter's columns may stand
    for `ids` [B, V]. They are a selection, so no filter runs.
    """
    temperature = settings[Column.TEMPERATURE]

    def draw() -> jax.Array:
        gaps = jnp.abs((split.peak(logits) - logits) / jnp.where(temperature > 0, temperature, 1))
        columns = split.ids(logits.shape[1]) if ids is None else ids
        noise = rounded(gumbel(seeds_from(settings.words), columns))
        scores = jnp.where(ids is not None or kept(gaps, settings, split), noise - gaps, -jnp.inf)
        return split.best(jnp.where(temperature > 0, scores, logits), ids)

    if ids is not None:  # So few take less time than a branch.
        return draw()
    return lax.cond((temperature > 0).any(), draw, lambda: split.best(logits, ids))


def kept(gaps: jax.Array, settings: Settings, split: Split = ONE) -> jax.Array:
    """Top-k, then top-p among those, then min-p. Tokens that tie at a limit all stay.

    `gaps` [B, V] is how far each scaled logit lies below its row's best.
    """
    keys = lax.bitcast_convert_type(gaps, jnp.int32)  # Non-negative floats order as their bits.
    top_k, top_p = settings[Column.TOP_K], settings[Column.TOP_P]
    unbounded = jnp.full_like(top_k, _UNBOUNDED)

    def by_count() -> jax.Array:
        return jnp.where(
            top_k > 0, _lowest_limit(keys, jnp.ones_like(keys), top_k, split), unbounded
        )

    count_limit = lax.cond((top_k > 0).any(), by_count, lambda: unbounded)

    def by_mass() -> jax.Array:
        weights = jnp.where(keys <= count_limit, jnp.exp(-gaps), 0)
        masses = jnp.round(weights * (_CERTAIN / exact_sum(weights, split))).astype(jnp.int32)
        total = split.exact_add(masses.sum(axis=-1, keepdims=True))
        needed = jnp.clip(jnp.ceil(top_p * total).astype(jnp.int32), 1, total)
        return jnp.where(top_p < 1, _lowest_limit(keys, masses, needed, split), count_limit)

    limit = lax.cond((top_p < 1).any(), by_mass, lambda: count_limit)
    return (keys <= limit) & (gaps <= -jnp.log(settings[Column.MIN_P]))


def _lowest_limit(
    keys: jax.Array, weights: jax.Array, needed: jax.Array, split: Split
) -> jax.Array:
    """The least limit [B, 1] at which the weights of the keys up to it add up to `needed`.

    A search on the limit's bits, since sorting a vocabulary costs a GPU half a millisecond.
    """

    def narrow(bits: int, low: jax.Array, shift: int | jax.Array) -> jax.Array:
        tried = [low + (digit << shift) - 1 for digit in range(1, 1 << bits)]
        within = [jnp.where(keys <= limit, weights, 0) for limit in tried]
        sums = lax.reduce(
            within, [jnp.int32(0)] * len(tried), lambda a, b: list(map(jnp.add, a, b)), (1,)
        )
        short = functools.reduce(
            jnp.add, [(s[:, None] < needed).astype(jnp.int32) for s in split.exact_add(sums)]
        )
        return lax.optimization_barrier(low + (short << shift))

    def fewest_passes(low: jax.Array) -> jax.Array:
        for shift in range(28, -1, -4):
            # With the shift as data, all passes but the first compile as one kernel.
            low = narrow(min(4, 31 - shift), low, lax.optimization_barrier(jnp.int32(shift)))
        return low

    def least_work(low: jax.Array) -> jax.Array:
        return lax.fori_loop(0, 31, lambda i, low: narrow(1, low, 30 - i), low)

    return lax.platform_dependent(jnp.zeros_like(needed), cpu=least_work, default=fewest_passes)
