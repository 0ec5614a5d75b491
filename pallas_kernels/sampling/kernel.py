"""The Mosaic GPU sampler. After `columns.py`, a block takes a row.

The two best logits of each column are the candidates. They include every logit above the best
third, so a pass that needs no lower one reads only them. Any other pass reads the whole row.

Top-p's limit is never found. A token is drawn, and if too much mass lies above it, the draw is
repeated among those above. Each token keeps its noise, so that ends at the best of the kept.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.mosaic import Ref
from pallas_kernels.sampling import columns as summary
from pallas_kernels.sampling.columns import Row, Span, higher
from pallas_kernels.sampling.noise import Seeds
from pallas_kernels.sampling.reference import Filters
from pallas_kernels.target import Target

_MOST_COLUMNS = 4096  # Three of a row's best 64 then share a column in one row of 400.
_MOST_SCORED = 1024  # At once. Noise takes much code.
_LEAST, _MOST = -(2**31), 2**31 - 1


def sample(logits: jax.Array, seeds: Seeds, filters: Filters, target: Target) -> jax.Array:
    (count, size), (temperature, top_k, top_p, min_p) = logits.shape, filters
    columns = min(_MOST_COLUMNS, max(summary.THREADS, pl.next_power_of_2(size // 32)))
    padding = (0, 0), (0, -size % (summary.AT_ONCE * columns))
    logits = jnp.pad(logits, padding, constant_values=-jnp.inf)
    coldness = jnp.where(temperature > 0, jnp.minimum(1 / temperature, 1e38), -1)
    reach = jnp.where(min_p > 0, -jnp.log(min_p) * temperature, jnp.inf)
    settings = (*seeds, coldness, jnp.where(top_k < size, top_k, 0), top_p, reach)
    rows = Row._make(x.ravel() for x in settings)

    def body(logits_ref: Ref, row_refs: Row, values_ref: Ref, ids_ref: Ref, out_ref: Ref) -> None:
        index, line = lax.axis_index("row"), Span(columns)
        mosaic.wait_for_earlier_kernels(target)
        row, values, ids = row_refs.at(index), values_ref.at[index], ids_ref.at[index]
        best, third = (line.load(values, i * columns) for i in (summary.BEST, summary.THIRD))
        peak = best.max()
        passes = _Passes(logits_ref.at[index], values, ids, columns, row, peak, third.max())
        out_ref[index] = lax.cond(
            row.coldness < 0,
            lambda: jnp.where(best == peak, line.load(ids, 0), size - 1).min(),
            lambda: jnp.minimum(_draw(passes), size - 1),
        )

    out_type = jax.ShapeDtypeStruct((count,), jnp.int32)
    run = mosaic.kernel(body, "sample", target, {"row": count}, out_type=out_type)
    return run(logits, rows, *summary.summarise(logits, rows, columns, target))


@dataclass(frozen=True)
class _Passes:
    """Over one row's logits above a bound."""

    logits: Ref
    values: Ref
    ids: Ref
    columns: int
    row: Row
    peak: jax.Array
    left_out: jax.Array  # The best logit that is no candidate.

    def count(self, bound: jax.Array) -> jax.Array:
        return self._sum(bound, lambda x: 1.0)

    def mass(self, bound: jax.Array) -> jax.Array:
        return self._sum(bound, lambda x: self.row.weights(x, self.peak))

    def whole_mass(self) -> jax.Array:
        line = Span(self.columns)
        best, mass = (line.load(self.values, i * line.size) for i in (summary.BEST, summary.MASS))
        return jnp.where(best > -jnp.inf, mass * self.row.weights(best, self.peak), 0.0).sum()

    def best(self, bound: jax.Array, least: jax.Array, may_guess: jax.Array) -> Any:
        """The logit and id with the best score, among those that are also at `least`.

        If it `may_guess`, it gives the best of all in place of reading the whole row.
        """
        span = Span(min(self.columns, _MOST_SCORED))
        few = (bound >= self.left_out) | (least > self.left_out)
        guesses, each = may_guess & ~few, self.columns // span.size
        least = jnp.where(guesses, -jnp.inf, least)

        def take(so_far: Any, x: jax.Array, ids: jax.Array) -> Any:
            scores = self.row.scores(x, ids, self.peak)
            return higher(so_far, (jnp.where((x > bound) & (x >= least), scores, -jnp.inf), x, ids))

        def listed(turn: jax.Array, so_far: Any) -> Any:
            start = turn * span.size
            return take(so_far, span.load(self.values, start), span.load(self.ids, start))

        def whole(turn: jax.Array, so_far: Any) -> Any:
            start = turn * span.size
            return take(so_far, span.load(self.logits, start), span.ids(start))

        found = span.full(-jnp.inf), span.full(self.peak), span.full(_MOST, jnp.int32)
        first = jnp.where(few, 0, summary.WINNER * each)
        found = lax.fori_loop(first, (summary.WINNER + guesses.astype(int)) * each, listed, found)
        turns = jnp.where(few | guesses, 0, self.logits.shape[0] // span.size)
        scores, x, ids = lax.fori_loop(0, turns, whole, found)
        token = jnp.where(scores == scores.max(), ids, _MOST).min()
        return jnp.where(ids == token, x, -jnp.inf).max(), token

    def _sum(self, bound: jax.Array, term: Callable[[jax.Array], Any]) -> jax.Array:
        span = Span(2 * self.columns)

        def over(ref: Ref, turn: Any) -> jax.Array:
            x = span.load(ref, turn * span.size)
            return jnp.where(x > bound, term(x), 0.0)

        def whole() -> jax.Array:
            turns, zeros = self.logits.shape[0] // span.size, span.full(0)
            return lax.fori_loop(0, turns, lambda i, sums: sums + over(self.logits, i), zeros).sum()

        return lax.cond(bound >= self.left_out, lambda: over(self.values, 0).sum(), whole)


def _draw(passes: _Passes) -> jax.Array:
    row, peak, left_out = passes.row, passes.peak, passes.left_out
    bound, least, by_mass = _bound_by_count(passes), peak - row.reach, row.top_p < 1

    def too_much(above: jax.Array, needed: jax.Array, asked: jax.Array) -> jax.Array:
        return lax.cond(asked, lambda: passes.mass(above), lambda: -1.0) >= needed

    total = lax.cond(by_mass & (row.top_k > 0), lambda: passes.mass(bound), lambda: 0.0)
    needed = row.top_p * lax.cond(row.top_k == 0, passes.whole_mass, lambda: total)
    may_rise = by_mass & (bound < left_out) & (left_out < peak)
    bound = jnp.where(too_much(left_out, needed, may_rise), left_out, bound)

    def attempt(state: Any) -> Any:
        bound = state[0]
        x, token = passes.best(bound, least, (row.top_k == 0) & (bound == -jnp.inf))
        is_out = too_much(x, needed, by_mass & (x >= least) & (x < peak)) | (x < least)
        return x, jnp.where(is_out & (x > bound), -1, token)

    return lax.while_loop(lambda state: state[1] < 0, attempt, (bound, jnp.int32(-1)))[1]


def _bound_by_count(passes: _Passes) -> jax.Array:
    """Only the top k lie above it, and their ties. It bisects integers that order as the floats."""
    wanted = passes.row.top_k.astype(jnp.float32)

    def narrow(state: Any) -> Any:
        low, high, hint = state
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        tried = jnp.where((low < hint) & (hint < high), hint, middle)
        count = passes.count(_from_key(tried))
        return jnp.where(count >= wanted, tried, low), jnp.where(count > wanted, high, tried), hint

    keys = tuple(map(_key, (jnp.float32(-jnp.inf), passes.peak, passes.left_out)))
    found = lax.while_loop(lambda state: (wanted > 0) & (state[0] + 1 < state[1]), narrow, keys)
    return _from_key(found[0])


def _key(x: jax.Array) -> jax.Array:
    return _mirrored(_bitcast(x, jnp.int32))


def _from_key(key: jax.Array) -> jax.Array:
    return _bitcast(_mirrored(key), jnp.float32)


def _bitcast(x: jax.Array, dtype: Any) -> jax.Array:
    """Pallas cannot lower a scalar's."""
    lanes = plgpu.layout_cast(jnp.full(mosaic.LANES, x), mosaic.EACH_WARP)
    return lax.bitcast_convert_type(lanes, dtype).max()


def _mirrored(bits: jax.Array) -> jax.Array:
    return jnp.where(bits < 0, _LEAST - bits, bits)
