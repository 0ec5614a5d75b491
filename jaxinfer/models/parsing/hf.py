"""The settings that most families write alike in Hugging Face's config.json."""

from dataclasses import replace
from typing import Any

from jaxinfer.layers.shapes import AttentionShape, Llama3Scaling, MlpShape, MoeShape, Rope
from jaxinfer.models.config import BlockShape, ModelConfig
from jaxinfer.models.parsing.settings import Refused, Values, count, flag, positive, require

# What transformers assumes for an absent key in Llama and the models that follow it.
DENSE_DEFAULTS = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}


def model(
    family: str, values: Values, blocks: tuple[BlockShape, ...], eps_key: str = "rms_norm_eps"
) -> ModelConfig:
    return ModelConfig(
        family=family,
        vocab_size=count(values, "vocab_size"),
        hidden_size=count(values, "hidden_size"),
        context=count(values, "max_position_embeddings"),
        norm_eps=positive(values, eps_key),
        blocks=blocks,
        tied_embeddings=flag(values, "tie_word_embeddings"),
    )


def dense(family: str, values: Values, *, mlp_bias: bool = False, **settings: bool) -> ModelConfig:
    """Rotary attention with these `settings`, and then a gated MLP, in every layer."""
    require(values, "hidden_act", "silu", "swish")
    mixer = attention(values, **settings)
    block = BlockShape(
        replace(mixer, rope=_whole_head_rope(values, mixer.head_dim)),
        MlpShape(count(values, "intermediate_size"), bias=mlp_bias),
    )
    return model(family, values, (block,) * layer_count(values))


def attention(values: Values, **settings: bool) -> AttentionShape:
    """Without rotary positions, which the caller adds."""
    hidden_size, heads = count(values, "hidden_size"), count(values, "num_attention_heads")
    kv_heads = count(values, "num_key_value_heads", if_null=heads)
    if heads % kv_heads:
        raise Refused(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})")
    head_dim = count(values, "head_dim", if_null=hidden_size // heads)
    return AttentionShape(heads, kv_heads, head_dim, None, **settings)


def refuse_sliding_window(values: Values, sliding: bool) -> None:
    """`sliding` says whether any layer has the window, if `layer_types` does not.

    Many configs name a window that no layer has, or that spans the context. Those are accepted.
    """
    if (kinds := values.get("layer_types")) is not None:
        for kind in kinds if isinstance(kinds, list) else [kinds]:
            if kind not in ("full_attention", "sliding_attention"):
                raise Refused(f"layer type {kind!r} is not supported")
        sliding = "sliding_attention" in kinds
    context = count(values, "max_position_embeddings")
    if sliding and count(values, "sliding_window", if_null=context) < context:
        raise Refused(f"sliding_window {values['sliding_window']} is in use and is not supported")


def layer_count(values: Values) -> int:
    """Bounded, since each layer gets a shape before any tensor can contradict the number."""
    if (layers := count(values, "num_hidden_layers")) > 4096:
        raise Refused(f"num_hidden_layers must be at most 4096, not {layers}")
    return layers


def experts(values: Values, count_key: str, **settings: Any) -> MoeShape:
    if values.get(count_key) is None and "num_local_experts" in values:
        count_key = "num_local_experts"  # What transformers saves it as.
    total, chosen = count(values, count_key), count(values, "num_experts_per_tok")
    if chosen > total:
        raise Refused(f"num_experts_per_tok ({chosen}) exceeds {count_key} ({total})")
    if values.get("n_group") not in (None, 1, values.get("topk_group")):
        raise Refused(f"n_group {values['n_group']!r}, for routing by groups, is not supported")
    return MoeShape(total, chosen, count(values, "moe_intermediate_size"), **settings)


def rope_settings(values: Values, *kinds: str) -> dict[str, Any]:
    """`rope_scaling` or `rope_parameters` as one flat object, with a `rope_type` among `kinds`."""
    nested = values.get("rope_scaling") or values.get("rope_parameters") or {}
    if not isinstance(nested, dict) or any(isinstance(v, dict) for v in nested.values()):
        raise Refused(f"rope settings must be one flat object for all layers, not {nested!r}")
    rope = {key: values.get(key) for key in ("rope_theta", "partial_rotary_factor")} | nested
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in kinds:
        supported = " and ".join(map(repr, kinds)) + (" are" if len(kinds) > 1 else " is")
        raise Refused(f"rope type {kind!r} is not supported; {supported}")
    return rope | {"rope_type": kind}


def _whole_head_rope(values: Values, head_dim: int) -> Rope:
    if head_dim % 2:
        raise Refused(f"head_dim must be even for rotary embeddings, not {head_dim}")
    rope = rope_settings(values, "default", "llama3")
    require(rope, "partial_rotary_factor", 1)
    theta = positive(rope, "rope_theta")
    if rope["rope_type"] == "default":
        return Rope(head_dim, theta)
    original = "original_max_position_embeddings"
    scaling = Llama3Scaling(
        factor=positive(rope, "factor"),
        low_freq_factor=positive(rope, "low_freq_factor"),
        high_freq_factor=positive(rope, "high_freq_factor"),
        original_context=count(
            values if original in values else rope,
            original,
            if_null=count(values, "max_position_embeddings"),
        ),
    )
    if scaling.high_freq_factor < scaling.low_freq_factor:
        raise Refused("high_freq_factor must not be less than low_freq_factor")
    return Rope(head_dim, theta, scaling)
