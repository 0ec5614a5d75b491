"""A GGUF file's end tokens and sampling defaults."""

import logging
from collections.abc import Mapping
from typing import Any

from jaxinfer.models.parsing.settings import count

logger = logging.getLogger("jaxinfer")

_SAMPLING_PREFIX = "general.sampling."
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_UNSUPPORTED_SAMPLING = {"mirostat": 0, "penalty_last_n": -1, "sequence": "", "xtc_probability": 0}
_NO_TOKEN = (-1, 2**32 - 1)
# The converter keeps one of a model's end tokens, so llama.cpp knows the others by their text.
_END_TEXTS = ("<|end_of_text|>", "<|endoftext|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>")


def end_tokens(values: Mapping[str, Any]) -> frozenset[int]:
    keys = (f"tokenizer.ggml.{kind}_token_id" for kind in ("eos", "eot", "eom"))
    named = {count(values, key, least=0) for key in keys if values.get(key, -1) not in _NO_TOKEN}
    tokens = values.get("tokenizer.ggml.tokens")
    tokens = tokens if isinstance(tokens, list) else []
    return frozenset(named | {tokens.index(text) for text in _END_TEXTS if text in tokens})


def sampling_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """In generation_config.json's spelling."""
    keys = {_SAMPLING_PREFIX + key: ours for key, ours in _SAMPLING.items()}
    return {ours: values[key] for key, ours in keys.items() if key in values}


def warn_of_sampling(values: Mapping[str, Any]) -> None:
    unsupported = {_SAMPLING_PREFIX + key: off for key, off in _UNSUPPORTED_SAMPLING.items()}
    if active := [key for key, off in unsupported.items() if values.get(key, off) != off]:
        logger.warning("Not supported, so not applied from the GGUF file: %s", ", ".join(active))
