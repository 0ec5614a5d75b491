"""Language-model inference in JAX. Importing this package does not import JAX."""

from typing import TYPE_CHECKING

from jaxinfer.errors import (
    CheckpointError,
    EngineError,
    InternalError,
    JaxinferError,
    OptionError,
    RequestError,
)
from jaxinfer.outputs import Completion, Delta, Logprob, Score, ToolCall, Usage
from jaxinfer.params import SamplingParams

if TYPE_CHECKING:
    from jaxinfer.llm import LLM


__all__ = [
    "LLM",
    "CheckpointError",
    "Completion",
    "Delta",
    "EngineError",
    "InternalError",
    "JaxinferError",
    "Logprob",
    "OptionError",
    "RequestError",
    "SamplingParams",
    "Score",
    "ToolCall",
    "Usage",
]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that a gRPC client and `jaxinfer --help` start quickly.
    if name == "LLM":
        from jaxinfer.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
