"""A folder of a config and safetensors, plain or quantised."""

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxinfer.checkpoints import mtp
from jaxinfer.checkpoints.checkpoint import EMBEDDING, HEAD, Checkpoint, StoredTower, with_orders_of
from jaxinfer.checkpoints.hf_config import family_of, parse_config, text_settings
from jaxinfer.checkpoints.kv_scales import has_kv_scales, settle_kv_scales, without_kv_scales
from jaxinfer.checkpoints.safetensors.act_order import check_orders, sort_columns
from jaxinfer.checkpoints.safetensors.experts import Tensors, as_packed
from jaxinfer.checkpoints.safetensors.layer_tensors import layer_tensors
from jaxinfer.checkpoints.safetensors.layouts import Layout
from jaxinfer.checkpoints.safetensors.quant_config import QuantConfig, read_quant_config
from jaxinfer.checkpoints.safetensors.quant_layouts import join_matrices
from jaxinfer.checkpoints.safetensors.renaming import NameMap
from jaxinfer.checkpoints.safetensors.tensor_files import Wanted, WeightFiles, check_types
from jaxinfer.checkpoints.safetensors.tower import PROCESSOR_FILES, described_tower
from jaxinfer.checkpoints.sentence_transformers import read_embedder
from jaxinfer.checkpoints.towers import check_tower, tower_tensors, with_found_tower
from jaxinfer.errors import CheckpointError
from jaxinfer.files import Absent, read_json, read_optional_json
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.drafter_config import MtpConfig
from jaxinfer.models.parsing.family import Family, Head
from jaxinfer.models.parsing.settings import Refused, Values, flag

if TYPE_CHECKING:
    from jaxinfer.checkpoints.hub.repository import Repository

logger = logging.getLogger("jaxinfer")


@dataclass(frozen=True)
class SafetensorsCheckpoint(Checkpoint):
    layout: Layout
    names: NameMap = field(repr=False, compare=False)

    @property
    def _shape_source(self) -> str:
        return self.layout.config

    def _stored_name(self, name: str) -> str:
        return as_packed(self.names.theirs(name), {t.name: t for t in self.tensors.values()})


def open_safetensors(
    model: str,
    source: str,
    folder: Path,
    layout: Layout,
    weights: bool,
    tower: bool,
    repository: "Repository | None" = None,
) -> Checkpoint:
    config_file, generation_file = folder / layout.config, folder / "generation_config.json"
    raw = read_json(config_file)
    text = text_settings(raw)
    # An unsupported model is refused here, before its download.
    config, quant = parse_config(raw, config_file), read_quant_config(config_file, raw, text)
    embedder = read_embedder(config_file, raw, repository)
    generation = read_optional_json(generation_file)
    eos_ids = _eos_ids(raw, config_file) | _eos_ids(text, config_file)
    eos_ids |= _eos_ids(generation, generation_file)
    if weights and repository and quant.integers and not layout.has_weights_in(folder):
        headers = open_safetensors(model, source, folder, layout, False, False, repository)
        if not check_orders(headers.tensors, repository.read_small_tensors):
            logger.warning(
                "%s: the hub did not serve ranges, so act-order is checked after the download",
                model,
            )

    family = family_of(raw, config_file)
    naming, drafting = family.names, tuple(family.head.names.roots if family.head else ())
    files = WeightFiles(folder, layout, repository, download=weights)
    others = naming.vision + drafting
    found, absence = _find(files, lambda name: not name.startswith(others), weights, quant)
    notes: tuple[str, ...] = ()
    if absence:
        notes += (f"the weights are assumed to be unquantised and to match the config: {absence}",)
    stored = {n: t for n, t in found.items() if not n.startswith(others)}
    names = NameMap(config, naming, stored)
    tensors = _presented(model, stored, config, names, quant) if found else {}
    config, tensors = _settle_tying(replace(config, kv_scales=has_kv_scales(tensors)), tensors)
    lacks_head = bool(tensors) and not (config.tied_embeddings or HEAD in tensors)
    if headless := lacks_head and (embedder is not None or names.is_bare):
        config = replace(config, tied_embeddings=True)
    config = with_orders_of(tensors, config)
    warnings = tuple(_unmet_settings(quant, tensors))
    for warning in warnings if weights else ():  # Start-up opens a model twice.
        logger.warning("%s: %s", model, warning)
    trunk = SafetensorsCheckpoint(
        *(model, source, folder, config, generation, eos_ids, tensors, layout, names),
        kv_dtype=quant.kv_dtype,
        fp8_activations=quant.fp8_activations,
        notes=notes,
        warnings=warnings,
        absence=absence,
        embedder=embedder,
        has_output_head=not headless,
        spare=_zero_biases(stored, tensors),
    )
    if tower:
        find = partial(_tower, trunk, family, raw, files, found, quant)
        trunk = with_found_tower(trunk, config_file, find)
    if (kind := family.head) is None:
        return trunk

    def head() -> Checkpoint | None:
        stored = {} if absence else _tensors_under(files, drafting, found)
        return _head(trunk, kind, stored, text, quant)

    return mtp.with_head(trunk, config_file, head)


