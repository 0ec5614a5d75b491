"""Grouped-query attention over the page pool."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
from flax import nnx

import pallas_kernels as ops
from jaxinfer.layers.batch import Batch, Capacity, Compute
from jaxinfer.layers.linear import Linear
from jaxinfer.layers.spec import Provider, WeightSpec


@dataclass(frozen=True)
class AttentionShape:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool
    norm_eps: float


class Placement(NamedTuple):
    """What every attention layer derives from the positions, computed once a step."""

    rotation: jax.Array  # float32 [M, D]
    places: jax.Array  # int32 [B, W]


class Attention(nnx.Module):
    state_axes = (None, "heads")

    def __init__(self, provide: Provider, name: str, shape: AttentionShape) -> None:
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        qkv = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        out = {f"{name}.o_proj": shape.hidden}
        norms = tuple((f"{name}.{part}_norm.weight", (shape.head_dim,)) for part in "qk")
        self.shape = shape
        self.qkv = Linear(provide, qkv, shape.hidden, ("heads", "hidden"), shape.qkv_bias)
        self.norms = nnx.Param(provide(WeightSpec(norms, (None,)))) if shape.qk_norm else None
        self.out = Linear(provide, out, queries, ("hidden", "heads"), shape.output_bias)

    def state_type(self, capacity: Capacity, compute: Compute) -> jax.ShapeDtypeStruct:
        kv_heads, head_dim = self.shape.kv_heads, self.shape.head_dim
        return ops.pool_type(capacity.pages, kv_heads, head_dim, compute.dtype, compute.backend)

    def __call__(
        self, x: jax.Array, pool: jax.Array, batch: Batch, placement: Placement
    ) -> tuple[jax.Array, jax.Array]:
        """[M, hidden] -> float32 partial sums [S, M, hidden], and the pool with these tokens."""
        compute = batch.compute
        queries, pool = ops.rope_store(
            self.qkv(x, compute),
            None if self.norms is None else self.norms.get_value().reshape(2, -1),
            placement.rotation,
            pool,
            placement.places,
            eps=self.shape.norm_eps,
            dtype=compute.dtype,
            backend=compute.backend,
            prefill=compute.prefill,
        )
        attended = ops.paged_attention(
            queries,
            pool,
            batch.table,
            batch.starts,
            heads=self.shape.heads,
            width=batch.tokens.shape[1],
            backend=compute.backend,
            prefill=compute.prefill,
        )
        return self.out(attended, compute), pool
