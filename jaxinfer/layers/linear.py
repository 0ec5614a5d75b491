"""Projections and the gated MLP. None asks what format its weights have."""

from collections.abc import Mapping

import jax
from flax import nnx

import pallas_kernels as ops
from jaxinfer.layers.batch import Compute
from jaxinfer.layers.spec import Axis, Provider, WeightSpec


class Linear(nnx.Module):
    """One product for several of a checkpoint's projections, with their outputs side by side."""

    def __init__(
        self,
        provide: Provider,
        outputs: Mapping[str, int],
        inputs: int,
        axes: tuple[Axis, Axis],
        bias: bool = False,
    ) -> None:
        weights = tuple((f"{name}.weight", (size, inputs)) for name, size in outputs.items())
        biases = tuple((f"{name}.bias", (size,)) for name, size in outputs.items())
        self.weight = nnx.Param(provide(WeightSpec(weights, axes)))
        self.bias = nnx.Param(provide(WeightSpec(biases, axes[:1]))) if bias else None

    def __call__(self, x: jax.Array, compute: Compute) -> jax.Array:
        """[M, K] -> float32 partial sums [S, M, N]"""
        weight = self.weight.get_value()
        partials = ops.matmul(x, weight, backend=compute.backend, prefill=compute.prefill)
        if self.bias is None:
            return partials
        return (ops.total(partials) + self.bias.get_value())[None]

    def lookup(self, ids: jax.Array) -> jax.Array:
        """The weight as an embedding table: [M] -> float32 [M, K]"""
        return self.weight.get_value().rows(ids)


class GatedMLP(nnx.Module):
    def __init__(self, provide: Provider, name: str, hidden: int, size: int, bias: bool) -> None:
        self.gate = Linear(provide, {f"{name}.gate_proj": size}, hidden, ("mlp", "hidden"), bias)
        self.up = Linear(provide, {f"{name}.up_proj": size}, hidden, ("mlp", "hidden"), bias)
        self.down = Linear(provide, {f"{name}.down_proj": hidden}, size, ("hidden", "mlp"), bias)

    def __call__(self, x: jax.Array, compute: Compute) -> jax.Array:
        """[M, hidden] -> float32 partial sums [S, M, hidden]"""
        if self.gate.bias is None:
            gate, up = self.gate.weight.get_value(), self.up.weight.get_value()
            inner = ops.gated_matmul(x, gate, up, backend=compute.backend, prefill=compute.prefill)
        else:
            inner = jax.nn.silu(self.gate(x, compute)[0]) * self.up(x, compute)[0]
        return self.down(inner.astype(x.dtype), compute)
