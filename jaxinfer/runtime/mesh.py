"""The device mesh, and the one table that maps logical axes onto it."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

MESH_AXES = ("dp", "tp")
_RULES: dict[str | None, str | None] = {
    "vocab": "tp",
    "heads": "tp",
    "mlp": "tp",
    "hidden": None,
    None: None,
}


def mesh_of_one(device: jax.Device) -> Mesh:
    return Mesh(np.array([[device]]), MESH_AXES)


def placed(
    like: jax.ShapeDtypeStruct, mesh: Mesh, axes: Sequence[str | None] = ()
) -> jax.ShapeDtypeStruct:
    """`like` on the mesh. `axes` names its leading axes; the others are replicated."""
    sharding = NamedSharding(mesh, PartitionSpec(*(_RULES[axis] for axis in axes)))
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)
