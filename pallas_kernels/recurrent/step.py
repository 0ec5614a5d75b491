"""The Mosaic GPU step: a block takes one unit of one run, with its matrix in registers.

Whatever multiplies is inside one loop over tokens, which the compiler cannot count. So a token runs
the same instructions at any place and width, and the same products fuse into multiply-adds.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.mosaic import PER_ROW, WGMMA, Ref
from pallas_kernels.recurrent import blocks
from pallas_kernels.recurrent.blocks import LINE, PER_COLUMN, along_rows, down_columns, line, load
from pallas_kernels.recurrent.shapes import (
    PAST,
    TAPS,
    TILE,
    UNIT_EPS,
    Recurrence,
    RecurrentState,
    RecurrentWeights,
    Runs,
    Waits,
)
from pallas_kernels.target import Target


class _Scratch(NamedTuple):
    matrix: Ref
    arrived: Ref
    window: Ref  # [3 + W, 3, 128]: the query, key and values, before the convolution
    # [W, 3, 128]: the inputs of each value's decay and step, and of its output gate. The decay and
    # the step then replace their inputs, since 99 KiB has no room for them beside eight tokens.
    gates: Ref
    # One token's lines, on their way from one layout to another.
    query: Ref
    key: Ref
    values: Ref
    read: Ref


class _Lines(NamedTuple):
    """A unit's weights."""

    taps: list[list[jax.Array]]
    biases: list[jax.Array] | None
    rate: jax.Array
    decay_bias: jax.Array
    last: jax.Array  # The delta rule's norm, or Mamba's skip.


def step(
    partials: jax.Array,
    weights: RecurrentWeights,
    state: RecurrentState,
    runs: Runs,
    shape: Recurrence,
    width: int,
    target: Target,
    waits: Waits,
) -> tuple[jax.Array, RecurrentState]:
    """The delta rule's finished rows, or float32 rows that Mamba has yet to gate and normalise."""
    units, (histories, matrices) = shape.values // TILE, state
    refs = (mosaic.new_ref(histories), mosaic.new_ref(matrices.reshape(-1, units, TILE, TILE)))
    dtype = jnp.bfloat16 if shape.delta else jnp.float32
    rows = mosaic.kernel(
        functools.partial(_body, shape, width, target, waits, *refs),
        "delta_step" if shape.delta else "mamba_step",
        target,
        {"run": len(runs.slots), "unit": units},
        reduction_bytes=1024,
        out_type=jax.ShapeDtypeStruct((partials.shape[1], shape.values), dtype),
        scratch_types=[
            mosaic.swizzled((TILE, TILE), jnp.float32),
            plgpu.Barrier(),
            plgpu.SMEM((PAST + width, 3, TILE), jnp.float32),
            plgpu.SMEM((width, 3, TILE), jnp.float32),
            *[plgpu.SMEM((TILE,), jnp.float32)] * 4,
        ],
    )(partials, weights, runs)
    return rows, (mosaic.freeze(refs[0]), mosaic.freeze(refs[1]).reshape(matrices.shape))


def _body(
    shape: Recurrence,
    width: int,
    target: Target,
    waits: Waits,
    histories: Ref,
    matrices: Ref,
    partials: Ref,
    weights: RecurrentWeights,
    runs: Runs,
    out: Ref,
    *scratch: Ref,
) -> None:
    smem, run, unit = _Scratch(*scratch), lax.axis_index("run"), lax.axis_index("unit")
    lines = _load_weights(shape, weights, unit)
    if waits == "first":
        mosaic.wait_for_earlier_kernels(target)
    elif waits == "last":
        mosaic.start_next_kernel(target)

    # Every load is issued before any is used, so that their waits overlap.
    slot, length, fresh = runs.slots[run], runs.lengths[run], runs.starts[run] == 0
    plgpu.copy_gmem_to_smem(matrices.at[slot, unit], smem.matrix, smem.arrived)
    places = [(part, age) for part in range(3) for age in range(PAST)]
    past = [line(histories, slot, unit, *place) for place in places]
    if waits == "for partials":
        mosaic.wait_for_earlier_kernels(target)
    tokens = [_load_token(shape, partials, run * width + token, unit) for token in range(width)]
    for token, inputs in enumerate(tokens):
        _keep_token(shape, smem, token, inputs)
    for (part, age), x in zip(places, past, strict=True):
        smem.window[age, part] = blocks.either(fresh, 0.0, x)

    def one_token(token: jax.Array, matrix: jax.Array) -> jax.Array:
        values = _prepare(shape, smem, lines, token)
        matrix = _update(shape, smem, matrix, token)

        @pl.when(token == length - 1)
        def _() -> None:
            smem.matrix[...] = matrix
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(smem.matrix, matrices.at[slot, unit])

        result = _read(shape, smem, lines, matrix, values, token)

        # An earlier kernel may still use that memory. The compiler cannot tell that no slot is
        # negative, so the loop keeps its instructions.
        @pl.when(waits != "last" or slot < 0)
        def _() -> None:
            out[run * width + token, pl.ds(unit * TILE, TILE)] = result.astype(out.dtype)

        return matrix

    plgpu.barrier_wait(smem.arrived)
    matrix = blocks.either(fresh, 0.0, plgpu.load(smem.matrix, layout=WGMMA))
    lax.fori_loop(0, jnp.maximum(length, width), one_token, matrix)

    # Last, since each fence in the loop would wait for these stores.
    @pl.when(length > 0)
    def _() -> None:
        for part, age in places:
            histories[slot, unit, part, age] = line(smem.window, length + age, part)

    plgpu.wait_smem_to_gmem(0)
    if waits == "last":
        mosaic.wait_for_earlier_kernels(target)


