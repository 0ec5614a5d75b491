"""Llama. Its tensors have our names."""

from functools import partial

from jaxinfer.models.config import ModelConfig
from jaxinfer.models.parsing import gguf, hf
from jaxinfer.models.parsing.family import Family, GgufArchitecture
from jaxinfer.models.parsing.settings import Values, flag

# What transformers assumes for a key that is absent.
_DEFAULTS = hf.DENSE_DEFAULTS | {
    "vocab_size": 32000,
    "intermediate_size": 11008,
    "max_position_embeddings": 2048,
}


def from_hf(raw: Values) -> ModelConfig:
    values = {**_DEFAULTS, **raw}
    hf.refuse_sliding_window(values, sliding=True)
    bias = flag(values, "attention_bias")
    return hf.dense(
        "llama", values, qkv_bias=bias, output_bias=bias, mlp_bias=flag(values, "mlp_bias")
    )


_GGUF = GgufArchitecture(
    partial(gguf.dense, "llama"), interleaved=True, unused=(gguf.ROPE_DIVISORS,)
)
FAMILIES = (Family("llama", ("LlamaForCausalLM",), from_hf, gguf={"llama": _GGUF}),)