def _tensors_under(files: WeightFiles, roots: tuple[str, ...], found: Tensors) -> Tensors:
    """Found apart from the trunk's, so that a bad shard of a head or a tower spoils only that.

    Some exporters list a head's shard in an index, beside a model's single file.
    """
    more = files.find_listed(lambda name: name.startswith(roots) and name not in found)
    return check_types({n: t for n, t in (more | found).items() if n.startswith(roots)})


def _head(
    trunk: SafetensorsCheckpoint, kind: Head, stored: Tensors, text: Values, quant: QuantConfig
) -> Checkpoint | None:
    if not stored and not (trunk.absence and kind.is_promised(text)):
        return None
    body = mtp.body_of(trunk.config, kind.parse(text))
    names = NameMap(body, kind.names, stored)
    tensors = _presented(trunk.name, stored, body, names, quant) if stored else {}
    body = with_orders_of(tensors, replace(body, kv_scales=has_kv_scales(tensors)))
    spare = _zero_biases(stored, tensors)
    head = mtp.head_of(replace(trunk, names=names, spare=spare), body, tensors)
    if kind.embedding_key and flag(text, kind.embedding_key):
        head = replace(head, drafter=MtpConfig(body, own_embedding=True, own_head=HEAD in tensors))
    return head


def _tower(
    trunk: Checkpoint,
    family: Family,
    raw: Values,
    files: WeightFiles,
    found: Tensors,
    quant: QuantConfig,
) -> StoredTower | None:
    if (kind := family.vision) is None:
        if family.names.vision and raw.get("vision_config") is not None:
            raise Refused("its vision tower is not supported")
        return None
    if raw.get(kind.key) is None:
        if any(name.startswith(family.names.vision) for name in found):
            raise Refused(f"{kind.key} is missing, though the weights include a vision tower")
        return None
    if files.repository:
        files.repository.fetch_optional(PROCESSOR_FILES)
    tower = described_tower(kind, raw, trunk.config, trunk.folder)
    if trunk.absence:
        return tower
    if not (stored := _tensors_under(files, family.names.vision, found)):
        raise Refused("it describes a vision tower, but the weights include none")
    tensors = tower_tensors(join_matrices(stored, quant), tower.config, kind.names)
    return replace(tower, tensors=check_tower(tensors, tower.config, trunk.name))


def _presented(
    model: str, stored: Tensors, config: ModelConfig, names: NameMap, quant: QuantConfig
) -> Tensors:
    tensors = sort_columns(layer_tensors(model, stored, config, names, quant))
    other_cache = quant.kv_requests - {"FP8"}
    return without_kv_scales(tensors) if other_cache else settle_kv_scales(tensors)


def _zero_biases(stored: Tensors, tensors: Tensors) -> frozenset[str]:
    """AutoGPTQ gives every matrix a bias. One that is not downloaded yet passes for zeros."""
    return frozenset(
        name
        for name, tensor in tensors.items()
        if tensor.name.endswith(".bias") and tensor.name.removesuffix("bias") + "qweight" in stored
        if not os.path.exists(tensor.path) or not stored[tensor.name].read().any()
    )


def _find(
    files: WeightFiles, wanted: Wanted, needed: bool, quant: QuantConfig
) -> tuple[Tensors, Absent | None]:
    try:
        return files.find(wanted), None
    except Absent as error:
        if needed:
            raise
        if quant.present:
            reason = f"{error}; a quantised model's formats are in its weight files"
            raise type(error)(reason) from None
        return {}, error


def _unmet_settings(quant: QuantConfig, tensors: Tensors) -> Iterator[str]:
    if others := ", ".join(sorted(quant.kv_requests - {"FP8"})):
        yield f"its KV cache format, {others}, is not supported, so not used"
    kinds = (tensor.quantised_as for tensor in tensors.values())
    found = {one.split()[0] for kind in kinds if kind for one in kind.split(" and ")}
    if quant.formats and not (found and found <= quant.formats):
        named, stored = (", ".join(sorted(kinds)) for kinds in (quant.formats, found))
        stored = stored or "unquantised"
        yield f"its config names {named}, but its tensors are {stored}, and are loaded as that"


def _settle_tying(config: ModelConfig, tensors: Tensors) -> tuple[ModelConfig, Tensors]:
    """Follows transformers when the config ties the embeddings and yet a head is stored.

    A lone head serves as the embedding too. A head that differs from the embedding is kept.
    """
    if not config.tied_embeddings or HEAD not in tensors:
        return config, tensors
    if EMBEDDING not in tensors:
        return config, {EMBEDDING if name == HEAD else name: t for name, t in tensors.items()}
    head, embedding = tensors[HEAD], tensors[EMBEDDING]
    here = all(os.path.exists(part.path) for part in (*head.parts, *embedding.parts))
    tied = head.equals(embedding) if here else head.is_like(embedding)
    return replace(config, tied_embeddings=tied), tensors


def _eos_ids(values: Mapping[str, Any], path: Path) -> frozenset[int]:
    value = values.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(id_) is int for id_ in ids):
        raise CheckpointError(f"{path}: eos_token_id must be an id or a list of ids, not {value!r}")
    return frozenset(ids)
