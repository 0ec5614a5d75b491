"""Prefill's second kernel: all that a head's chunk needs and that does not depend on its matrix.

With Z the matrix before the chunk, the next kernel then has only these products to do in order:

    U = solver (V - so_far * K Z^T)     or just V for Mamba, whose steps are in the other factors
    O = so_far * Q Z^T + scores U
    Z = so_far[-1] * Z + (to_end * U)^T K
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.mosaic import WGMMA, Ref
from pallas_kernels.recurrent import blocks
from pallas_kernels.recurrent.blocks import (
    CHUNK,
    PER_COLUMN,
    along_rows,
    down_columns,
    line,
    load,
    product,
)
from pallas_kernels.recurrent.shapes import PAST, TILE, Recurrence, RecurrentWeights, Runs
from pallas_kernels.target import Target

# A decay this strong leaves nothing, and a stronger one would cost the running sums their digits.
_LOG_DECAY_FLOOR = -32.0


class Factors(NamedTuple):
    so_far: jax.Array  # float32 [B, H, 64]: the decay from the chunk's start through each token
    to_end: jax.Array  # float32 [B, H, 64]: the decay after each token
    scores: jax.Array  # bfloat16 [B, H, 64, 64]
    # bfloat16 [B, H, 2 * 64, 64]: a matrix, then what its rounding lost. If a token repeats, each
    # row would round the same way, and the chunk would add that error to Z 64 times.
    solver: jax.Array | None


class _Scratch(NamedTuple):
    queries: Ref
    keys: Ref
    arrived: Ref
    scores: Ref
    # Vectors on their way from a number a row to a number a column.
    steps: Ref
    log_decays: Ref
    sums: Ref
    # For the delta rule. Nothing in the inversion exceeds 1, so it can have float16's digits.
    solver: Ref = None
    inverse: Ref = None
    middle: Ref = None


def prepare_chunks(
    projected: jax.Array,
    mixed: jax.Array,
    tails: jax.Array,
    weights: RecurrentWeights,
    histories: jax.Array,
    runs: Runs,
    shape: Recurrence,
    target: Target,
) -> tuple[Factors, jax.Array]:
    """Also moves the tails into `histories`, which it returns."""
    batch, histories_ref = len(runs.slots), mosaic.new_ref(histories)
    vector = jax.ShapeDtypeStruct((batch, shape.heads, CHUNK), jnp.float32)
    square = jax.ShapeDtypeStruct((batch, shape.heads, CHUNK, CHUNK), jnp.bfloat16)
    solver = jax.ShapeDtypeStruct((batch, shape.heads, 2 * CHUNK, CHUNK), jnp.bfloat16)
    for_delta = [
        mosaic.swizzled((2 * CHUNK, CHUNK), jnp.bfloat16),
        *[mosaic.swizzled((CHUNK, CHUNK), jnp.float16)] * 2,
    ]
    factors = mosaic.kernel(
        functools.partial(_body, shape, target, histories_ref),
        "recurrent_chunks",
        target,
        {"run": batch, "head": shape.heads},
        out_type=[vector, vector, square, solver if shape.delta else None],
        scratch_types=[
            *[mosaic.swizzled((CHUNK, TILE), jnp.bfloat16)] * 2,
            plgpu.Barrier(num_arrivals=2),
            mosaic.swizzled((CHUNK, CHUNK), jnp.bfloat16),
            *[plgpu.SMEM((CHUNK,), jnp.float32)] * 3,
            *(for_delta if shape.delta else ()),
        ],
    )(projected, mixed, tails, weights, runs)
    return Factors(*factors), mosaic.freeze(histories_ref)


def _body(
    shape: Recurrence,
    target: Target,
    histories: Ref,
    projected: Ref,
    mixed: Ref,
    tails: Ref,
    weights: RecurrentWeights,
    runs: Runs,
    *refs: Ref,
) -> None:
    run, head = lax.axis_index("run"), lax.axis_index("head")
    out, smem = Factors(*refs[:4]), _Scratch(*refs[4:])
    unit = lax.div(head * shape.value_dims, TILE)
    channels = blocks.unit_channels(shape, unit)
    mosaic.wait_for_earlier_kernels(target)
    for channel, destination in zip(channels[:2], (smem.queries, smem.keys), strict=True):
        source = mixed.at[pl.ds(run * CHUNK, CHUNK), pl.ds(channel, TILE)]
        plgpu.copy_gmem_to_smem(source, destination, smem.arrived)
    _fill(shape, projected, weights, runs.lengths[run], smem, out, run, head)

    def store_tail(slot: jax.Array) -> None:
        tail = [[line(tails, run, age, start=c) for age in range(PAST)] for c in channels]
        for part, lines in enumerate(tail):
            for age, x in enumerate(lines):
                histories[slot, unit, part, age] = x

    first_head = head * shape.value_dims == unit * TILE
    pl.when(first_head)(lambda: blocks.store_after(runs, run, store_tail))
    plgpu.wait_smem_to_gmem(0)


def _fill(
    shape: Recurrence,
    projected: Ref,
    weights: RecurrentWeights,
    length: jax.Array,
    smem: _Scratch,
    out: Factors,
    run: jax.Array,
    head: jax.Array,
) -> None:
    steps, log_decays = _gates(shape, projected, weights, length, run, head)
    smem.steps[...], smem.log_decays[...] = steps, log_decays
    plgpu.commit_smem()
    row, column = _indices(CHUNK)
    column_steps = down_columns(load(smem.steps, PER_COLUMN), row)
    terms = down_columns(load(smem.log_decays, PER_COLUMN), row)
    sums = jnp.where(column <= row, terms, 0.0).sum(axis=1)
    to_end = jnp.exp(jnp.where(column > row, terms, 0.0).sum(axis=1))
    smem.sums[...] = sums
    plgpu.commit_smem()
    out.so_far[run, head] = jnp.exp(sums)
    out.to_end[run, head] = to_end if shape.delta else to_end * steps
    spans = along_rows(sums, row) - down_columns(load(smem.sums, PER_COLUMN), row)
    between = jnp.where(column <= row, jnp.exp(spans), 0.0)  # The decay from column to row.

    def store(source: Ref, destination: Ref, x: jax.Array) -> None:
        source[...] = x.astype(source.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(source, destination.at[run, head])

    plgpu.barrier_wait(smem.arrived)
    scores = product(smem.queries, smem.keys.T) * between
    if weights.skip is not None:
        scores = scores * column_steps + jnp.where(row == column, weights.skip[head], 0.0)
    store(smem.scores, out.scores, scores)
    if shape.delta:
        overlaps = product(smem.keys, smem.keys.T) * between * along_rows(steps, row)
        solver = _unit_lower_inverse(overlaps, smem)
        solver *= down_columns(load(smem.steps, PER_COLUMN), row)
        lost = solver - solver.astype(jnp.bfloat16).astype(jnp.float32)
        store(smem.solver, out.solver, jnp.concatenate([solver, lost]))


def _indices(columns: int) -> list[jax.Array]:
    return [plgpu.broadcasted_iota(jnp.int32, (CHUNK, columns), i, layout=WGMMA) for i in (0, 1)]


def _gates(
    shape: Recurrence,
    projected: Ref,
    weights: RecurrentWeights,
    length: jax.Array,
    run: jax.Array,
    head: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Each token's step and log decay. Both are 0 past the length, which leaves Z as it is."""
    row, column = _indices(8)

    def pick(start: int, activate: Callable[[jax.Array], jax.Array]) -> jax.Array:
        offset = lax.rem(start + head, 8)  # A load is at least 8 columns wide.
        x = load(projected.at[pl.ds(run * CHUNK, CHUNK), pl.ds(start + head - offset, 8)], WGMMA)
        return jnp.where((column == offset) & (row < length), activate(x), 0.0).sum(axis=1)

    steps = pick(shape.decay_column, lambda x: blocks.softplus(x + weights.decay_bias[head]))
    log_decays = jnp.maximum(steps * weights.rate[head], _LOG_DECAY_FLOOR)
    return pick(shape.step_column, blocks.sigmoid) if shape.delta else steps, log_decays


