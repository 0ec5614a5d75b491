"""Tiny random checkpoints, written by transformers so that it can serve as their oracle."""

import itertools
import json
import string
from pathlib import Path
from typing import Any

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # Ids 0, 1 and 2.
EOS_ID = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Few sizes are powers of two, and no two that could be confused are equal.
_SHAPE = {
    "vocab_size": 331,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": EOS_ID,
}
# With a head size of 16, these leave some frequencies alone, blend some and slow the rest.
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_BY_FAMILY: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama", "tie_word_embeddings": True, "rope_theta": 20000.0},
    "llama3": {"model_type": "llama", "rope_parameters": _LLAMA3_ROPE},
    "qwen2": {"model_type": "qwen2", "rope_theta": 50000.0},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "rope_theta": 1e6},
    "mistral": {"model_type": "mistral", "head_dim": 24, "sliding_window": None},
}
FAMILIES = tuple(_BY_FAMILY)


def write_tiny(
    folder: Path | str,
    family: str,
    *,
    shards: int = 1,
    dtype: Any = "float32",
    tokenizer: bool | int = True,
    seed: int = 0,
    **config: Any,
) -> Path:
    """Writes a checkpoint into `folder` and returns the folder.

    `config` overrides keys of config.json, in transformers' spelling. `shards` is the least number
    of weight files. `dtype` is a name or a torch dtype. `tokenizer=True` gives the tokenizer as
    many ids as the model has, and a number (259 or more) gives it that many.
    """
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    folder = Path(folder)
    # A deep copy, because transformers fills in the nested rope settings in place.
    values = json.loads(json.dumps({**_SHAPE, **_BY_FAMILY[family], **config}))
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**values)
    )
    _randomise(model, seed)
    model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    total = sum(parameter.nbytes for parameter in model.parameters())
    model.save_pretrained(folder, max_shard_size=total // shards + 1)
    if tokenizer:
        write_tokenizer(folder, values["vocab_size"] if tokenizer is True else tokenizer)
    return folder


def _randomise(model: Any, seed: int) -> None:
    """Makes each layer matter as much as the embedding, and gives logits a spread of about 2.

    With transformers' own initialisation the embedding dominates and greedy output repeats one
    token. Norms of one and biases of zero would hide a weight that was never loaded.
    """
    import torch

    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name == "model.norm.weight":
            # Mixed signs stop a tied head from favouring the token that was just read.
            values = noise.sign() + 0.2 * noise
        elif name.endswith("norm.weight"):
            values = 1 + 0.2 * noise
        elif name.endswith("bias"):
            values = 0.1 * noise
        else:
            gain = 2 if "embed_tokens" in name or "lm_head" in name else 1
            gain = 0.3 if "o_proj" in name else gain
            values = gain * noise / parameter.shape[1] ** 0.5
        parameter.data.copy_(values)


def write_tokenizer(folder: Path, size: int) -> None:
    """A byte-level BPE tokenizer of `size` ids: the special tokens, 256 bytes, then merges."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    singles = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    if size < len(singles):
        raise ValueError(f"a byte-level tokenizer needs {len(singles)} ids, not {size}")
    letters = string.ascii_lowercase
    pairs = (
        ("".join(stem), letter)
        for length in itertools.count(1)
        for stem in itertools.product("Ġ" + letters, *[letters] * (length - 1))  # Ġ is a space.
        for letter in letters
    )
    merges = list(itertools.islice(pairs, size - len(singles)))
    tokens = singles + [left + right for left, right in merges]
    tokenizer = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL_TOKENS[1],
        "eos_token": SPECIAL_TOKENS[EOS_ID],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