def _heads(shape: Recurrence, unit: jax.Array) -> list[jax.Array]:
    return [unit] if shape.delta else [2 * unit, 2 * unit + 1]


def _by_head(scalars: list[jax.Array]) -> jax.Array:
    """A line in which each value has its head's scalar."""
    first = plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=LINE) < TILE // 2
    return jnp.where(first, scalars[0], scalars[-1])


def _load_weights(shape: Recurrence, weights: RecurrentWeights, unit: jax.Array) -> _Lines:
    channels = blocks.unit_channels(shape, unit)

    def per_head(ref: Ref) -> jax.Array:
        return _by_head([ref[head] for head in _heads(shape, unit)])

    bias = weights.conv_bias
    return _Lines(
        [[line(weights.conv, start=i * shape.channels + c) for i in range(TAPS)] for c in channels],
        None if bias is None else [line(bias, start=channel) for channel in channels],
        per_head(weights.rate),
        per_head(weights.decay_bias),
        line(weights.norm) if shape.delta else per_head(weights.skip),
    )


def _load_token(
    shape: Recurrence, partials: Ref, row: jax.Array, unit: jax.Array
) -> list[list[jax.Array]]:
    """The partial sums of each input: three lines, two scalars, and the delta rule's gate."""
    splits = range(partials.shape[0])
    starts = [shape.channel_column + channel for channel in blocks.unit_channels(shape, unit)]
    columns = [shape.decay_column + head for head in _heads(shape, unit)]
    if shape.delta:
        columns.append(shape.step_column + unit)
    inputs = [[line(partials, split, row, start=start) for split in splits] for start in starts]
    inputs += [[partials[split, row, column] for split in splits] for column in columns]
    if shape.delta:
        gate = shape.gate_column + unit * TILE
        inputs.append([line(partials, split, row, start=gate) for split in splits])
    return inputs


def _keep_token(
    shape: Recurrence, smem: _Scratch, token: int, inputs: list[list[jax.Array]]
) -> None:
    sums = [functools.reduce(jnp.add, parts) for parts in inputs]
    gates = [_by_head(sums[3:])]
    if shape.delta:
        gates = [_by_head(sums[3:4]), _by_head(sums[4:5]), sums[5]]
    for part, x in enumerate(sums[:3]):
        smem.window[PAST + token, part] = x
    for part, x in enumerate(gates):
        smem.gates[token, part] = x


def _prepare(shape: Recurrence, smem: _Scratch, lines: _Lines, token: jax.Array) -> jax.Array:
    """Puts a token's lines in shared memory, and returns its values."""
    mixed = []
    for part, taps in enumerate(lines.taps):
        terms = (line(smem.window, token + i, part) * tap for i, tap in enumerate(taps))
        x = functools.reduce(jnp.add, terms)
        mixed.append(blocks.silu(x if lines.biases is None else x + lines.biases[part]))
    steps = blocks.softplus(line(smem.gates, token, 0) + lines.decay_bias)
    decays = jnp.exp(steps * lines.rate)
    if shape.delta:
        steps = blocks.sigmoid(line(smem.gates, token, 1))
    smem.query[...], smem.key[...], smem.values[...] = mixed
    smem.gates[token, 0], smem.gates[token, 1] = decays, steps
    plgpu.commit_smem()
    return mixed[2]


def _update(shape: Recurrence, smem: _Scratch, matrix: jax.Array, token: jax.Array) -> jax.Array:
    key = load(smem.key, PER_COLUMN)
    keys = down_columns(key, matrix)
    refs = (smem.values, smem.gates.at[token, 0], smem.gates.at[token, 1])
    update, decays, steps = (load(ref, PER_ROW) for ref in refs)
    if shape.delta:
        scale = lax.rsqrt((key * key).sum() + UNIT_EPS)
        update = (update - (matrix * keys).sum(axis=1) * (decays * scale)) * scale
    return matrix * along_rows(decays, matrix) + along_rows(update * steps, matrix) * keys


def _read(
    shape: Recurrence,
    smem: _Scratch,
    lines: _Lines,
    matrix: jax.Array,
    values: jax.Array,
    token: jax.Array,
) -> jax.Array:
    query = load(smem.query, PER_COLUMN)
    read = (matrix * down_columns(query, matrix)).sum(axis=1)
    if shape.delta:
        read *= lax.rsqrt((query * query).sum() + UNIT_EPS) * TILE**-0.5
    smem.read[...] = read
    plgpu.commit_smem()
    if not shape.delta:
        return line(smem.read) + lines.last * values
    whole = load(smem.read, PER_COLUMN)  # Each warp has all of it, and sums it alone.
    scale = lax.rsqrt((whole * whole).sum() * (1 / TILE) + shape.eps)
    return line(smem.read) * scale * lines.last * blocks.silu(line(smem.gates, token, 2))
