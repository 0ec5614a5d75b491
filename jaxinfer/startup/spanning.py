"""Refuses a mesh that does not match the processes."""

import os

from jaxinfer.errors import OptionError
from jaxinfer.hosts import Group
from jaxinfer.hosts.membership import VARIABLES
from jaxinfer.layers.shapes import MoeShape
from jaxinfer.mesh_shape import MeshShape, shapes_for
from jaxinfer.models.config import ModelConfig
from jaxinfer.options import Options


def check_span(options: Options, config: ModelConfig, group: Group | None) -> None:
    """Starts JAX, if there is anything to check."""
    devices = MeshShape.parse(options.mesh or "tp=1").devices
    if group is None and devices == 1:
        return
    import jax

    from jaxinfer.planning.device import find_device

    if group is not None:
        group.gather()  # As it starts, JAX waits only two minutes for the others.
    find_device(options.memory_fraction)
    if group is None:
        meant = jax.process_count() > 1 or os.environ.get(VARIABLES["coordinator"])
        if meant and devices > jax.local_device_count():
            raise OptionError(
                f"mesh={options.mesh!r} spans processes, which only the commands batch, serve and "
                "compile can do, with --coordinator"
            )
    elif jax.process_index() != group.id:  # A TPU's hosts are numbered by where they lie.
        raise OptionError(f"JAX numbers this process {jax.process_index()}; use that --process-id")
    elif devices != (count := jax.device_count()):
        experts = any(isinstance(block.mlp, MoeShape) for block in config.blocks)
        fitting = ", ".join(repr(str(shape)) for shape in shapes_for(count, experts))
        given = f"mesh={options.mesh!r} has {devices}" if options.mesh else "no mesh is set"
        raise OptionError(
            f"the mesh must use all {count} devices of the {group.size} processes, and {given}. "
            f"These fit: {fitting}"
        )
