"""Hashes what a lowered module computes, and nothing about where or when it was traced."""

import functools
import hashlib
import re
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir

# MLIR prints a quote inside a string as \22, so [^"] spans any string.
_SYMBOL = re.compile(r'@(?:"([^"]*)"|([\w.$-]+))')
_KERNEL_PAYLOAD = re.compile(r'\b(?:kernel_hash|module) = "[^"]*"')
_KERNEL_COUNTER = re.compile(r'mosaic_gpu\.dump_basename = "[^"]*"')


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
        kernels = []
        if "@mosaic_gpu" in text:
            text, kernels = _KERNEL_PAYLOAD.sub("", text), _kernels(symbols[name])
        return _sha256(_SYMBOL.sub(resolve, text), *kernels)

    # JAX 0.12 keeps large constants out of the module, and passes them as hidden arguments.
    constants = [np.asarray(value) for value in getattr(lowered._lowering, "const_args", ())]
    return _sha256(hash_symbol("main"), *(constant.tobytes() for constant in constants))


def _kernels(function: Any) -> list[str]:
    """A Mosaic GPU kernel is bytecode with file paths inside, so it is printed without them."""
    found = []

    def visit(op: Any) -> Any:
        if op.name == "stablehlo.custom_call" and "mosaic_gpu" in str(
            op.attributes["call_target_name"]
        ):
            bytecode = op.attributes["mhlo.backend_config"]["module"].value_bytes
            kernel: Any = ir.Module.parse(bytecode, op.context)
            text = kernel.operation.get_asm(enable_debug_info=False)
            found.append(_sha256(_KERNEL_COUNTER.sub("", text)))
        return ir.WalkResult.ADVANCE

    context = function.context
    allowed, context.allow_unregistered_dialects = context.allow_unregistered_dialects, True
    try:
        function.walk(visit)
    finally:
        context.allow_unregistered_dialects = allowed
    return found


def _sha256(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode() if isinstance(part, str) else part)
    return digest.hexdigest()
