"""Compiles a program's Mosaic GPU kernels ahead of it, so that their text stays out of it.

XLA inlines every layer, and holds several copies of a kernel's text for each call. That more than
doubles an executable, and the memory to compile or load it. But Mosaic compiles a kernel once in a
process, and then finds it by its hash without reading the text. Executables store the machine code.
"""

import contextlib
import functools
import threading
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_TARGET, _CONFIG = "mosaic_gpu_v2", "mhlo.backend_config"
_THREADS = 4  # XLA would compile a program's kernels one after another.

_compiled: set[bytes] = set()  # The hashes of those that Mosaic has.
_compiling: dict[bytes, threading.Lock] = {}  # Two programs may need one kernel at the same time.


def kernel_calls(operation: Any) -> list[Any]:
    found = []

    def visit(op: Any) -> Any:
        is_custom = op.name == "stablehlo.custom_call"
        if is_custom and op.attributes["call_target_name"].value == _TARGET:
            found.append(op)
        return ir.WalkResult.ADVANCE

    operation.walk(visit)
    return found


def settings_of(call: Any) -> dict[str, Any]:
    """Its `module` is the kernel's text, which is MLIR bytecode."""
    return {
        one.name: one.attr.value_bytes if isinstance(one.attr, ir.StringAttr) else one.attr.value
        for one in call.attributes[_CONFIG]
    }


@contextlib.contextmanager
def kernels_compiled(
    lowered: jax.stages.Lowered, device: jax.Device, options: Mapping[str, Any]
) -> Iterator[None]:
    """Inside, `lowered` only names its kernels."""
    module: Any = lowered.compiler_ir("stablehlo")
    kernels = {one["kernel_hash"]: one for one in map(settings_of, kernel_calls(module.operation))}
    new = [settings for name, settings in kernels.items() if name not in _compiled]
    with ThreadPoolExecutor(_THREADS, "compile-kernel") as threads:
        compile_one = functools.partial(_compile, device, options)
        try:
            results = threads.map(compile_one, new)
        except RuntimeError:  # Once the main thread has returned, a pool takes no work.
            results = map(compile_one, new)
        list(results)
    with kernels_named(lowered):
        yield


@contextlib.contextmanager
def kernels_named(lowered: jax.stages.Lowered) -> Iterator[None]:
    """Inside, each call of a kernel has its hash, but not its text."""
    module: Any = lowered.compiler_ir("stablehlo")
    calls = [(call, call.attributes[_CONFIG]) for call in kernel_calls(module.operation)]
    try:
        for call, config in calls:
            fields = {one.name: one.attr for one in config}
            fields["module"] = ir.StringAttr.get("", module.context)
            call.attributes[_CONFIG] = ir.DictAttr.get(fields, module.context)
        yield
    finally:
        for call, config in calls:
            call.attributes[_CONFIG] = config


def _compile(device: jax.Device, options: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """In a program that calls it with no operands, and never runs."""

    def kernel() -> Any:
        return jax.ffi.ffi_call(_TARGET, jax.ShapeDtypeStruct((1,), np.int32))(**settings)

    # JAX's own cache, if it is on, might give a launcher that was compiled for another CPU.
    kernel.__name__ += f"_{uuid.uuid4().hex}"
    placement = NamedSharding(Mesh(np.array([device]), ("device",)), PartitionSpec())
    name = settings["kernel_hash"]
    with _compiling.setdefault(name, threading.Lock()):
        if name not in _compiled:
            jax.jit(kernel, out_shardings=placement).lower().compile(dict(options) or None)
            _compiled.add(name)
