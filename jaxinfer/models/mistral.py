"""Mistral 7B, Nemo and their like: Llama without biases, under transformers' own class.

llama.cpp writes these models with the architecture `llama`, so `llama.py` reads their GGUF files.
"""

from jaxinfer.models.config import ModelConfig
from jaxinfer.models.parsing import hf
from jaxinfer.models.parsing.family import Family
from jaxinfer.models.parsing.settings import Values

# What transformers assumes for a key that is absent.
_DEFAULTS = hf.DENSE_DEFAULTS | {
    "vocab_size": 32000,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def from_hf(raw: Values) -> ModelConfig:
    values = {**_DEFAULTS, **raw}
    hf.refuse_sliding_window(values, sliding=True)
    return hf.dense("mistral", values)


FAMILIES = (Family("mistral", ("MistralForCausalLM",), from_hf),)
