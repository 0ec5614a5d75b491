"""The Mosaic GPU recurrences: which kernels run, and the gated norm that ends most paths."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.mosaic import WIDE_ROWS, Ref
from pallas_kernels.partials import total
from pallas_kernels.recurrent.blocks import along_rows, down_columns, load, silu
from pallas_kernels.recurrent.chunks import prepare_chunks
from pallas_kernels.recurrent.convolution import convolve
from pallas_kernels.recurrent.scan import scan
from pallas_kernels.recurrent.shapes import (
    TILE,
    Recurrence,
    RecurrentState,
    RecurrentWeights,
    Runs,
    Waits,
)
from pallas_kernels.recurrent.step import step
from pallas_kernels.target import Target


def recur(
    partials: jax.Array,
    weights: RecurrentWeights,
    state: RecurrentState,
    runs: Runs,
    shape: Recurrence,
    width: int,
    target: Target,
    prefill: bool,
    waits: Waits = "first",
) -> tuple[jax.Array, RecurrentState]:
    (_, rows, columns), tokens = partials.shape, len(runs.slots) * width
    if rows % target.row_multiple or columns % 8:
        partials = pad_to(partials, round_up(rows, target.row_multiple), round_up(columns, 8))
        waits = "first"  # Any kernel might now be the one that pads.
    if prefill:
        projected, (histories, matrices) = total(partials), state
        mixed, tails = convolve(projected, weights, histories, runs, shape, target)
        factors, histories = prepare_chunks(
            projected, mixed, tails, weights, histories, runs, shape, target
        )
        out, matrices = scan(mixed, factors, matrices, runs, shape, target)
        state = (histories, matrices)
    else:
        out, state = step(partials, weights, state, runs, shape, width, target, waits)
    if prefill or not shape.delta:
        tile = 16 if prefill and shape.norm_size <= 2 * TILE else 4
        out = _gated_norm(out, partials, weights.norm, shape, tokens, tile, target)
    return out[:rows], state


def _gated_norm(
    read: jax.Array,
    partials: jax.Array,
    norm: jax.Array,
    shape: Recurrence,
    tokens: int,
    tile: int,
    target: Target,
) -> jax.Array:
    """A block takes one group of `tile` tokens, and a warp takes a token."""
    size = shape.norm_size

    def body(read_ref: Ref, partials_ref: Ref, norm_ref: Ref, out_ref: Ref) -> None:
        rows, first = pl.ds(lax.axis_index("tile") * tile, tile), lax.axis_index("group") * size
        scale = load(
            norm_ref if shape.delta else norm_ref.at[pl.ds(first, size)], WIDE_ROWS.reduce(0)
        )
        mosaic.wait_for_earlier_kernels(target, brief=True)
        x = load(read_ref.at[rows, pl.ds(first, size)], WIDE_ROWS)
        gates = pl.ds(shape.gate_column + first, size)
        parts = [load(partials_ref.at[i, rows, gates], WIDE_ROWS) for i in range(len(partials))]
        gate = silu(functools.reduce(jnp.add, parts))
        x = x if shape.delta else x * gate
        factor = lax.rsqrt((x * x).sum(axis=1) * (1 / size) + shape.eps)
        x *= along_rows(factor, x, WIDE_ROWS) * down_columns(scale, x, WIDE_ROWS)
        out_ref[rows, pl.ds(first, size)] = (x * gate if shape.delta else x).astype(out_ref.dtype)

    grid = {"tile": -(-tokens // tile), "group": shape.values // size}
    out_type = jax.ShapeDtypeStruct((partials.shape[1], shape.values), jnp.bfloat16)
    return mosaic.kernel(body, "gated_norm", target, grid, out_type=out_type)(read, partials, norm)
