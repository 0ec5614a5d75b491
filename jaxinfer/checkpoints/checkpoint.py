"""A model on disk: its config, its generation settings and its tensors."""

import dataclasses
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from jaxinfer.checkpoints.files import read_json
from jaxinfer.checkpoints.hf_config import parse_config
from jaxinfer.checkpoints.tensor_files import StoredTensor, find_tensors
from jaxinfer.errors import CheckpointError, OptionError
from jaxinfer.models.config import ModelConfig

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_FLOATS = ("bfloat16", "float16", "float32", "float64")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".bin")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    config: ModelConfig
    generation_defaults: dict[str, Any]  # generation_config.json as written; empty without one.
    eos_token_ids: frozenset[int]
    tensors: Mapping[str, StoredTensor] = dataclasses.field(repr=False)

    def read(self, name: str) -> np.ndarray:
        """A fresh array in the stored dtype. Any thread may call this."""
        if name not in self.tensors:
            raise CheckpointError(f"{self.name} has no tensor {name!r}")
        return self.tensors[name].read()

    def check_tensors(self, expected: Mapping[str, tuple[int, ...]]) -> None:
        """Refuses weights that are not exactly those of the model, given as name -> shape."""
        if missing := [name for name in expected if name not in self.tensors]:
            raise CheckpointError(f"{self.name} lacks tensor {_some(missing)}")
        for name, shape in expected.items():
            tensor = self.tensors[name]
            if tensor.shape != tuple(shape):
                raise CheckpointError(
                    f"{tensor.path}: {name!r} has shape {list(tensor.shape)}, "
                    f"but config.json implies {list(shape)}"
                )
            if tensor.dtype.name not in _FLOATS:
                raise CheckpointError(
                    f"{tensor.path}: {name!r} is stored as {tensor.dtype.name}; "
                    "pre-quantised checkpoints are not supported"
                )
        if extra := [n for n in self.tensors if n not in expected and not self._is_redundant(n)]:
            raise CheckpointError(
                f"{self.tensors[extra[0]].path} holds tensor {_some(extra)}, "
                "which config.json does not explain"
            )

    def _is_redundant(self, name: str) -> bool:
        tied_head = name == _HEAD and self.config.tied_embeddings
        return tied_head or name.endswith("rotary_emb.inv_freq")


def open_checkpoint(model: str, revision: str | None = None, *, weights: bool = True) -> Checkpoint:
    """Opens a folder or a hub id, and checks every tensor header.

    With `weights=False`, no weight file is downloaded or required, and `tensors` is empty.
    """
    folder = _local_folder(model, revision)
    from_hub = folder is None
    if folder is None:
        from jaxinfer.checkpoints import hub  # Slow to import, and a folder does not need it.

        folder = hub.fetch_small_files(model, revision)

    config_file, generation_file = folder / "config.json", folder / "generation_config.json"
    raw = read_json(config_file)
    config = parse_config(raw, config_file)  # An unsupported model is refused before its download.
    generation = read_json(generation_file) if os.path.lexists(generation_file) else {}
    eos_ids = _eos_ids(raw, config_file) | _eos_ids(generation, generation_file)

    tensors: dict[str, StoredTensor] = {}
    if weights:
        if from_hub:
            hub.fetch_weights(model, folder)
        config, tensors = _settle_tying(config, find_tensors(folder))
    elif config.tied_embeddings:
        # Weights that happen to be here may untie the head, and compiling must agree with serving.
        with suppress(CheckpointError):
            config, _ = _settle_tying(config, find_tensors(folder))
    return Checkpoint(model, folder, config, generation, eos_ids, tensors)


def _local_folder(model: str, revision: str | None) -> Path | None:
    """The folder that `model` names, or None if it is to be looked up on the hub."""
    if not model:
        raise CheckpointError("no model was named; give a folder or a hub id")
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        if revision is not None:
            raise OptionError(f"revision applies to a hub id, but {model} is a folder")
        if not os.path.lexists(path / "config.json") and (found := sorted(path.glob("*.gguf"))):
            raise _gguf_refusal(found[0])
        return path.absolute()
    if os.path.exists(path):
        if path.suffix.lower() == ".gguf":
            raise _gguf_refusal(path)
        raise CheckpointError(f"{model} is a file; name the folder that holds config.json")
    if _HUB_ID.fullmatch(model) and not model.lower().endswith(_FILE_SUFFIXES):
        return None
    hint = "" if "/" in model else ", and a hub id has the form owner/name"
    raise CheckpointError(f"there is no folder {model!r}{hint}")


def _gguf_refusal(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is a GGUF file; only safetensors checkpoints are supported")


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


def _some(names: list[str]) -> str:
    return repr(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
