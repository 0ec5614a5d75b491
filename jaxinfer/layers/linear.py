"""Linear layers and embeddings, which work with weights of any format."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

import pallas_kernels as ops
from jaxinfer.layers.batch import Compute
from jaxinfer.layers.orders import weight_and_order
from jaxinfer.layers.partition import Partition, places_in
from jaxinfer.layers.spec import Provider, WeightSpec
from jaxinfer.layers.split import AXES, ONE, Split


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Widened:
    """A shard whose columns begin or end inside quantised blocks, widened to whole blocks."""

    weight: Any
    own: Partition = dataclasses.field(metadata={"static": True})
    held: Partition = dataclasses.field(metadata={"static": True})


def with_places(weight: Any) -> tuple[Any, jax.Array | None]:
    """The weight, and if it is widened, the `places` for `ops.spread`."""
    if not isinstance(weight, Widened):
        return weight, None
    return weight.weight, jnp.asarray(places_in(weight.own, weight.held))[lax.axis_index(AXES)]


class Linear(nnx.Module):
    """One matmul for several of a checkpoint's projections, with their outputs concatenated.

    Each rank holds either some `rows` of each projection, or some `columns`. With columns, the
    result is a partial sum, and the caller adds those across ranks.
    """

    def __init__(
        self,
        provide: Provider,
        outputs: Mapping[str, int],
        inputs: int,
        bias: bool = False,
        unquantised: tuple[str, ...] = (),
        *,
        rows: Sequence[Partition] = (),
        columns: Partition | None = None,
    ) -> None:
        weights = tuple((f"{name}.weight", (size, inputs)) for name, size in outputs.items())
        biases = tuple((f"{name}.bias", (size,)) for name, size in outputs.items())
        unquantised = tuple(f"{name}.weight" for name in unquantised)
        self.weight, self.order = weight_and_order(
            provide(WeightSpec(weights, (*rows,), columns, unquantised=unquantised))
        )
        if columns:
            rows = [Split(tp=columns.ranks).on_first(size) for size in outputs.values()]
        self.bias = (
            nnx.Param(provide(WeightSpec(biases, (*rows,), typical=(0.0, 0.1)))) if bias else None
        )

    @property
    def is_plain(self) -> bool:
        """Whether a call does nothing but multiply."""
        return self.bias is None and self.order is None

    def ordered(self, x: jax.Array) -> jax.Array:
        """The inputs in the order of the weight's columns."""
        return x if self.order is None else self.order(x)

    def __call__(self, x: jax.Array, compute: Compute, spare_columns: bool = False) -> jax.Array:
        """[M, K] -> float32 partial sums [S, M, N], or wider for a reader that ignores the rest."""
        weight, places = with_places(self.weight.get_value())
        partials = ops.matmul(
            ops.spread(self.ordered(x), places),
            weight,
            spare_columns=spare_columns and self.bias is None,
            **compute.for_matmul,
        )
        if self.bias is None:
            return partials
        return (ops.total(partials) + self.bias.get_value())[None]


class Table(Linear):
    """An embedding or a head, with a row for each token. As a head, it gives a rank's logits."""

    def __init__(
        self, provide: Provider, name: str, tokens: int, size: int, split: Split = ONE
    ) -> None:
        super().__init__(provide, {name: tokens}, size, rows=[split.width(tokens)])
        self.tokens, self.split = tokens, split

    def lookup(self, ids: jax.Array) -> jax.Array:
        """[M] -> float32 [M, K]"""
        weight = self.weight.get_value()
        if self.split.ranks == 1:
            return weight.rows(ids)
        rank, row = jnp.divmod(ids, weight.shape[0])
        own = jnp.where((rank == self.split.rank())[:, None], weight.rows(row), 0)
        return self.split.exact_add(own)
