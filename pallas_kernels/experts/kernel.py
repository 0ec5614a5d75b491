"""The Mosaic GPU kernels that place tokens in the experts' tiles."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.mosaic import Ref
from pallas_kernels.target import Target

_THREADS = 128


def first_choices(ids: jax.Array, rows: int, target: Target) -> tuple[jax.Array, jax.Array]:
    """For tokens that fit one tile: each tile's expert or -1, and where each of `ids` goes.

    Each of `ids` has a tile and a block. An expert takes the tile of the first that names it.
    """

    def body(ids_ref: Ref, owners_ref: Ref, places_ref: Ref) -> None:
        own = lax.axis_index("id")
        mosaic.wait_for_earlier_kernels(target, brief=True)
        every, expert = mosaic.load_padded(ids_ref), ids_ref[own]
        first = jnp.where(every == expert, mosaic.columns_of(every), own).min()
        owners_ref[own] = jnp.where(first == own, expert, -1)
        places_ref[own] = rows * first + lax.div(own, ids.shape[1])

    out_type = [jax.ShapeDtypeStruct((ids.size,), jnp.int32)] * 2
    run = mosaic.kernel(body, "first_choices", target, {"id": ids.size}, out_type=out_type)
    owners, places = run(ids.ravel())
    return owners, places.reshape(ids.shape)


def scatter(x: jax.Array, places: jax.Array, rows: int, target: Target) -> jax.Array:
    """[rows, K]. A place past the end takes nothing, and other rows are left unwritten."""
    (tokens, chosen), size = places.shape, round_up(x.shape[1], _THREADS)
    vector = next(width for width in (8, 4, 2, 1) if size % (_THREADS * width) == 0)
    layout = plgpu.Layout.WG_STRIDED((size,), vec_size=vector)

    def body(x_ref: Ref, places_ref: Ref, out_ref: Ref) -> None:
        token = lax.axis_index("token")
        mosaic.wait_for_earlier_kernels(target)
        row = plgpu.load(x_ref.at[token], layout=layout, optimized=False)

        def store(place: jax.Array) -> None:
            out_ref[place] = row

        for place in [places_ref[token, i] for i in range(chosen)]:
            pl.when(place < rows)(functools.partial(store, place))

    out_type = jax.ShapeDtypeStruct((rows, size), x.dtype)
    run = mosaic.kernel(body, "scatter_rows", target, {"token": tokens}, out_type=out_type)
    return run(pad_to(x, size), places)[:, : x.shape[1]]
