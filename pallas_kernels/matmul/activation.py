"""silu(gate) * up, for a gate and an up that were multiplied as one wide matrix."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.matmul.block import gated, squared
from pallas_kernels.mosaic import WIDE_ROWS, Ref
from pallas_kernels.target import Target
from pallas_kernels.weights import ALIGN

ROWS = 8  # Of a tile.
# What makes a result, and from how many products that lie side by side.
FINISHES: dict[str, tuple[Callable[..., jax.Array], int]] = {
    "gated": (gated, 2),
    "squared": (squared, 1),
    "plain": (lambda x: x, 1),
}


def activate(partials: jax.Array, size: int, target: Target) -> jax.Array:
    """float32 [S, M, 2 * size or more] -> bfloat16 [M, size or more]"""
    rows, width = partials.shape[1], round_up(size, ALIGN)
    if width > size:
        halves = jnp.split(partials[..., : 2 * size], 2, axis=-1)
        partials = jnp.concatenate([pad_to(half, width) for half in halves], axis=-1)

    def body(partials_ref: Ref, out_ref: Ref) -> None:
        mosaic.wait_for_earlier_kernels(target, brief=True)
        activate_tile(partials_ref, out_ref, lax.axis_index("tile"))

    out = jax.ShapeDtypeStruct((round_up(rows, ROWS), width), jnp.bfloat16)
    run = mosaic.kernel(body, "activation", target, {"tile": tiles_of(out)}, out_type=out)
    return run(pad_to(partials, out.shape[0], partials.shape[2]))[:rows]


def tiles_of(out: jax.ShapeDtypeStruct) -> int:
    return out.size // (ROWS * ALIGN)


def activate_tile(partials_ref: Ref, out_ref: Ref, tile: jax.Array, kind: str = "gated") -> None:
    width, (finish, count) = out_ref.shape[1], FINISHES[kind]
    rows = pl.ds(lax.div(tile, width // ALIGN) * ROWS, ROWS)
    first = lax.rem(tile, width // ALIGN) * ALIGN

    def total(start: jax.Array) -> jax.Array:
        parts = (
            partials_ref.at[i, rows, pl.ds(start, ALIGN)] for i in range(partials_ref.shape[0])
        )
        loaded = (plgpu.load(part, layout=WIDE_ROWS, optimized=False) for part in parts)
        return functools.reduce(jnp.add, loaded)

    inner = finish(*(total(index * width + first) for index in range(count)))
    out_ref[rows, pl.ds(first, ALIGN)] = inner.astype(out_ref.dtype)
