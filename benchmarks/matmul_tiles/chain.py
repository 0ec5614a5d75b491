"""Times one product in a chain over different random matrices, more than the L2 cache holds."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_kernels as ops
from jaxinfer.planning.device import target_of
from jaxinfer.runtime.profiling import gpu_kernels
from pallas_kernels.formats.encodings import ENCODINGS
from pallas_kernels.matmul.tiles import Product, Tiles

GPU = target_of(jax.devices()[0])
_COLD_BYTES = 500e6
_LINKS = 12
_PRODUCT = r"(experts_)?(matmul|gated|squared)_"
_AS_A_GRAPH = {"xla_enable_command_buffers_during_profiling": True}


class Chain:
    """A call's time runs from the end of the one before, so small kernels between them count."""

    def __init__(self, product: Product, residual: bool, turn: AbstractContextManager[Any]) -> None:
        size = product.outputs * product.inputs * len(product.weights) * max(1, product.experts)
        count = int(np.clip(np.ceil(_COLD_BYTES / (size * product.bits / 8)), 2, 96))
        make = jax.jit(random_weights, static_argnums=0).lower(product, 0).compile()
        with turn:
            self._weights = jax.block_until_ready([make(seed) for seed in range(count)])
        self._residual, self._links = residual, max(_LINKS, count)

    def compile(self, product: Product, tiles: Tiles) -> Callable[[], jax.Array]:
        """The program gives the whole of its last product."""

        def link(x: jax.Array, weights: tuple[Any, ...]) -> jax.Array:
            out = lax.optimization_barrier(_multiply(x, weights, product, tiles))
            if self._residual and not product.prefill:  # Its time grows with the splits.
                norm = functools.partial(ops.add_norm, eps=1e-6, dtype="bfloat16", target=GPU)
                out = norm(jnp.zeros(out.shape[1:]), out, jnp.ones(out.shape[2]))[1][None]
            wide = jnp.tile(ops.total(out), -(-x.shape[1] // out.shape[2]))
            return jnp.sin(wide[: len(x), : x.shape[1]] + 1).astype(x.dtype)

        def run(x: jax.Array, weights: list[tuple[Any, ...]]) -> jax.Array:
            *links, last = itertools.islice(itertools.cycle(weights), self._links)
            return ops.total(_multiply(functools.reduce(link, links, x), last, product, tiles))

        rows = product.rows * (1 if product.activate else max(1, product.experts))
        # More rows begin with those of fewer, so their results can be compared.
        x = np.random.default_rng(0).standard_normal((rows, product.inputs)).astype(jnp.bfloat16)
        compiled = jax.jit(run).lower(x, self._weights).compile(_AS_A_GRAPH)
        return functools.partial(compiled, x, self._weights)

    def microseconds(self, programs: Sequence[Callable[[], jax.Array]]) -> list[float]:
        """Each one's median call. They take turns, since a GPU's clock drifts."""
        turns = [*programs, *reversed(programs), *programs]
        kernels = gpu_kernels(lambda: [program().block_until_ready() for program in turns])
        ends = [end for _, end, name in kernels if re.match(_PRODUCT, name)]
        # A turn's first calls may find their weights cached.
        first, second, third = np.diff(np.reshape(ends, (3, len(programs), self._links)))[:, :, 2:]
        return (np.median(np.hstack([first, second[::-1], third]), axis=1) / 1e3).tolist()


@functools.partial(jax.jit, static_argnums=(2, 3))
def _multiply(x: jax.Array, weights: tuple[Any, ...], product: Product, tiles: Tiles) -> jax.Array:
    from pallas_kernels.matmul import kernel

    if not product.experts:
        return kernel.matmul(x, weights, GPU, product.prefill, tiles, product.activate)
    owners = jnp.arange(product.experts)
    arguments = (x, weights, owners, tiles.rows, product.activate, GPU, tiles)
    return kernel.grouped_matmul(*arguments, may_split=not product.activate)  # As for one token.


def random_weights(product: Product, seed: jax.Array) -> tuple[Any, ...]:
    seeds = itertools.count()

    def matrix(format: str, outputs: int) -> Any:
        return _random(16 * seed + next(seeds), format, (outputs, product.inputs), product.experts)

    stacks = (ops.stack([matrix(*part) for part in parts]) for parts in product.weights)
    return tuple(map(ops.Experts, stacks) if product.experts else stacks)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _random(seed: jax.Array, layout: str, shape: tuple[int, int], experts: int) -> Any:
    if experts:
        return lax.map(lambda i: _random(seed + i, layout, shape, 0), jnp.arange(experts))
    key = jax.random.key(seed, impl="rbg")
    if layout == "bfloat16":
        return ops.pack(*ops.random_encoded(key, layout, shape), layout, GPU)
    encoding = next(name for name, one in ENCODINGS.items() if one.layout == layout)
    return ops.repack(encoding, ops.random_encoded(key, encoding, shape), shape, GPU)
