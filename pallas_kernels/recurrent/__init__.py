"""Gated DeltaNet and Mamba-2: everything between their input and output projections."""

import functools

import jax

from pallas_kernels.native import ops as native
from pallas_kernels.recurrent import reference, widening
from pallas_kernels.recurrent.shapes import (
    UNIT_EPS,
    Recurrence,
    RecurrentState,
    RecurrentWeights,
    Runs,
    Waits,
    choose_recur,
)
from pallas_kernels.target import Target


@functools.partial(
    jax.jit, static_argnames=("shape", "width", "dtype", "target", "prefill", "waits")
)
def recur(
    partials: jax.Array,
    weights: RecurrentWeights,
    state: RecurrentState,
    runs: Runs,
    *,
    shape: Recurrence,
    width: int,
    dtype: str,
    target: Target,
    prefill: bool,
    waits: Waits = "first",
) -> tuple[jax.Array, RecurrentState]:
    """Convolution, recurrence and gated norm for B runs of W tokens. Returns (rows, state).

    partials  float32 [S, M, shape.columns or more]. Rows past B * W are ignored.
    rows      [M, H * V] in `dtype`

    In prefill W is a page. The runs of one slot are adjacent and in order, only the last may be
    short, and rows past a run's length mean nothing. No run reads a slot that takes a snapshot.
    Outside prefill each run has its own slot, and rows past its length are computed all the same.
    So drafts are verified with lengths of 0, and a second call stores the tokens that were kept.
    """
    if not prefill:
        runs = runs._replace(snapshots=None)
    if choose_recur(target, shape).native:
        return native.recur(partials, weights, state, runs, shape, width, dtype, prefill, UNIT_EPS)
    if not choose_recur(target, shape).kernel:
        return reference.recur(partials, weights, state, runs, shape, width, dtype, prefill)
    from pallas_kernels.recurrent import kernel

    if (wide := shape.widened) is None:
        return kernel.recur(partials, weights, state, runs, shape, width, target, prefill, waits)
    inputs = widening.widen(partials, weights, shape)
    rows, state = kernel.recur(*inputs, state, runs, wide, width, target.without_overlap(), prefill)
    return widening.narrow(rows, shape), state
