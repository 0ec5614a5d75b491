"""The Mosaic GPU residual addition and RMS norm.

A row's squares are summed piece by piece. A block takes a row, but with few rows a cluster does:
one processor would spend longer on loading it. That changes no bit.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.lowering import inline
from pallas_kernels.mosaic import Ref
from pallas_kernels.partials import Mixture, Partials
from pallas_kernels.target import Target

_THREADS = 128
_FEW_ROWS, _MOST_PIECES = 16, 8
_Load = Callable[[Ref], jax.Array]


def add_norm(
    residual: jax.Array,
    partials: Partials,
    scale: jax.Array,
    eps: float,
    dtype: str,
    target: Target,
) -> tuple[jax.Array, jax.Array]:
    rows, size = residual.shape
    padded = round_up(size, _THREADS)
    vector = _vector(padded)
    pieces = _pieces(padded // (_THREADS * vector)) if target.is_hopper else 1
    blocks, width = pieces if rows <= _FEW_ROWS and not target.interpret else 1, padded // pieces
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=vector)

    def load(own: Any, ref: Ref) -> jax.Array:
        return plgpu.load(ref.at[own], layout=layout, optimized=False)

    def body(x_ref: Ref, partials_ref: Ref, scale_ref: Ref, *refs: Ref) -> None:
        (sum_ref, out_ref, gathered, arrived), row = refs, lax.axis_index("row")
        indices = [lax.axis_index("piece")] if blocks > 1 else range(pieces)
        spans = [pl.ds(index * width, width) for index in indices]
        early = [load(own, scale_ref) for own in spans if padded == size]  # Else it is no argument.
        if blocks > 1:
            inline.expect_from_cluster(arrived, blocks)
        mosaic.wait_for_earlier_kernels(target, brief=True)
        weights = early or [load(own, scale_ref) for own in spans]
        xs = [_total(x_ref, partials_ref, row, functools.partial(load, own)) for own in spans]
        squares = [(x * x).sum() for x in xs]
        if blocks > 1:
            inline.gather_in_cluster(gathered, arrived, squares[0])
            squares = [gathered[index] for index in range(pieces)]
        factor = lax.rsqrt(functools.reduce(jnp.add, squares) * (1 / size) + eps)
        for own, x, weight in zip(spans, xs, weights, strict=True):
            sum_ref[row, own], out_ref[row, own] = x, (x * factor * weight).astype(dtype)

    cluster: Any = {"cluster": (blocks,), "cluster_names": ("piece",)} if blocks > 1 else {}
    barrier = plgpu.SMEM((2,), jnp.uint32) if blocks > 1 else None
    run = mosaic.kernel(
        body,
        "add_norm",
        target,
        {"row": rows},
        out_type=[jax.ShapeDtypeStruct((rows, padded), t) for t in (residual.dtype, dtype)],
        scratch_types=[plgpu.SMEM((pieces,), jnp.float32), barrier],
        **cluster,
    )
    residual, normed = run(*(_padded(x, padded) for x in (residual, partials, scale)))
    return residual[:, :size], normed[:, :size]


def add_up(partials: Partials, shape: tuple[int, ...], dtype: str, target: Target) -> jax.Array:
    """A block takes a row, or with few rows a piece of one."""
    (rows, size), padded = shape, round_up(shape[1], _THREADS)
    width = _THREADS if rows <= _FEW_ROWS else padded
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=_vector(width))

    def body(partials_ref: Ref, out_ref: Ref) -> None:
        row, own = lax.axis_index("row"), pl.ds(lax.axis_index("piece") * width, width)

        def load(ref: Ref) -> jax.Array:
            return plgpu.load(ref.at[own], layout=layout, optimized=False)

        mosaic.wait_for_earlier_kernels(target, brief=True)
        terms = _terms(partials_ref, row, load)
        out_ref[row, own] = functools.reduce(jnp.add, terms).astype(dtype)

    out_type = jax.ShapeDtypeStruct((rows, padded), dtype)
    grid = {"row": rows, "piece": padded // width}
    run = mosaic.kernel(body, "add_up", target, grid, out_type=out_type)
    return run(_padded(partials, padded))[:, :size]


def _vector(size: int) -> int:
    return next(width for width in (4, 2, 1) if size % (_THREADS * width) == 0)


def _pieces(vectors: int) -> int:
    """For a row of which a lone block's threads would each hold so many vectors."""
    return next(count for count in range(_MOST_PIECES, 0, -1) if vectors % count == 0)


def _total(residual: Ref, partials: Ref, row: jax.Array, load: _Load) -> jax.Array:
    return functools.reduce(jnp.add, _terms(partials, row, load), load(residual.at[row]))


def _padded(x: Partials, size: int) -> Partials:
    if isinstance(x, tuple):
        return tuple(_padded(part, size) for part in x)
    if isinstance(x, Mixture):
        shared = None if x.shared is None else pad_to(x.shared, size)
        return dataclasses.replace(x, results=pad_to(x.results, size), shared=shared)
    return pad_to(x, size)


def _terms(refs: Ref, row: jax.Array | int, load: _Load) -> Iterator[jax.Array]:
    """From partials that have refs in place of their arrays."""
    if isinstance(refs, tuple):
        yield from (term for part in refs for term in _terms(part, row, load))
    elif isinstance(refs, Mixture):
        yield _mixed(refs, row, load)
    else:
        yield from (load(refs.at[split, row]) for split in range(refs.shape[0]))


def _mixed(refs: Mixture, row: jax.Array | int, load: _Load) -> jax.Array:
    token = jnp.minimum(row, refs.shares.shape[0] - 1)
    places = (
        refs.lone_place(rank) if refs.places is None else refs.places[token, rank]
        for rank in range(refs.chosen)
    )
    terms = [functools.reduce(jnp.add, _terms(refs.results, place, load)) for place in places]
    if refs.shared is not None:
        terms.append(functools.reduce(jnp.add, _terms(refs.shared, token, load)))
    mixed = functools.reduce(jnp.add, (x * refs.shares[token, i] for i, x in enumerate(terms)))
    return jnp.where(jnp.broadcast_to(row == token, mixed.shape), mixed, 0.0)
