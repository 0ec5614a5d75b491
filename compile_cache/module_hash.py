"""Hashes what a lowered module computes, and nothing about where or when it was traced."""

import functools
import hashlib
import re
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir

from compile_cache.kernels import kernel_calls, settings_of

# MLIR prints a quote inside a string as \22, so [^"] spans any string.
_SYMBOL = re.compile(r'@(?:"([^"]*)"|([\w.$-]+))')
_KERNEL_PAYLOAD = re.compile(r'\b(?:kernel_hash|module) = "[^"]*"')
_KERNEL_COUNTER = re.compile(r'mosaic_gpu\.dump_basename = "[^"]*"')

_kernel_hashes: dict[bytes, str] = {}  # By Mosaic's own hash, which covers the file paths too.


def module_hash(lowered: jax.stages.Lowered) -> str:
    """A call counts by its callee's content. Function names, and whether two equal functions were
    merged into one, depend on what the process happened to trace before.
    """
    module: Any = lowered.compiler_ir("stablehlo")
    symbols = {op.attributes["sym_name"].value: op.operation for op in module.body.operations}

    @functools.cache
    def hash_symbol(name: str) -> str:
        def resolve(match: re.Match[str]) -> str:
            other = match[1] or match[2]
            if other == name:
                return "@"
            return f"@{hash_symbol(other)}" if other in symbols else match[0]

        text = symbols[name].get_asm(enable_debug_info=False, use_local_scope=True)
        if kernels := list(map(_kernel, kernel_calls(symbols[name]))):
            text = _KERNEL_PAYLOAD.sub("", text)
        return _sha256(_SYMBOL.sub(resolve, text), *kernels)

    # JAX 0.12 keeps large constants out of the module, and passes them as hidden arguments.
    constants = [np.asarray(value) for value in getattr(lowered._lowering, "const_args", ())]
    return _sha256(hash_symbol("main"), *(constant.tobytes() for constant in constants))


def _kernel(call: Any) -> str:
    """A Mosaic GPU kernel is bytecode with file paths inside, so it is printed without them."""
    settings, context = settings_of(call), call.context
    if (name := settings["kernel_hash"]) not in _kernel_hashes:
        allowed, context.allow_unregistered_dialects = context.allow_unregistered_dialects, True
        try:
            kernel: Any = ir.Module.parse(settings["module"], context)
            text = kernel.operation.get_asm(enable_debug_info=False)
        finally:
            context.allow_unregistered_dialects = allowed
        _kernel_hashes[name] = _sha256(_KERNEL_COUNTER.sub("", text))
    return _kernel_hashes[name]


def _sha256(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode() if isinstance(part, str) else part)
    return digest.hexdigest()