def _unit_lower_inverse(overlaps: jax.Array, smem: _Scratch) -> jax.Array:
    """As the reference's, and then a Newton step that wins back what float16 lost on the way."""
    row, column = _indices(CHUNK)
    lower = jnp.where(row > column, -overlaps, 0.0)

    def corners(level: jax.Array | int) -> jax.Array:
        return jnp.where((row ^ column) >> level == 1, lower, 0.0)

    def improve(inverse: jax.Array, left: jax.Array, start: jax.Array | None = None) -> jax.Array:
        """inverse + inverse (start + left inverse)"""
        smem.inverse[...] = inverse.astype(jnp.float16)
        plgpu.commit_smem()
        middle = product(left.astype(jnp.float16), smem.inverse, start)
        smem.middle[...] = middle.astype(jnp.float16)
        plgpu.commit_smem()
        # From registers, since another warp may be a level ahead and overwrite the buffer.
        return product(inverse.astype(jnp.float16), smem.middle, inverse)

    inverse = jnp.where(row == column, 1.0, corners(0))
    levels = CHUNK.bit_length() - 1
    inverse = lax.fori_loop(1, levels, lambda level, x: improve(x, corners(level)), inverse)
    inverse = inverse.astype(jnp.float16).astype(jnp.float32)
    return improve(inverse, lower, jnp.where(row == column, 0.0, -inverse))
