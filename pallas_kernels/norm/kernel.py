"""The Mosaic GPU residual addition and RMS norm: a block a row."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.mosaic import Ref
from pallas_kernels.partials import Mixture, Partials
from pallas_kernels.target import Target

_THREADS = 128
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
    vector = next(width for width in (4, 2, 1) if padded % (_THREADS * width) == 0)
    layout = plgpu.Layout.WG_STRIDED((padded,), vec_size=vector)
    load = functools.partial(plgpu.load, layout=layout, optimized=False)

    def body(x_ref: Ref, partials_ref: Ref, scale_ref: Ref, sum_ref: Ref, out_ref: Ref) -> None:
        row = lax.axis_index("row")
        early = load(scale_ref) if padded == size else None  # A padded one is no argument.
        mosaic.wait_for_earlier_kernels(target)
        weight = load(scale_ref) if early is None else early
        x = functools.reduce(jnp.add, _terms(partials_ref, row, load), load(x_ref.at[row]))
        sum_ref[row] = x
        out_ref[row] = (x * lax.rsqrt((x * x).sum() * (1 / size) + eps) * weight).astype(dtype)

    out_type = [jax.ShapeDtypeStruct((rows, padded), t) for t in (residual.dtype, dtype)]
    run = mosaic.kernel(body, "add_norm", target, {"row": rows}, out_type=out_type)
    residual, normed = run(*(_padded(x, padded) for x in (residual, partials, scale)))
    return residual[:, :size], normed[:, :size]


def _padded(x: Partials, size: int) -> Partials:
    if isinstance(x, tuple):
        return tuple(_padded(part, size) for part in x)
    if isinstance(x, Mixture):
        shared = None if x.shared is None else pad_to(x.shared, size)
        return dataclasses.replace(x, results=pad_to(x.results, size), shared=shared)
    return pad_to(x, size)


def _terms(refs: Ref, row: jax.Array, load: _Load) -> Iterator[jax.Array]:
    """From partials that have refs in place of their arrays."""
    if isinstance(refs, tuple):
        yield from (term for part in refs for term in _terms(part, row, load))
    elif isinstance(refs, Mixture):
        yield _mixed(refs, row, load)
    else:
        yield from (load(refs.at[split, row]) for split in range(refs.shape[0]))


def _mixed(refs: Mixture, row: jax.Array, load: _Load) -> jax.Array:
    token = jnp.minimum(row, refs.shares.shape[0] - 1)
    places = (
        refs.lone_place(rank) if refs.places is None else refs.places[token, rank]
        for rank in range(refs.chosen)
    )
    terms = [load(refs.results.at[place]) for place in places]
    if refs.shared is not None:
        terms.append(functools.reduce(jnp.add, _terms(refs.shared, token, load)))
    mixed = functools.reduce(jnp.add, (x * refs.shares[token, i] for i, x in enumerate(terms)))
    return jnp.where(jnp.broadcast_to(row == token, mixed.shape), mixed, 0.0)
