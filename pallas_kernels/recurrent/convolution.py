"""Prefill's first kernel: a block convolves 128 channels of one chunk."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.mosaic import WIDE_ROWS, Ref
from pallas_kernels.recurrent import blocks
from pallas_kernels.recurrent.blocks import CHUNK, along_rows, down_columns, line, load
from pallas_kernels.recurrent.shapes import (
    PAST,
    TAPS,
    TILE,
    UNIT_EPS,
    Recurrence,
    RecurrentWeights,
    Runs,
)
from pallas_kernels.target import Target

_TOKENS = 16  # In registers at once.


def convolve(
    projected: jax.Array,
    weights: RecurrentWeights,
    histories: jax.Array,
    runs: Runs,
    shape: Recurrence,
    target: Target,
) -> tuple[jax.Array, jax.Array]:
    """Queries, keys and values [B * 64, channels], zero past a run's length, and each run's tail.

    A tail [3, channels] is the history after the run. A later kernel stores it, since here the
    slot's first chunk may not have read the old one yet.
    """
    batch = len(runs.slots)
    mixed, tails = mosaic.kernel(
        functools.partial(_body, shape, target),
        "recurrent_convolution",
        target,
        {"run": batch, "tile": shape.channels // TILE},
        out_type=[
            jax.ShapeDtypeStruct((batch * CHUNK, shape.channels), jnp.bfloat16),
            jax.ShapeDtypeStruct((batch, PAST, shape.channels), jnp.float32),
        ],
        scratch_types=[plgpu.SMEM((PAST + CHUNK, TILE), jnp.float32), plgpu.Barrier()],
    )(projected, weights.conv, weights.conv_bias, histories, runs)
    return mixed, tails


def _body(
    shape: Recurrence,
    target: Target,
    projected: Ref,
    conv: Ref,
    conv_bias: Ref | None,
    histories: Ref,
    runs: Runs,
    *refs: Ref,
) -> None:
    mixed, tails, window, arrived = refs
    run, channel = lax.axis_index("run"), lax.axis_index("tile") * TILE
    channels, column = pl.ds(channel, TILE), shape.channel_column + channel
    part, unit = _owner(shape, channel)
    mosaic.wait_for_earlier_kernels(target)
    source = projected.at[pl.ds(run * CHUNK, CHUNK), pl.ds(column, TILE)]
    plgpu.copy_gmem_to_smem(source, window.at[PAST:], arrived)

    per_channel = functools.partial(load, layout=WIDE_ROWS.reduce(0))
    taps = [per_channel(conv.at[pl.ds(i * shape.channels + channel, TILE)]) for i in range(TAPS)]
    bias = None if conv_bias is None else per_channel(conv_bias.at[channels])
    slot, length = runs.slots[run], runs.lengths[run]
    fresh, continues = blocks.is_fresh(runs, run), blocks.continues(runs, run)
    for age in range(PAST):
        above = line(projected, jnp.maximum(run * CHUNK - PAST, 0) + age, start=column)
        stored = blocks.either(fresh, 0.0, line(histories, slot, unit, part, age))
        window[age] = blocks.either(continues, above, stored)
    plgpu.commit_smem()
    plgpu.barrier_wait(arrived)
    for age in range(PAST):
        tails[run, age, channels] = line(window, length + age)

    @pl.loop(0, CHUNK // _TOKENS)
    def _(index: jax.Array) -> None:
        first = index * _TOKENS
        shifted = [load(window.at[pl.ds(first + i, _TOKENS)], WIDE_ROWS) for i in range(TAPS)]
        x = _activate(shape, shifted, taps, bias, part)
        real = plgpu.broadcasted_iota(jnp.int32, x.shape, 0, layout=WIDE_ROWS) < length - first
        x = jnp.where(real, x, 0.0).astype(mixed.dtype)
        mixed[pl.ds(run * CHUNK + first, _TOKENS), channels] = x


def _owner(shape: Recurrence, channel: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether these channels are a query (0), key (1) or values (2), and a unit that reads them."""
    queries, keys, values = shape.channel_starts
    group = 1 if shape.tiled_heads else shape.values // TILE // shape.key_heads
    part, unit = jnp.int32(2), lax.div(channel - values, TILE)
    for index, start in enumerate((queries, keys)):
        inside = (channel >= start) & (channel < start + shape.key_heads * TILE)
        part = jnp.where(inside, index, part)
        unit = jnp.where(inside, lax.div(channel - start, TILE) * group, unit)
    return part, unit


def _activate(
    shape: Recurrence,
    shifted: list[jax.Array],
    taps: list[jax.Array],
    bias: jax.Array | None,
    part: jax.Array,
) -> jax.Array:
    terms = (x * down_columns(tap, x, WIDE_ROWS) for x, tap in zip(shifted, taps, strict=True))
    x = functools.reduce(jnp.add, terms)
    x = blocks.silu(x if bias is None else x + down_columns(bias, x, WIDE_ROWS))
    if not shape.delta:
        return x
    scale = lax.rsqrt((x * x).sum(axis=1) + UNIT_EPS) * jnp.where(part == 0, TILE**-0.5, 1.0)
    return x * along_rows(blocks.either(part == 2, 1.0, scale), x, WIDE_ROWS)
