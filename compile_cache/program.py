"""What is compiled, and how an executable becomes bytes and back."""

import pickle
import re
import threading
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
from jax._src import pjit  # noqa: TID251
from jax._src.interpreters import pxla  # noqa: TID251
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding, Sharding

from compile_cache.environment import host_instructions
from compile_cache.errors import CacheError, one_line
from compile_cache.kernels import kernels_compiled

# Tracing holds the interpreter lock anyway. Taking turns lets the first program reach the
# compiler early, and lets the others reuse the inner functions that it traced.
_tracing = threading.RLock()


@dataclass(frozen=True, eq=False)
class Program:
    """A function with abstract arguments. `fn` itself is never inspected for the key.

    So all that `fn` closes over must be in `static`, and all the code it traces in `sources`.
    """

    name: str
    fn: Callable[..., Any]
    args: tuple[Any, ...]  # Pytrees of jax.ShapeDtypeStruct.
    static: object  # Nested dataclasses, tuples, mappings and scalars.
    sources: tuple[Path, ...]  # Files, or folders whose .py and .json files all count.
    donate_argnums: tuple[int, ...] = ()
    out_shardings: Any = None
    compiler_options: Mapping[str, Any] = field(default_factory=dict)

    def devices(self) -> list[Any]:
        """The devices that the shardings name, in mesh order, or else JAX's default device."""
        for leaf in jax.tree.leaves((self.args, self.out_shardings)):
            sharding = getattr(leaf, "sharding", leaf)
            if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
                return list(sharding.mesh.devices.flat)
            if isinstance(sharding, Sharding) and sharding.num_devices == 1:
                return list(sharding.device_set)
        default = jax.config.values["jax_default_device"]
        return (
            [default] if isinstance(default, jax.Device) else jax.local_devices(None, default)[:1]
        )

    def lower(self) -> jax.stages.Lowered:
        # JAX remembers traces by function, so a new function is really traced again.
        def call(*args: Any) -> Any:
            return self.fn(*args)

        call.__name__ = re.sub(r"\W", "_", self.name)
        if jax.config.values["jax_compilation_cache_dir"]:
            # An executable that JAX's own cache loaded does not survive being serialised again.
            # That cache cannot be turned off for one call, but a new name always misses it.
            call.__name__ += f"_{uuid.uuid4().hex}"
        placement = {} if self.out_shardings is None else {"out_shardings": self.out_shardings}
        jitted = jax.jit(call, donate_argnums=self.donate_argnums, keep_unused=True, **placement)
        with _tracing:
            traced = jitted.trace(*self.args)
            lowered = traced.lower()
        # Since jax 0.11, these weak caches hold their own keys, and so would keep the module and
        # its executable for good: 250 MB for one step of a large model.
        if jax.__version_info__ >= (0, 11):
            caches: Any = (pjit._pjit_lower, pxla._dce_jaxpr, pxla._cached_lowering_to_hlo)
            for cache in caches:
                cache.evict_weakref(traced.jaxpr)
        return lowered

    def compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        devices = self.devices()
        own = next(one for one in devices if one.process_index == one.client.process_index())
        with kernels_compiled(lowered, own, self.compiler_options):
            return lowered.compile(dict(self.compiler_options) or None)

    def serialize(self, compiled: jax.stages.Compiled) -> bytes:
        # A GPU's kernels come with launchers for this very CPU, unless the GPU is not here.
        is_here = self.devices()[0].client.runtime_type != "compile_only_runtime"
        needs = host_instructions() if is_here else frozenset()
        try:
            executable, _, out_tree = serialize_executable.serialize(compiled)
            return pickle.dumps((executable, out_tree, needs))
        except Exception as error:  # Host callbacks and local pytree classes, among others.
            raise CacheError(f"it cannot be serialised: {one_line(error)}") from error

    def load(self, payload: bytes | memoryview) -> jax.stages.Compiled:
        executable, out_tree, needs = pickle.loads(payload)
        if lacking := needs - host_instructions():
            raise CacheError(f"it was compiled on a CPU with {min(lacking)}, which this one lacks")
        devices = self.devices()
        return serialize_executable.deserialize_and_load(
            executable,
            jax.tree.structure((self.args, {})),
            out_tree,
            backend=devices[0].client,
            execution_devices=devices,
        )
