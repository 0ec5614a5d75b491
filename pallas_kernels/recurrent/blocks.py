"""What the recurrent kernels share.

A unit is 128 neighbouring values: one head of the delta rule, or two of Mamba. A line is 128
numbers, one a thread.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import WGMMA, Ref
from pallas_kernels.recurrent.shapes import TILE, Recurrence, Runs

CHUNK = 64  # Tokens in a run of prefill.
LINE = plgpu.Layout.WG_STRIDED((TILE,), vec_size=1)
PER_COLUMN = WGMMA.reduce(0)


def load(ref: Ref, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def line(ref: Ref, *index: Any, start: Any = 0) -> jax.Array:
    return load(ref.at[*index, pl.ds(start, TILE)], LINE)


def along_rows(per_row: jax.Array, like: jax.Array, layout: Any = WGMMA) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, like.shape, [0]), layout)


def down_columns(per_column: jax.Array, like: jax.Array, layout: Any = WGMMA) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_column, like.shape, [1]), layout)


def either(condition: jax.Array, yes: Any, no: Any) -> jax.Array:
    """`jnp.where` for a scalar condition, which Mosaic does not broadcast by itself."""
    shape = jnp.broadcast_shapes(jnp.shape(yes), jnp.shape(no))
    return jnp.where(jnp.broadcast_to(condition, shape), yes, no)


def sigmoid(x: jax.Array) -> jax.Array:
    root = lax.rsqrt(1 + jnp.exp(-x))  # One instruction, where a division is a subroutine.
    return root * root


def silu(x: jax.Array) -> jax.Array:
    return x * sigmoid(x)


def softplus(x: jax.Array) -> jax.Array:
    small = jnp.exp(-jnp.abs(x))
    # Slow heads live far below zero, where 1 + small has lost the digits that matter.
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4))))
    return jnp.maximum(x, 0.0) + jnp.where(small < 1 / 32, series, jnp.log(1 + small))


def unit_channels(shape: Recurrence, unit: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The first channels of a unit's query, key and values."""
    group = shape.values // TILE // shape.key_heads
    key_head = lax.rem(unit, shape.key_heads) if shape.tiled_heads else lax.div(unit, group)
    queries, keys, values = shape.channel_starts
    return queries + key_head * TILE, keys + key_head * TILE, values + unit * TILE


def is_fresh(runs: Runs, run: jax.Array) -> jax.Array:
    return (runs.starts[run] == 0) | (runs.lengths[run] == 0)


def continues(runs: Runs, run: jax.Array) -> jax.Array:
    """Whether a chunk goes on from the one before it in this call."""
    same = runs.slots[jnp.maximum(run - 1, 0)] == runs.slots[run]
    return (run > 0) & same & ~is_fresh(runs, run)


def store_after(runs: Runs, run: jax.Array, store: Callable[[jax.Array], None]) -> None:
    """Calls `store` with each slot that takes the state after this chunk."""
    slot, real, last = runs.slots[run], runs.lengths[run] > 0, runs.slots.shape[0] - 1
    ends = (run == last) | ~continues(runs, jnp.minimum(run + 1, last))
    pl.when(real & ends)(lambda: store(slot))
    if runs.snapshots is not None:
        snapshot = runs.snapshots[run]
        pl.when(real & (snapshot >= 0))(lambda: store(snapshot))


def product(left: Any, right: Ref, start: jax.Array | None = None) -> jax.Array:
    """start + left @ right on the tensor cores, in float32."""
    if start is not None:
        return pl.run_state(lambda acc: plgpu.wgmma(acc, left, right))(plgpu.ACC.init(start))

    def multiply(acc: Ref) -> jax.Array:
        plgpu.wgmma(acc, left, right)
        return acc[...]

    return pl.run_scoped(multiply, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))
