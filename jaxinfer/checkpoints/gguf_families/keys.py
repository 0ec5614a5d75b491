"""Checked reads of an architecture's metadata, and the parts of a config that families share."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxinfer.checkpoints import settings
from jaxinfer.checkpoints.files import Opener
from jaxinfer.checkpoints.gguf.header import Header
from jaxinfer.checkpoints.settings import Refused
from jaxinfer.layers.shapes import MoeShape
from jaxinfer.models.config import ModelConfig

# Keys that change what a model computes, each with the values at which it does nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "expert_group_count": (0, 1),
    "pooling_type": (0,),
    "rope.scaling.attn_factor": (1,),
}
PLAIN_ROPE: dict[str, tuple[Any, ...]] = {
    "rope.scaling.type": ("none", "linear"),
    "rope.scaling.factor": (0, 1),
    "rope.scale_linear": (0, 1),
}
_GATING = {"softmax": 1, "sigmoid": 2}


@dataclass(frozen=True)
class Keys:
    """Names are given without the architecture's prefix, and errors have it."""

    header: Header
    architecture: str
    opener: Opener
    notes: list[str] = field(default_factory=list)  # What a family had to assume.

    def __contains__(self, name: str) -> bool:
        return self.key(name) in self.header.metadata

    def key(self, name: str) -> str:
        return f"{self.architecture}.{name}"

    def get(self, name: str, default: Any = None) -> Any:
        return self.header.metadata.get(self.key(name), default)

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        return settings.count(self.header.metadata, self.key(name), if_null=default, least=least)

    def positive(self, name: str, default: float | None = None) -> float:
        return settings.positive({self.key(name): self.get(name, default)}, self.key(name))

    def flag(self, name: str, default: bool) -> bool:
        return settings.flag({self.key(name): self.get(name, default)}, self.key(name))

    def each_layer(self, name: str) -> list[int]:
        return self.each_block(name)[: self.layers]

    def each_block(self, name: str) -> list[int]:
        """A key that holds one count, or one for each block. A boolean counts as 0 or 1."""
        blocks, key, value = self.count("block_count"), self.key(name), self.get(name)
        if not isinstance(value, list):
            return [self.count(name, least=0)] * (self.layers + len(self.drafting))
        if len(value) != blocks or not all(isinstance(n, int) and n >= 0 for n in value):
            raise Refused(f"{key} must hold a count for each of the {blocks} blocks")
        return [int(number) for number in value]

    def allow(self, harmless: Mapping[str, tuple[Any, ...]]) -> None:
        for name, values in harmless.items():
            if name in self and self.get(name) not in values:
                raise Refused(f"{self.key(name)} {self.get(name)!r} is not supported")

    def divides(self, name: str, divisor: int, whole: str) -> None:
        if self.count(whole) % divisor:
            raise Refused(
                f"{self.key(name)} ({divisor}) must divide {self.key(whole)} ({self.get(whole)})"
            )

    def stores(self, tensor: str) -> bool:
        return tensor in self.header.tensors

    def rows(self, tensor: str) -> int:
        if not self.stores(tensor):
            raise Refused(f"it lacks tensor {tensor!r}")
        return self.header.tensors[tensor].shape[0]

    @property
    def drafting(self) -> range:
        """The blocks for multi-token prediction, which are not among `layers`."""
        blocks = self.count("block_count")
        return range(blocks - self.count("nextn_predict_layers", 0, least=0), blocks)

    def is_drafting(self, tensor: str) -> bool:
        match = re.match(r"blk\.([0-9]+)\.", tensor)
        return match is not None and int(match[1]) in self.drafting

    @property
    def layers(self) -> int:
        blocks, drafting = self.count("block_count"), self.count("nextn_predict_layers", 0, least=0)
        if blocks > (tensors := len(self.header.tensors)):
            raise Refused(f"{self.key('block_count')} is {blocks:,}, with {tensors} tensors")
        if drafting >= blocks:
            raise Refused(f"{self.key('nextn_predict_layers')} {drafting} leaves no other block")
        return blocks - drafting


def plain_config(keys: Keys, family: str, **known: Any) -> ModelConfig:
    """Plain attention in every layer. `known` has the fields that a family reads its own way."""
    keys.allow(_UNSUPPORTED)
    heads, hidden = keys.count("attention.head_count"), keys.count("embedding_length")
    context = keys.count("context_length")
    if 0 < (window := keys.count("attention.sliding_window", 0, least=0)) < context:
        raise Refused(f"{keys.key('attention.sliding_window')} {window} is not supported")
    if "latent" not in known:
        known["head_dim"] = keys.count("attention.key_length", hidden // heads)
        keys.allow({"attention.value_length": (known["head_dim"],), "attention.scale": (0,)})
    if "kv_heads" not in known:
        known["kv_heads"] = keys.count("attention.head_count_kv", heads)
    if "norm_eps" not in known:
        known["norm_eps"] = keys.positive("attention.layer_norm_rms_epsilon")
    keys.divides("attention.head_count_kv", known["kv_heads"], "attention.head_count")
    layers = keys.layers

    def any_layer(*names: str) -> bool:
        return any(keys.stores(f"blk.{i}.{name}") for i in range(layers) for name in names)

    fields: dict[str, Any] = {
        "vocab_size": keys.rows("token_embd.weight"),
        "mlp_size": 0,
        "rope_theta": keys.positive("rope.freq_base", 10000.0),
        "tied_embeddings": not keys.stores("output.weight"),
        "qkv_bias": any_layer("attn_q.bias", "attn_qkv.bias"),
        "output_bias": any_layer("attn_output.bias"),
        "kv_scales": any_layer("attn_k.k_scale", "attn_v.v_scale"),
    }
    return ModelConfig(
        family, hidden_size=hidden, layers=layers, heads=heads, context=context, **(fields | known)
    )


def rotary_dims(keys: Keys, head_dim: int) -> int:
    dims = keys.count("rope.dimension_count", head_dim)
    if dims % 2 or dims > head_dim:
        key = keys.key("rope.dimension_count")
        raise Refused(f"{key} must be even and at most the head size of {head_dim}, not {dims}")
    return dims


def mixture(
    keys: Keys, scoring: Literal["softmax", "sigmoid"], normalise: bool, **known: Any
) -> MoeShape:
    """`normalise` is what llama.cpp does for this architecture if the file does not say."""
    keys.allow({"expert_gating_func": (0, _GATING[scoring])})
    names = {"experts": "count", "chosen": "used_count", "size": "feed_forward_length"}
    known |= {ours: keys.count(f"expert_{key}") for ours, key in names.items() if ours not in known}
    if not 0 < known["chosen"] <= known["experts"]:
        key = keys.key("expert_used_count")
        raise Refused(f"{key} is {known['chosen']} for a layer of {known['experts']} experts")
    return MoeShape(
        scoring=scoring,
        normalise=keys.flag("expert_weights_norm", normalise),
        scale=keys.positive("expert_weights_scale") if keys.get("expert_weights_scale") else 1.0,
        **known,
    )
