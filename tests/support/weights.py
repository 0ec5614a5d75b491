"""Random weights in any format."""

import functools

import jax

from pallas_kernels import Experts, pack, random_encoded, repack
from pallas_kernels.formats.encodings import FLOATS

encoded = jax.jit(random_encoded, static_argnums=(1, 2))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def random_weight(seed, shape, format, target):
    arrays = random_encoded(jax.random.key(seed, impl="rbg"), format, shape)
    return pack(*arrays, format, target) if format in FLOATS else repack(format, arrays, shape)


def weight_type(shape, format, target):
    return random_weight.eval_shape(0, shape, format, target)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def random_experts(seed, count, shape, format, target):
    seeds = seed * count + jax.numpy.arange(count)
    return Experts(jax.lax.map(lambda s: random_weight(s, shape, format, target), seeds))
