"""Writes any model as a converted checkpoint. A bad input is refused before JAX is imported."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from jaxinfer.checkpoints import Checkpoint, GgufCheckpoint, open_checkpoint
from jaxinfer.checkpoints.checkpoint import StoredTower
from jaxinfer.checkpoints.converted.checkpoint import MTP, open_converted, write_description
from jaxinfer.checkpoints.converted.config import model_object
from jaxinfer.checkpoints.opening import with_weights
from jaxinfer.checkpoints.safetensors.layouts import TOKENIZER_FILES
from jaxinfer.checkpoints.tensors import StoredTensor
from jaxinfer.conversion.staging import staged
from jaxinfer.errors import CheckpointError, OptionError
from jaxinfer.files import open_file
from jaxinfer.params import SamplingParams
from jaxinfer.recipes import Recipe, find_recipe
from jaxinfer.startup.planning import defaults_of, tokenizer_of
from jaxinfer.text.tokenizers.tokenizer import TekkenTokenizer

OPTIONS = ("quant", "revision")  # The others describe a deployment, not a model.


@dataclass(frozen=True)
class Conversion:
    bytes_by_encoding: dict[str, int]  # Largest first.
    notes: list[str]  # What the user may not expect.


def convert(
    model: str, out: Path, options: Mapping[str, object], *, progress: bool = False
) -> Conversion:
    """Makes the folder `out`, whole or not at all. `options` holds those that the user set."""
    recipe = find_recipe(model)
    chosen = recipe.options_with(options)
    out = Path(os.path.expanduser(out)).absolute()
    try:
        with staged(out) as folder:
            source = open_checkpoint(recipe.model, chosen.revision, weights=False)
            model_object(source.config)  # These refuse now what would fail after the download.
            defaults_of(source)
            files = _tokenizer_files(source)
            from jaxinfer.conversion.tensors import (
                with_checked_head,
                with_checked_tower,
                write_tensors,
            )
            from jaxinfer.planning.stored import stored_model

            stored_model(source.config, None, source)  # It refuses missing and misshapen tensors.
            source = with_weights(source, chosen.revision)
            source = with_checked_tower(with_checked_head(source))
            entries = write_tensors(folder, source, chosen.quant, progress)
            write_description(folder, source, files, entries)
            written = _all_tensors(open_converted(str(out), str(out), folder))
    except OSError as error:
        raise OptionError(f"cannot write {out}: {error.strerror or error}") from None
    sizes = Counter[str]()
    for tensor in written.values():
        sizes[tensor.encoding] += tensor.nbytes
    notes = [*source.notes, *_recipe_notes(recipe), *_tensor_notes(source, written, chosen.quant)]
    if isinstance(source.mtp, CheckpointError):
        notes.append(f"the multi-token prediction head was left out: {source.mtp}")
    if isinstance(source.tower, CheckpointError):
        notes.append(f"the vision tower was left out: {source.tower}")
    return Conversion(dict(sizes.most_common()), notes)


def _tokenizer_files(source: Checkpoint) -> dict[str, bytes]:
    tokenizer = tokenizer_of(source)
    if tokenizer is None:
        return {}
    copied = isinstance(tokenizer, TekkenTokenizer) or (source.folder / "tokenizer.json").exists()
    if isinstance(source, GgufCheckpoint) or not copied:
        backend, config = tokenizer.serialised()
        return {
            "tokenizer.json": backend.encode(),
            "tokenizer_config.json": json.dumps(config, indent=2).encode(),
        }
    files = {}
    for name in (*TOKENIZER_FILES, "tekken.json"):
        if (source.folder / name).exists():
            with open_file(source.folder / name) as file:
                files[name] = file.read()
    return files


def _recipe_notes(recipe: Recipe) -> list[str]:
    keys = [name for name in recipe.options if name not in OPTIONS]
    if recipe.sampling != SamplingParams():
        keys.append("[sampling]")
    if not keys:
        return []
    return [
        f"a checkpoint does not hold {', '.join(keys)}; keep the recipe, with this as its model"
    ]


def _all_tensors(model: Checkpoint) -> dict[str, StoredTensor]:
    """Under their names in a converted checkpoint."""
    head = model.mtp.tensors if isinstance(model.mtp, Checkpoint) else {}
    tower = model.tower.tensors if isinstance(model.tower, StoredTower) else {}
    return {**model.tensors, **tower, **{MTP + name: tensor for name, tensor in head.items()}}


def _tensor_notes(
    source: Checkpoint, written: Mapping[str, StoredTensor], quant: str | None
) -> list[str]:
    changed = {
        name: tensor
        for name, tensor in _all_tensors(source).items()
        if name in written and len(tensor.shape) > 1
        if tensor.quantised_as and tensor.packed_as != written[name].encoding
    }
    kinds = ", ".join(dict.fromkeys(str(tensor.quantised_as) for tensor in changed.values()))
    if not kinds:
        return []
    if quant:
        return [f"{kinds} tensors were quantised a second time, to {quant}, which adds error"]
    after = sum(written[name].nbytes for name in changed)
    return [
        f"{kinds} tensors have no packed form, so they are stored as float32: {after:,} bytes, "
        f"against {sum(tensor.nbytes for tensor in changed.values()):,} in the source"
    ]
