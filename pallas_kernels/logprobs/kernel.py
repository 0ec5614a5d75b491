"""The Mosaic GPU log-probabilities. One kernel sums up each chunk of a row, and one takes the row.

The likeliest token that is left lies in the chunk with the best logit that is left, so each
costs the reading of one chunk. A branch in XLA would cost more than both kernels, even if skipped.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.logprobs.reference import Logprobs
from pallas_kernels.mosaic import Ref
from pallas_kernels.sampling.columns import THREADS, Span
from pallas_kernels.target import Target

_LINE = Span(THREADS)  # Of chunks, or of ranks.
# The lines of a summary. `_MASS` is relative to `_PEAK`, and `_BEST` is among the candidates.
_FAULTS, _PEAK, _MASS, _BEST = range(4)


class _Chunks:
    """Of one row's logits. There are no more than a block has threads."""

    def __init__(self, size: int) -> None:
        self.size, self.span = size, Span(max(THREADS, pl.next_power_of_2(-(-size // THREADS))))
        self.count, self.padded = -(-size // self.span.size), round_up(size, THREADS)

    def load(self, row_ref: Ref, chunk: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Logits, their ids, and which are the chunk's own. The last overlaps the one before."""
        first = chunk * self.span.size
        start = jnp.minimum(first, self.padded - self.span.size)
        ids = self.span.ids(start)
        return self.span.load(row_ref, start), ids, (ids >= first) & (ids < self.size)


def logprobs(
    logits: jax.Array,
    tokens: jax.Array,
    wanted: jax.Array,
    most: int,
    candidates: int,
    target: Target,
) -> Logprobs:
    rows, chunks = len(tokens), _Chunks(logits.shape[1])
    logits = pad_to(logits, chunks.padded)
    summary = mosaic.kernel(
        functools.partial(_summarise, chunks, candidates, target),
        "logprobs_chunks",
        target,
        {"row": rows, "chunk": chunks.count},
        out_type=jax.ShapeDtypeStruct((rows, 4, THREADS), jnp.float32),
    )(logits, wanted)
    ids, values = mosaic.kernel(
        functools.partial(_finish, chunks, candidates, min(most, candidates), target),
        "logprobs",
        target,
        {"row": rows},
        out_type=[jax.ShapeDtypeStruct((rows, THREADS), t) for t in (jnp.int32, jnp.float32)],
    )(logits, wanted, tokens, summary)
    return Logprobs(ids[:, 0] > 0, values[:, 0], ids[:, 1 : 1 + most], values[:, 1 : 1 + most])


def _summarise(
    chunks: _Chunks, candidates: int, target: Target, logits: Ref, wanted: Ref, out: Ref
) -> None:
    row, chunk = lax.axis_index("row"), lax.axis_index("chunk")
    mosaic.wait_for_earlier_kernels(target, brief=True)
    (x, ids, own), needs = chunks.load(logits.at[row], chunk), wanted[row]
    out[row, _FAULTS, chunk] = jnp.where(jnp.abs(x) < jnp.inf, jnp.zeros_like(x), 1.0).max()

    @pl.when(needs > 0)
    def _() -> None:
        out[row, _PEAK, chunk] = peak = jnp.where(own, x, -jnp.inf).max()
        out[row, _MASS, chunk] = jnp.where(own, jnp.exp(x - peak), 0.0).sum()
        out[row, _BEST, chunk] = jnp.where(own & (ids < candidates), x, -jnp.inf).max()


def _finish(chunks: _Chunks, candidates: int, most: int, target: Target, *refs: Ref) -> None:
    """Writes a line of ids and one of values. Those begin with the row's `finite` and `chosen`."""
    (logits, wanted, tokens, summary, ids_out, values_out), row = refs, lax.axis_index("row")
    mosaic.wait_for_earlier_kernels(target)
    places, needs = _LINE.ids(0), wanted[row]

    def line(which: int, otherwise: float) -> jax.Array:
        return jnp.where(places < chunks.count, _LINE.load(summary.at[row, which], 0), otherwise)

    finite = jnp.where(line(_FAULTS, 0.0).max() > 0, 0, 1)
    flag = jnp.where(places == 0, _LINE.full(finite, jnp.int32), 0)

    def take(rank: jax.Array, state: Any) -> Any:
        left, last, found_ids, found = state
        best = left.max()
        chunk = jnp.where(left == best, places, chunks.count - 1).min()
        x, ids, own = chunks.load(logits.at[row], chunk)
        own &= ids < candidates
        after = jnp.where(best == last[0], last[1], -1)  # The tie that was taken last.
        token = jnp.where(own & (x == best) & (ids > after), ids, candidates - 1).min()
        rest = jnp.where(own & ((x < best) | ((x == best) & (ids > token))), x, -jnp.inf).max()
        found_ids = jnp.where(places == rank, token, found_ids)
        found = jnp.where(places == rank, best, found)
        return jnp.where(places == chunk, rest, left), (best, token), found_ids, found

    @pl.when(needs == 0)
    def _() -> None:
        ids_out[row], values_out[row] = flag, _LINE.full(0)

    @pl.when(needs > 0)
    def _() -> None:
        peaks, count = line(_PEAK, -jnp.inf), jnp.minimum(needs, 1 + most)
        peak = peaks.max()
        total = (line(_MASS, 0.0) * jnp.exp(peaks - peak)).sum()
        chosen = _LINE.full(logits[row, jnp.clip(tokens[row], 0, chunks.size - 1)])
        state = line(_BEST, -jnp.inf), (jnp.float32(jnp.inf), jnp.int32(-1)), flag, chosen
        *_, ids_out[row], found = lax.fori_loop(1, count, take, state)
        log_total = jnp.maximum(jnp.log(_LINE.full(total)), 0.0)  # The logarithm is approximate.
        values_out[row] = jnp.where(places < count, found - peak - log_total, 0.0)
