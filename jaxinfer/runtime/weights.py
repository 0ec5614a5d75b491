"""A model's weights as the device holds them: described, packed, and flattened once."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxinfer.layers.spec import WeightSpec
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.dense import DenseModel
from jaxinfer.runtime.mesh import placed
from pallas_kernels import Backend, Weight, leading_axes, pack


@dataclass(frozen=True)
class WeightLayout:
    """Programs take the weights as flat leaves, in the order of `specs`."""

    config: ModelConfig
    format: str
    backend: Backend
    mesh: Mesh
    expand_to: str | None = None  # A dtype that holds the weights once `format` has rounded them.

    def pack(self, *parts: jax.Array) -> Weight:
        """One matrix's tensors, joined and in the form that the device keeps."""
        weight = pack(jnp.concatenate(parts), self.format, self.backend)
        if self.expand_to is None:
            return weight
        return pack(weight.dequantize(self.expand_to), self.expand_to, self.backend)

    @functools.cached_property
    def specs(self) -> tuple[WeightSpec, ...]:
        asked: list[WeightSpec] = []
        DenseModel(self.config, asked.append)
        return tuple(asked)

    @functools.cached_property
    def types(self) -> tuple[Any, ...]:
        """For each spec, its weight with shapes and shardings in place of arrays."""
        distinct = {(spec.shapes, spec.axes): spec for spec in self.specs}
        types = {key: self._type(spec) for key, spec in distinct.items()}
        return tuple(types[spec.shapes, spec.axes] for spec in self.specs)

    @functools.cached_property
    def leaves(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return tuple(jax.tree.leaves(self.types))

    def model(self, leaves: Sequence[Any]) -> DenseModel:
        weights = jax.tree.unflatten(jax.tree.structure(self.types), leaves)
        return DenseModel(self.config, dict(zip(self.specs, weights, strict=True)).__getitem__)

    def _type(self, spec: WeightSpec) -> Any:
        parts = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in spec.shapes]
        if not spec.is_matrix:
            vector = jax.ShapeDtypeStruct((sum(part.size for part in parts),), jnp.float32)
            return placed(vector, self.mesh, spec.axes)
        weight = jax.eval_shape(self.pack, *parts)
        axes = leading_axes(weight, *spec.axes)
        return jax.tree.map(lambda leaf: placed(leaf, self.mesh, axes), weight)


def tree_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
