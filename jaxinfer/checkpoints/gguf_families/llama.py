"""Llama, Qwen2 and Qwen3, and Qwen3 with experts."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxinfer.checkpoints.files import Opener
from jaxinfer.checkpoints.gguf.header import Header
from jaxinfer.checkpoints.gguf.tensors import FLOAT_TYPES
from jaxinfer.checkpoints.gguf_families.keys import (
    PLAIN_ROPE,
    Keys,
    mixture,
    plain_config,
    rotary_dims,
)
from jaxinfer.checkpoints.settings import Refused
from jaxinfer.checkpoints.tensors import read_bytes
from jaxinfer.models.config import BlockShape, Llama3Scaling, ModelConfig

ROPE_DIVISORS = "rope_freqs.weight"

_LLAMA3_CONTEXT = 8192


def dense(keys: Keys) -> ModelConfig:
    keys.allow({"expert_count": (0,)})
    return replace(
        _attention(keys, keys.architecture),
        mlp_size=keys.count("feed_forward_length"),
        mlp_bias=keys.stores("blk.0.ffn_up.bias"),
    )


def qwen3_moe(keys: Keys) -> ModelConfig:
    config = _attention(keys, "qwen3_moe")
    block = BlockShape("attention", mixture(keys, "softmax", normalise=True))
    return replace(config, varied_blocks=(block,) * config.layers)


def _attention(keys: Keys, family: str) -> ModelConfig:
    config = plain_config(keys, family, qk_norm=family.startswith("qwen3"))
    keys.allow(PLAIN_ROPE | {"rope.dimension_count": (config.head_dim,)})
    dims = rotary_dims(keys, config.head_dim)
    scaling = _rope_scaling(keys.header, dims, config.rope_theta, keys.opener)
    return replace(config, rope_scaling=scaling)


def _rope_scaling(
    header: Header, head_dim: int, theta: float, opener: Opener
) -> Llama3Scaling | None:
    """The converter drops Llama 3's settings and stores what they divide each frequency by."""
    if (tensor := header.tensors.get(ROPE_DIVISORS)) is None:
        return None
    if tensor.shape != (head_dim // 2,):
        raise Refused(f"{ROPE_DIVISORS!r} has shape {list(tensor.shape)}, not [{head_dim // 2}]")
    if tensor.ggml_type not in FLOAT_TYPES:
        raise Refused(f"{ROPE_DIVISORS!r} is stored as {tensor.ggml_type.name}, not as floats")
    raw = read_bytes(tensor.path, tensor.offset, tensor.nbytes, opener)
    divisors = raw.view(tensor.dtype).astype(np.float64)
    if (divisors == 1).all():
        return None
    turns = theta ** (-np.arange(0, head_dim, 2) / head_dim) / (2 * np.pi)  # In one position.
    for scaling in _candidates(divisors, turns):
        edges = (scaling.low_freq_factor, scaling.high_freq_factor)
        kept = np.interp(turns * scaling.original_context, edges, (0.0, 1.0))
        if np.allclose(divisors * (kept + (1 - kept) / scaling.factor), 1, rtol=0, atol=1e-5):
            return scaling
    raise Refused(f"tensor {ROPE_DIVISORS!r} is not Llama 3's rope scaling, the only one supported")


def _candidates(divisors: np.ndarray, turns: np.ndarray) -> Iterator[Llama3Scaling]:
    """Meta's published ramp comes first, so that the config equals config.json's."""
    factor = float(divisors[-1])
    if not (np.isfinite(divisors).all() and divisors.min() > 0 and factor > 1):
        return
    for context in (_LLAMA3_CONTEXT, *(1 << bits for bits in range(4, 21))):
        yield Llama3Scaling(factor, 1.0, 4.0, context)
    # Only the edges' ratios to the context matter, and two points on the ramp fix them.
    kept = (factor / divisors - 1) / (factor - 1)
    ramp = np.flatnonzero((kept > 1e-6) & (kept < 1 - 1e-6))
    neighbours = [(index, index + 1) for index in np.flatnonzero(np.diff(kept) < 0)]
    for fast, slow in [(ramp[0], ramp[-1]), *neighbours] if len(ramp) else neighbours:
        if kept[fast] > kept[slow]:
            span = _LLAMA3_CONTEXT * (turns[fast] - turns[slow]) / (kept[fast] - kept[slow])
            low = _LLAMA3_CONTEXT * turns[slow] - kept[slow] * span
            yield Llama3Scaling(factor, float(low), float(low + span), _LLAMA3_CONTEXT)
