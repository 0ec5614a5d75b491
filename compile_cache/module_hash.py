"""Hashes what a lowered module computes, and nothing about where or when it was traced."""

import functools
import hashlib
import re
from typing import Any

import jax
import numpy as np

from compile_cache.kernels import kernels_named

# MLIR prints a quote inside a string as \22, so [^"] spans any string.
_SYMBOL = re.compile(r'@(?:"([^"]*)"|([\w.$-]+))')


def module_hash(lowered: jax.stages.Lowered) -> str:
    """A call counts by its callee's content. Function names, and whether two equal functions were
    merged into one, depend on what the process happened to trace before.

    A Mosaic GPU kernel counts by Mosaic's hash of it, so it should have no source lines.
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
        return _sha256(_SYMBOL.sub(resolve, text))

    # JAX 0.12 keeps large constants out of the module, and passes them as hidden arguments.
    constants = [np.asarray(value) for value in getattr(lowered._lowering, "const_args", ())]
    with kernels_named(lowered):
        return _sha256(hash_symbol("main"), *(constant.tobytes() for constant in constants))


def _sha256(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode() if isinstance(part, str) else part)
    return digest.hexdigest()
