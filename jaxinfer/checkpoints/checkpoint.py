"""A model on disk: its config, its generation settings and its tensors."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from jaxinfer.checkpoints.files import read_json
from jaxinfer.checkpoints.hf_config import parse_config
from jaxinfer.checkpoints.tensor_files import StoredTensor, find_tensors
from jaxinfer.errors import CheckpointError
from jaxinfer.models.config import ModelConfig

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_FLOATS = ("bfloat16", "float16", "float32", "float64")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    name: str
    source: str  # A hub id or an absolute path: it opens this again from any directory.
    folder: Path
    config: ModelConfig
    generation_defaults: dict[str, Any]  # As generation_config.json spells them.
    eos_token_ids: frozenset[int]
    tensors: Mapping[str, StoredTensor] = dataclasses.field(repr=False)

    _SHAPE_SOURCE: ClassVar[str] = "config.json"

    def read(self, name: str) -> np.ndarray:
        """A fresh array in the tensor's `dtype`. Any thread may call this."""
        if name not in self.tensors:
            raise CheckpointError(f"{self.name} has no tensor {name!r}")
        return self.tensors[name].read()

    def check_tensors(self, expected: Mapping[str, tuple[int, ...]]) -> None:
        """Refuses weights that are not exactly those of the model, given as name -> shape."""
        if missing := [name for name in expected if name not in self.tensors]:
            raise CheckpointError(f"{self.name} lacks tensor {self._some(missing)}")
        for name, shape in expected.items():
            tensor = self.tensors[name]
            if tensor.shape != tuple(shape):
                raise CheckpointError(
                    f"{tensor.path}: {self._some([name])} has shape {list(tensor.shape)}, "
                    f"but {self._SHAPE_SOURCE} implies {list(shape)}"
                )
            if tensor.dtype.name not in _FLOATS:
                raise CheckpointError(
                    f"{tensor.path}: {name!r} is stored as {tensor.dtype.name}; "
                    "pre-quantised checkpoints are not supported"
                )
        if extra := [n for n in self.tensors if n not in expected and not self._is_redundant(n)]:
            raise CheckpointError(
                f"{self.tensors[extra[0]].path} holds tensor {self._some(extra)}, "
                f"which {self._SHAPE_SOURCE} does not explain"
            )

    def _stored_name(self, name: str) -> str:
        return name

    def _some(self, names: list[str]) -> str:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        return repr(self._stored_name(names[0])) + more

    def _is_redundant(self, name: str) -> bool:
        tied_head = name == _HEAD and self.config.tied_embeddings
        return tied_head or name.endswith("rotary_emb.inv_freq")


def open_safetensors(
    model: str,
    source: str,
    folder: Path,
    weights: bool,
    fetch_weights: Callable[[str, Path], None] | None = None,
) -> Checkpoint:
    config_file, generation_file = folder / "config.json", folder / "generation_config.json"
    raw = read_json(config_file)
    config = parse_config(raw, config_file)  # An unsupported model is refused before its download.
    generation = read_json(generation_file) if os.path.lexists(generation_file) else {}
    eos_ids = _eos_ids(raw, config_file) | _eos_ids(generation, generation_file)

    tensors: dict[str, StoredTensor] = {}
    if weights:
        if fetch_weights is not None:
            fetch_weights(model, folder)
        config, tensors = _settle_tying(config, find_tensors(folder))
    elif config.tied_embeddings:
        # Weights that happen to be here may untie the head, and compiling must agree with serving.
        with suppress(CheckpointError):
            config, _ = _settle_tying(config, find_tensors(folder))
    return Checkpoint(model, source, folder, config, generation, eos_ids, tensors)


def _settle_tying(
    config: ModelConfig, tensors: dict[str, StoredTensor]
) -> tuple[ModelConfig, dict[str, StoredTensor]]:
    """Follows transformers when the config ties the embeddings and yet a head is stored.

    A lone head serves as the embedding too. A head that differs from the embedding is kept.
    """
    if not config.tied_embeddings or _HEAD not in tensors:
        return config, tensors
    if _EMBEDDING not in tensors:
        return config, {**tensors, _EMBEDDING: tensors[_HEAD]}
    tied = tensors[_HEAD].equals(tensors[_EMBEDDING])
    return dataclasses.replace(config, tied_embeddings=tied), tensors


def _eos_ids(values: Mapping[str, Any], path: Path) -> frozenset[int]:
    value = values.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(id_) is int for id_ in ids):
        raise CheckpointError(f"{path}: eos_token_id must be an id or a list of ids, not {value!r}")
    return frozenset(ids)
