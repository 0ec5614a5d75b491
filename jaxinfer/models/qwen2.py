"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from functools import partial

from jaxinfer.models.config import ModelConfig
from jaxinfer.models.parsing import gguf, hf
from jaxinfer.models.parsing.family import Family, GgufArchitecture
from jaxinfer.models.parsing.settings import Values, count, flag

# What transformers assumes for a key that is absent.
DEFAULTS = {
    **hf.DENSE_DEFAULTS,
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def from_hf(raw: Values) -> ModelConfig:
    values = {**DEFAULTS, **raw}
    refuse_sliding_window(values)
    return hf.dense("qwen2", values, qkv_bias=True)


def refuse_sliding_window(values: Values) -> None:
    """The layers from `max_window_layers` on have the window, if it is switched on."""
    sliding = flag(values, "use_sliding_window") and count(
        values, "max_window_layers", least=0
    ) < hf.layer_count(values)
    hf.refuse_sliding_window(values, sliding)


_GGUF = GgufArchitecture(partial(gguf.dense, "qwen2"), unused=(gguf.ROPE_DIVISORS,))
FAMILIES = (Family("qwen2", ("Qwen2ForCausalLM",), from_hf, gguf={"qwen2": _GGUF}),)
