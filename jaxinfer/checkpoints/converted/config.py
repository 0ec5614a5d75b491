"""The `model` object of a converted checkpoint's manifest.

Its keys are part of the format and never change. The tables give each key's field in ModelConfig,
which is free to. A key added later needs a default that means what older folders meant, and is left
out while it has that value, so that older builds still read the models that they know.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxinfer.checkpoints.settings import Refused, count, flag, positive
from jaxinfer.errors import CheckpointError
from jaxinfer.layers.shapes import DeltaShape, LatentShape, MambaShape, MlpShape, MoeShape
from jaxinfer.models.config import BlockShape, Llama3Scaling, ModelConfig, YarnScaling

_Values = Mapping[str, Any]
_Read = Callable[[_Values, str], Any]

_FAMILIES = (
    *("llama", "qwen2", "qwen3", "qwen3_moe"),
    *("qwen3_5", "qwen3_5_moe", "nemotron_h", "mistral4"),
)


@dataclass(frozen=True)
class _Object:
    """Reads a key whose value is null or an object. Two keys may be forms of one field."""

    type: type
    keys: Mapping[str, tuple[str, _Read]]

    def __call__(self, values: _Values, key: str) -> Any:
        return None if values.get(key) is None else self.parse(values[key], key)

    def parse(self, values: object, name: str) -> Any:
        if not isinstance(values, dict):
            raise Refused(f"{name} must be an object, not {values!r}")
        fields: dict[str, Any] = {}
        for key, (field, read) in self.keys.items():
            value = read(values, key)
            if fields.get(field) is None:
                fields[field] = value
            elif value is not None:
                raise Refused(f"{name} has {key} beside another key for its {field}")
        if unknown := [key for key in values if key not in self.keys]:
            raise Refused(f"{name} has the key {unknown[0]!r}, which needs a newer jaxinfer")
        return self.type(**fields)

    def spell(self, source: object) -> dict[str, Any] | None:
        if not isinstance(source, self.type):
            return None
        values = {}
        for key, (field, read) in self.keys.items():
            value = getattr(source, field)
            values[key] = read.spell(value) if isinstance(read, _Object) else value
        return values


def _keys(**reads: _Read) -> dict[str, tuple[str, _Read]]:
    """Keys whose fields have the same names, for now."""
    return {key: (key, read) for key, read in reads.items()}


def _one_of(*choices: str | None) -> _Read:
    def read(values: _Values, key: str) -> str | None:
        if values.get(key) not in choices:
            raise Refused(f"{key} {values.get(key)!r} is unknown; this build reads {choices}")
        return values.get(key)

    return read


def _growth(values: _Values, key: str) -> float:
    return 0.0 if values.get(key) == 0 else positive(values, key)


def _rotary_dims(values: _Values, key: str) -> int | None:
    return None if values.get(key) is None else _size(values, key)


def _blocks(values: _Values, key: str) -> tuple[BlockShape, ...]:
    if not isinstance(blocks := values.get(key, []), list):
        raise Refused(f"{key} must be a list, not {blocks!r}")
    return tuple(_BLOCK.parse(block, "a block") for block in blocks)


_size = partial(count, least=0)
_MLP = _Object(MlpShape, _keys(size=count, gated=flag, bias=flag))
_MOE = _Object(
    MoeShape,
    _keys(experts=count, chosen=count, size=count, gated=flag)
    | _keys(scoring=_one_of("softmax", "sigmoid"), choice_bias=flag, normalise=flag, scale=positive)
    | _keys(shared_size=_size, shared_gate=flag, latent_size=_size),
)
_BLOCK = _Object(
    BlockShape,
    _keys(mixer=_one_of("attention", "latent", "delta", "mamba", None), mlp=_MLP)
    | {"moe": ("mlp", _MOE)},
)
_LLAMA3 = _Object(
    Llama3Scaling,
    _keys(factor=positive, low_freq_factor=positive, high_freq_factor=positive)
    | _keys(original_context=count),
)
_YARN = _Object(
    YarnScaling,
    _keys(factor=positive, fast_turns=positive, slow_turns=positive, original_context=count),
)
_LATENT = _Object(
    LatentShape,
    _keys(query_rank=count, kv_rank=count, plain_dims=count, rotary_dims=count, value_dims=count)
    | _keys(softmax_scale=positive, growth=_growth, growth_period=count),
)
_DELTA = _Object(
    DeltaShape,
    _keys(key_heads=count, value_heads=count, key_dims=count, value_dims=count, conv_taps=count)
    | _keys(tiled_heads=flag),
)
_MAMBA = _Object(
    MambaShape,
    _keys(heads=count, head_dims=count, state_size=count, groups=count, conv_taps=count)
    | _keys(conv_bias=flag),
)
_ADDED_LATER: dict[str, tuple[str, _Read]] = {
    "rope_yarn": ("rope_scaling", _YARN),
    "blocks": ("varied_blocks", _blocks),
    **_keys(rotary_dims=_rotary_dims, attention_gate=flag),
    **_keys(latent=_LATENT, delta=_DELTA, mamba=_MAMBA),
}
_MODEL = _Object(
    ModelConfig,
    {
        **_keys(family=_one_of(*_FAMILIES), vocab_size=count, hidden_size=count, mlp_size=_size),
        **_keys(layers=count, heads=count, kv_heads=count, head_dim=count, context=count),
        **_keys(norm_eps=positive, rope_theta=positive),
        "rope_llama3": ("rope_scaling", _LLAMA3),
        **_keys(tied_embeddings=flag, qkv_bias=flag, output_bias=flag, mlp_bias=flag),
        **_keys(qk_norm=flag, kv_scales=flag),
        **_ADDED_LATER,
    },
)


def parse_model(values: object, key: str = "model") -> ModelConfig:
    config: ModelConfig = _MODEL.parse(values, key)
    if config.heads % config.kv_heads:
        raise Refused(f"kv_heads ({config.kv_heads}) must divide heads ({config.heads})")
    if config.rotary_dims is None and config.head_dim % 2:
        raise Refused(f"head_dim must be even for rotary embeddings, not {config.head_dim}")
    if config.rotary_dims and (config.rotary_dims % 2 or config.rotary_dims > config.head_dim):
        raise Refused(f"rotary_dims must be even and at most head_dim, not {config.rotary_dims}")
    if len(config.varied_blocks) != config.layers and (config.varied_blocks or not config.mlp_size):
        raise Refused("blocks must have an entry for each layer, or else mlp_size be above 0")
    for block in config.varied_blocks:
        if block.mixer not in (None, "attention") and getattr(config, str(block.mixer)) is None:
            raise Refused(f"a block's mixer is {block.mixer}, but the key of that name is missing")
        if isinstance(block.mlp, MoeShape) and block.mlp.chosen > block.mlp.experts:
            raise Refused("a block has fewer experts than are chosen")
    if config.delta and config.delta.value_heads % config.delta.key_heads:
        raise Refused("delta's key_heads must divide its value_heads")
    if config.mamba and config.mamba.heads % config.mamba.groups:
        raise Refused("mamba's groups must divide its heads")
    return config


def model_object(config: ModelConfig) -> dict[str, Any]:
    """Refuses a model that would be read back as another."""
    if config.family not in _FAMILIES:
        raise CheckpointError(f"a converted checkpoint cannot hold a {config.family} model")
    values = _MODEL.spell(config) or {}
    values["blocks"] = [_BLOCK.spell(block) for block in config.varied_blocks] or None
    for key in _ADDED_LATER:
        if values[key] is None or values[key] is False:
            del values[key]
    read_back = vars(parse_model(values))
    if lost := [field for field, value in vars(config).items() if value != read_back[field]]:
        raise CheckpointError(f"a converted checkpoint cannot hold this model's {lost[0]}")
    return values
