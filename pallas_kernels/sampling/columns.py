"""The sampler's first kernel. It sees a row as a matrix, and each thread sums up one column."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.mosaic import Ref
from pallas_kernels.sampling.noise import gumbel
from pallas_kernels.target import Target

THREADS = 128
AT_ONCE = 8  # Values that a thread loads before it uses any.
# The lines of a summary. The first three have ids. `WINNER` has the best score with no filter, and
# `MASS` is relative to `BEST`. Those two are written only for a sampled row without top-k.
BEST, SECOND, WINNER, THIRD, MASS = range(5)


class Row(NamedTuple):
    """Its settings. Each is [B] outside a kernel, and a scalar inside."""

    first_seed: Any
    second_seed: Any
    coldness: Any  # One over the temperature. Negative if the row is greedy.
    top_k: Any
    top_p: Any
    reach: Any  # How far below the best logit min-p keeps.

    def at(self, row: jax.Array) -> "Row":
        return Row._make(ref[row] for ref in self)

    def weights(self, logits: jax.Array, peak: jax.Array) -> jax.Array:
        return jnp.exp((logits - peak) * self.coldness)

    def scores(self, logits: jax.Array, ids: jax.Array, peak: jax.Array) -> jax.Array:
        return gumbel(self[:2], ids, _log1p) + (logits - peak) * self.coldness


class Span(NamedTuple):
    """Neighbouring values that a block holds at once."""

    size: int

    @property
    def layout(self) -> Any:
        return plgpu.Layout.WG_STRIDED((self.size,), vec_size=min(4, self.size // THREADS))

    def load(self, ref: Ref, start: Any) -> jax.Array:
        return plgpu.load(ref.at[pl.ds(start, self.size)], layout=self.layout, optimized=False)

    def ids(self, start: Any) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, (self.size,), 0, layout=self.layout) + start

    def full(self, value: Any, dtype: Any = jnp.float32) -> jax.Array:
        return plgpu.layout_cast(jnp.full(self.size, value, dtype), self.layout)


_LINE = Span(THREADS)


def summarise(
    logits: jax.Array, rows: Row, columns: int, target: Target
) -> tuple[jax.Array, jax.Array]:
    """[B, a multiple of AT_ONCE * columns] -> values [B, 5 * columns] and ids [B, 3 * columns]"""

    def body(logits_ref: Ref, row_refs: Row, values_ref: Ref, ids_ref: Ref) -> None:
        index, first = lax.axis_index("row"), lax.axis_index("part") * THREADS
        mosaic.wait_for_earlier_kernels(target)
        row = row_refs.at(index)
        fold = functools.partial(_down_columns, logits_ref.at[index], first, columns)

        def store(line: int, values: jax.Array, ids: jax.Array | None = None) -> None:
            place = index, pl.ds(line * columns + first, THREADS)
            values_ref[place] = values
            if ids is not None:
                ids_ref[place] = ids

        none = _LINE.full(-jnp.inf), _LINE.full(0, jnp.int32)
        best, second, third = fold(_ranked, (none, none, none[0]))
        store(BEST, *best)
        store(SECOND, *second)
        store(THIRD, third)

        @pl.when((row.coldness >= 0) & (row.top_k == 0))
        def _() -> None:
            def drawn(so_far: Any, x: jax.Array, ids: jax.Array) -> Any:
                mass = jnp.where(x > -jnp.inf, row.weights(x, best[0]), 0.0)
                return higher(so_far[0], (row.scores(x, ids, best[0]), x, ids)), so_far[1] + mass

            (_, *winner), mass = fold(drawn, ((none[0], *none), _LINE.full(0)))
            store(WINNER, *winner)
            store(MASS, mass)

    types = [((len(logits), 5 * columns), jnp.float32), ((len(logits), 3 * columns), jnp.int32)]
    grid = {"row": len(logits), "part": columns // THREADS}
    out_type = [jax.ShapeDtypeStruct(*one) for one in types]
    values, ids = mosaic.kernel(body, "sample_columns", target, grid, out_type=out_type)(
        logits, rows
    )
    return values, ids


def higher(old: tuple[jax.Array, ...], new: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    """By their first members. The old stays in a tie, and against NaN."""
    return _either(new[0] > old[0], new, old)


def _either(condition: jax.Array, yes: Any, no: Any) -> tuple[jax.Array, ...]:
    return tuple(jnp.where(condition, a, b) for a, b in zip(yes, no, strict=True))


def _ranked(so_far: Any, x: jax.Array, ids: jax.Array) -> Any:
    best, second, third = so_far
    beaten = _either(x > best[0], best, (x, ids))
    last = jnp.where(x > second[0], second[0], x)
    return higher(best, (x, ids)), higher(second, beaten), jnp.where(last > third, last, third)


def _down_columns(ref: Ref, first: jax.Array, columns: int, take: Any, so_far: Any) -> Any:
    def some(turn: jax.Array, so_far: Any) -> Any:
        starts = [first + (turn * AT_ONCE + i) * columns for i in range(AT_ONCE)]
        for start, x in [(start, _LINE.load(ref, start)) for start in starts]:
            so_far = take(so_far, x, _LINE.ids(start))
        return so_far

    return lax.fori_loop(0, ref.shape[0] // (AT_ONCE * columns), some, so_far)


def _log1p(x: jax.Array) -> jax.Array:
    series = x * (1 - x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5)))))
    return jnp.where(x > -1 / 16, series, jnp.log(1 + x))
