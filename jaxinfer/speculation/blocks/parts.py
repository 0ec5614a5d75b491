"""Weights and products that the parts of a block drafter share."""

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as ops
from jaxinfer.layers.batch import Compute
from jaxinfer.layers.linear import Linear
from jaxinfer.layers.spec import Provider, WeightSpec


def flat(
    provide: Provider, name: str, size: int, typical: tuple[float, float] = (0.0, 0.1)
) -> nnx.Param:
    """A tensor that is too small to pack, as a float32 vector."""
    return nnx.Param(provide(WeightSpec(((name, (size,)),), typical=typical)))


def affine(provide: Provider, name: str, outputs: int, inputs: int) -> Linear:
    return Linear(provide, {name: outputs}, inputs, bias=True)


def padded_rows(x: jax.Array, compute: Compute) -> jax.Array:
    """[..., K] -> [M, K]"""
    rows = x.reshape(-1, x.shape[-1])
    return jnp.pad(rows, ((0, -len(rows) % compute.target.row_multiple), (0, 0)))


def apply(linear: Linear, x: jax.Array, compute: Compute) -> jax.Array:
    """[..., K] -> float32 [..., N]"""
    out = ops.total(linear(padded_rows(x.astype(compute.dtype), compute), compute))
    return out[: x.size // x.shape[-1]].reshape(*x.shape[:-1], -1)
