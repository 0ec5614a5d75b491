"""A mixture of experts, with an optional shared expert and an optional latent projection."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

import pallas_kernels as ops
from jaxinfer.layers.batch import Batch, Compute
from jaxinfer.layers.linear import Linear, with_places
from jaxinfer.layers.mlp import Mlp
from jaxinfer.layers.orders import weight_and_order
from jaxinfer.layers.shapes import MlpShape, MoeShape
from jaxinfer.layers.spec import Provider, WeightSpec
from jaxinfer.layers.split import ONE, Split
from pallas_kernels.matmul import fp8


class Moe(nnx.Module):
    def __init__(
        self, provide: Provider, name: str, hidden: int, shape: MoeShape, split: Split = ONE
    ) -> None:
        count, width = shape.experts, shape.latent_size or hidden
        owned, inner = split.experts(count), split.expert_width(shape.size)
        assert not (shape.shared_gate and shape.latent_size), "their results are added as one"
        specs: list[WeightSpec] = []

        def experts(part: str, outputs: int, inputs: int, **shards: Any) -> tuple[Any, Any]:
            source = (f"{name}.experts.{part}_proj.weight", (count * outputs, inputs))
            spec = WeightSpec((source,), experts=count, owned=owned, **shards)
            specs.append(spec)
            return weight_and_order(provide(spec))

        def biases(part: str, outputs: int) -> nnx.Param | None:
            """Every rank holds them all, since they are small."""
            source = (f"{name}.experts.{part}_proj.bias", (count * outputs,))
            return (
                nnx.Param(provide(WeightSpec((source,), typical=(0, 0.1)))) if shape.glu else None
            )

        def latent(part: str, outputs: int, inputs: int) -> Linear | None:
            sizes = {f"{name}.{part}_latent_proj": outputs}
            return Linear(provide, sizes, inputs) if shape.latent_size else None

        # The shared expert's gate rides along as the router's last output.
        scores = {f"{name}.gate": count} | (
            {f"{name}.shared_expert_gate": 1} if shape.shared_gate else {}
        )
        bias = WeightSpec(((f"{name}.gate.bias", (count,)),), typical=(0.0, 0.01))
        shared = MlpShape(shape.shared_size, shape.gated)
        self.shape, self.split = shape, split
        self.router = Linear(provide, scores, hidden, bool(shape.glu), unquantised=tuple(scores))
        self.bias = nnx.Param(provide(bias)) if shape.choice_bias else None
        self.narrow = latent("fc1", width, hidden)
        self.gate = experts("gate", shape.size, width, rows=(inner,))[0] if shape.gated else None
        self.up, self.order = experts("up", shape.size, width, rows=(inner,))
        self.down = experts("down", width, shape.size, columns=inner)[0]
        self.keeps_blocks = all(spec.keeps_blocks(*fp8.BLOCK) for spec in specs)
        self.gate_bias, self.up_bias = biases("gate", shape.size), biases("up", shape.size)
        self.down_bias = biases("down", width)
        self.widen = latent("fc2", hidden, width)
        self.shared = (
            Mlp(provide, f"{name}.shared_expert", hidden, shared, split) if shared.size else None
        )

    def __call__(self, x: jax.Array, batch: Batch) -> ops.Partials:
        """[M, hidden] -> [M, hidden]"""
        shape, compute = self.shape, batch.compute
        gated = self.shared is not None and shape.shared_gate
        settings = (shape.scoring, shape.normalise, shape.scale, gated)
        routing = ops.Routing(shape.experts, shape.chosen, *settings)
        how: Any = {"routing": routing, "tokens": batch.tokens.size, "target": compute.target}
        bias, after = None if self.bias is None else self.bias.get_value(), None
        if self.shared is not None and self._routes_beside(self.shared, compute):
            router = self.router.weight.get_value()
            narrow = self.narrow and self.narrow.weight.get_value()
            first = tuple(
                one.weight.get_value() for one in (self.shared.gate, self.shared.up) if one
            )
            if batch.tokens.size == 1 and self._mixes_alone(self.shared, routing, compute):
                both = (*first, self.shared.down.weight.get_value()), self._experts()
                return ops.mix_alone(x, router, *both, routing=routing, target=compute.target)
            ids, shares, inner, *latent = ops.route_beside(x, router, first, bias, narrow, **how)
            x = latent[0] if latent else x
            shared = after = self.shared.down(inner, compute)
        else:
            # The shared expert runs first, so that nothing comes between the others' products.
            x, shared = lax.optimization_barrier((x, self.shared and self.shared(x, batch)))
            ids, shares = ops.route(self.router(x, compute, spare_columns=True), bias, **how)
            x = x if self.narrow is None else ops.total(self.narrow(x, compute)).astype(x.dtype)
        routed = self._routed(x, ids, shares, shared if gated else None, after, compute)
        return routed if gated or shared is None else (routed, shared)

    def _routes_beside(self, shared: Mlp, compute: Compute) -> bool:
        """Whether all that reads the layer's input can be multiplied as one."""
        layers = filter(None, (self.router, shared.gate, shared.up, self.narrow))
        sizes = self.shape.shared_size, self.shape.latent_size
        able = ops.can_route_beside(compute.target, *sizes) and self.split == ONE
        return able and not compute.prefill and all(layer.is_plain for layer in layers)

    def _mixes_alone(self, shared: Mlp, routing: ops.Routing, compute: Compute) -> bool:
        extras = (self.bias, self.order, self.shape.glu)
        downs = self.down.get_value(), shared.down.weight.get_value()
        is_plain = (
            self.shape.gated and shared.down.is_plain and all(extra is None for extra in extras)
        )
        return is_plain and ops.can_mix_alone(compute.target, routing, *downs)

    def _experts(self) -> tuple[Any, ...]:
        return tuple(x.get_value() for x in (self.gate, self.up, self.down) if x is not None)

    def _routed(
        self,
        x: jax.Array,
        ids: jax.Array,
        shares: jax.Array,
        shared: jax.Array | None,
        after: jax.Array | None,
        compute: Compute,
    ) -> ops.Partials:
        (down, places), sets = with_places(self.down.get_value()), self.split.ep
        if sets > 1:
            owner, ids = jnp.divmod(ids, down.count)
            ids = jnp.where(owner == self.split.rank() // self.split.tp, ids, -1)
        mixed = ops.mix_experts(
            x,
            ids,
            shares,
            self._experts()[:-1],
            down,
            places,
            self._glu(),
            shared=shared,
            after=after,
            orders=None if self.order is None else self.order.of_experts(),
            sets=sets,
            target=compute.target,
            prefill=compute.prefill,
            fp8_rows=compute.fp8_rows if self.keeps_blocks or compute.fp8_rows == "token" else None,
        )
        if self.widen is None:
            return mixed
        return self.widen(ops.add_up(mixed, dtype=compute.dtype, target=compute.target), compute)

    def _glu(self) -> ops.BiasedGlu | None:
        """With this rank's biases. Of the ranks that share an expert, only one adds down's."""
        if (glu := self.shape.glu) is None:
            return None
        shape, split, vectors = (
            self.shape,
            self.split,
            (self.gate_bias, self.up_bias, self.down_bias),
        )
        gate, up, down = (
            x.get_value().reshape(shape.experts, -1) for x in vectors if x is not None
        )
        if split.ranks > 1:
            owned, inner = split.experts(shape.experts), split.expert_width(shape.size)
            gate, up = (split.own(split.own(x, owned), inner, axis=1) for x in (gate, up))
            down = jnp.where(split.rank() % split.tp, 0, split.own(down, owned))
        return ops.BiasedGlu(gate, up, down, glu.sharpness, glu.limit)
