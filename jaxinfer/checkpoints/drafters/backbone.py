"""The settings of a block drafter's layers, which are Qwen3's whatever the target is."""

import math
from dataclasses import replace

from jaxinfer.layers.shapes import AttentionShape, YarnScaling
from jaxinfer.models import qwen3
from jaxinfer.models.block_config import ConvShape, Mask
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.parsing.hf import rope_settings
from jaxinfer.models.parsing.settings import (
    Refused,
    Values,
    count,
    flag,
    list_of,
    positive,
    require,
)

_FULL, _SLIDING = "full_attention", "sliding_attention"


def parse_body(values: Values) -> tuple[ModelConfig, float]:
    """The layers, and the factor on their rotations."""
    rope = rope_settings(values, "default", "llama3", "yarn")
    yarn = rope["rope_type"] == "yarn"
    plain = {
        "layer_types": [],
        "tie_word_embeddings": False,
        "rope_scaling": rope | {"rope_type": "default"} if yarn else rope,
    }
    body = qwen3.from_hf({**values, **plain})
    if not yarn:
        return body, 1.0
    require(rope, "truncate", True)
    original = "original_max_position_embeddings"
    scaling = YarnScaling(
        factor=positive(rope, "factor"),
        fast_turns=positive(rope, "beta_fast") if rope.get("beta_fast") else 32.0,
        slow_turns=positive(rope, "beta_slow") if rope.get("beta_slow") else 1.0,
        original_context=count(
            values if original in values else rope, original, if_null=body.context
        ),
    )
    unscaled = body.blocks[0].rope
    assert unscaled is not None
    body = body.replace_mixers(AttentionShape, rope=replace(unscaled, scaling=scaling))
    return body, _yarn_gain(rope, scaling.factor)


def _yarn_gain(rope: Values, factor: float) -> float:
    if rope.get("attention_factor") is not None:
        return positive(rope, "attention_factor")
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * positive(rope, "mscale")) / (
            1 + growth * positive(rope, "mscale_all_dim")
        )
    return 1 + growth


def parse_masks(values: Values, layers: int, speculators: bool) -> tuple[Mask, ...]:
    """As vLLM resolves them. Unless told, only a layer that `layer_types` windows is causal."""
    kinds = list_of(values, "layer_types") or [_FULL] * layers
    if len(kinds) != layers or any(kind not in (_FULL, _SLIDING) for kind in kinds):
        raise Refused(f"layer_types must be {_FULL!r} or {_SLIDING!r} for each of {layers} layers")
    everywhere = flag(values, "use_swa") and _SLIDING not in kinds
    key = "swa_window_size" if "swa_window_size" in values else "sliding_window"
    window = count(values, key) if everywhere or _SLIDING in kinds else 0
    told = next((flag(values, key) for key in ("is_causal", "causal") if key in values), None)
    key = "sliding_window_non_causal"
    windows_are_causal = not (flag(values, key) if key in values else speculators)
    return tuple(
        Mask(
            window if everywhere or kind == _SLIDING else 0,
            kind == _SLIDING and windows_are_causal if told is None else told,
        )
        for kind in kinds
    )


def parse_conv(values: Values, hidden: int) -> ConvShape | None:
    if not (values.get("conv_kernel_size") or values.get("conv_group_size")):
        return None
    conv = ConvShape(count(values, "conv_kernel_size"), count(values, "conv_group_size"))
    if conv.taps > count(values, "block_size"):
        raise Refused(f"conv_kernel_size ({conv.taps}) must not exceed block_size")
    if hidden % conv.group:
        raise Refused(f"conv_group_size ({conv.group}) must divide hidden_size ({hidden})")
    return conv
