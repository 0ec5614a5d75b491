"""The sampling defaults that a checkpoint's `generation_config.json` asks for."""

import logging
from collections.abc import Mapping
from typing import Any

from jaxinfer.params import SamplingParams

logger = logging.getLogger("jaxinfer")

_OUR_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "min_new_tokens": "min_tokens",
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
}
# Keys that change what transformers generates, each with the value at which it does nothing.
_UNSUPPORTED = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_length": None,
    "max_time": None,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "suppress_tokens": [],
    "typical_p": 1,
}


def checkpoint_defaults(config: Mapping[str, Any]) -> SamplingParams:
    """Raises `RequestError` for a value that a request could not have either."""
    values = {ours: config.get(theirs) for theirs, ours in _OUR_NAMES.items()}
    if config.get("do_sample") is False:
        values["temperature"] = 0
    if values["top_k"] == -1:  # vLLM's spelling of "keep all", which has spread to checkpoints.
        values["top_k"] = 0
    active = [key for key, off in _UNSUPPORTED.items() if config.get(key) not in (None, off)]
    if active:
        logger.warning(
            "Not supported, so not applied from generation_config.json: %s", ", ".join(active)
        )
    return SamplingParams(**values)
