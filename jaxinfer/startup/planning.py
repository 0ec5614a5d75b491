"""From a model's name and the user's options to a plan, without reading a weight."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from jaxinfer.checkpoints import (
    Checkpoint,
    GgufCheckpoint,
    ShippedModel,
    Unavailable,
    Unusable,
    is_publishers,
    open_checkpoint,
    shipped_model,
)
from jaxinfer.checkpoints.drafters.opening import open_drafter
from jaxinfer.checkpoints.opening import with_weights
from jaxinfer.checkpoints.shipped import shipped_drafter
from jaxinfer.checks import show
from jaxinfer.engine.validation import check_settings
from jaxinfer.errors import CheckpointError, OptionError, RequestError
from jaxinfer.hosts import Group
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.embedder import Embedder
from jaxinfer.models.tower_config import TowerConfig
from jaxinfer.options import Options
from jaxinfer.params import SamplingParams, with_defaults
from jaxinfer.recipes import Recipe, find_recipe, read_recipe, shipped_recipes
from jaxinfer.startup.defaults import checkpoint_defaults
from jaxinfer.startup.device import start_jax, take_pool
from jaxinfer.startup.drafters import Found, check_vocabulary, find_drafter
from jaxinfer.startup.replicas import Replicas, load_replicas
from jaxinfer.startup.rope import with_rope_scaling
from jaxinfer.startup.spanning import check_span
from jaxinfer.startup.vision import Vision, find_vision
from jaxinfer.text.tokenizers.gguf import tokenizer_from_gguf
from jaxinfer.text.tokenizers.tokenizer import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from compile_cache import CompileCache
    from jaxinfer.planning.plan import Asked, Plan
    from jaxinfer.runtime import DeviceRunner

logger = logging.getLogger("jaxinfer")


@dataclass(frozen=True)
class ModelPlan:
    """All that is known about a deployment before its weights are read."""

    name: str  # The model, as the user or the recipe wrote it.
    options: Options
    plan: "Plan"
    asked: "Asked"
    source: str  # A hub id, a shipped shape's name or an absolute path: valid from any directory.
    random_weights: bool
    tokenizer: Tokenizer | None
    eos_token_ids: frozenset[int]
    defaults: SamplingParams
    notes: tuple[str, ...] = ()  # What the checkpoint has to say at start-up.
    group: Group | None = None  # The processes, if the mesh lies on several.
    card: str | None = None  # The absent card, if the plan is only to be compiled for one.

    @property
    def config(self) -> ModelConfig:
        return self.asked.config

    @cached_property
    def vision(self) -> Vision:
        assert self.asked.checkpoint is not None
        return self.plan.dropped.tower or find_vision(self.options, self.asked.checkpoint)

    @property
    def embedder(self) -> Embedder | None:
        """The checkpoint's, under the options. One that sets `max_context` sets the only limit."""
        assert self.asked.checkpoint is not None
        own, mode = self.asked.checkpoint.embedder, self.options.pooling
        if own is None:
            return mode and Embedder(mode)
        most = None if self.options.max_context else own.max_tokens
        return replace(own, pooling=mode or own.pooling, max_tokens=most)

    @property
    def has_output_head(self) -> bool:
        assert self.asked.checkpoint is not None
        return self.asked.checkpoint.has_output_head

    @property
    def origin(self) -> dict[str, object]:
        """The arguments, as JSON values, with which `plan_model` makes this plan again.

        Others can read them in the cache, so they leave out a chat template, which may be private.
        """
        rare = {"sweep": self.asked.sweep, "card": self.card}
        return {
            "model": self.source,
            "options": replace(self.options, chat_template=None).to_mapping(),
            "random_weights": self.random_weights,
        } | {name: value for name, value in rare.items() if value}

    @cached_property
    def cache(self) -> "CompileCache":
        """The compile cache that the options name. Entries written through it record `origin`."""
        from compile_cache import CompileCache

        with _cache_errors():
            return CompileCache(self.options.cache_dir, self.origin)


def plan_model(
    model: str | os.PathLike[str],
    options: Mapping[str, object],
    *,
    random_weights: bool = False,
    sweep: bool = False,
    group: Group | None = None,
    card: str | None = None,
    to_load: bool = False,
) -> ModelPlan:
    """Plans a hub id, path or recipe. `options` holds only those that the user set.

    With `sweep`, there are programs for every k, and the engine drafts only when pinned to one.
    With `card`, the plan is that of a start on such a card, and can be compiled but not loaded.
    With `to_load`, JAX takes the GPU's memory meanwhile, unless a download comes first.
    """
    recipe, chosen = _choose(model, options)
    name = source = recipe.model
    eos_ids, defaults = frozenset[int](), SamplingParams()
    shipped = _shipped(name, chosen) if random_weights else None
    checkpoint = opened = shipped or _open_headers(name, chosen)
    if not shipped:
        source, eos_ids, defaults = opened.source, opened.eos_token_ids, defaults_of(opened)
    checkpoint = with_rope_scaling(checkpoint, chosen)
    draft = find_drafter(chosen, checkpoint, partial(_draft_headers, shipped=random_weights))
    notes = (*_notes(checkpoint, draft, chosen), *checkpoint.warnings)
    if card is None and group is None:
        start_jax(chosen)
    if card is None:
        check_span(chosen, checkpoint.config, group)
    if to_load and group is None and (random_weights or opened.absence is None):
        with _cache_errors():
            take_pool(chosen)
    tokenizer = None if shipped else tokenizer_of(opened)
    if chosen.chat_template is not None:
        tokenizer = _with_template(tokenizer, chosen.chat_template)
    asked = _ask(checkpoint, tokenizer, draft, chosen, sweep)
    plan = _plan(asked, chosen, random_weights, card)
    try:
        defaults = with_defaults(recipe.sampling, defaults)
        check_settings(recipe.sampling, plan.limits.vocab_size)
    except RequestError as error:
        raise OptionError(f"recipe {os.fspath(model)}: {error}") from None
    text = (tokenizer, eos_ids, defaults)
    return ModelPlan(name, chosen, plan, asked, source, random_weights, *text, notes, group, card)


def estimate_model(
    model: str | os.PathLike[str],
    options: Mapping[str, object],
    *,
    device: str | None = None,
    random_weights: bool = False,
) -> dict[str, Any]:
    """The memory that `plan_model` would count on a named device or this one, as JSON values.

    A model that does not fit is reported, not refused. A shipped shape needs no files.
    """
    recipe, chosen = _choose(model, options)
    name, notes = recipe.model, []
    bare = "/" not in name and not os.path.exists(name)
    checkpoint = _shipped(name, chosen) if random_weights or bare else None
    tokenizer = None
    if checkpoint is None:
        try:
            checkpoint = _open_headers(name, chosen)
        except Unavailable as error:
            if chosen.revision or not (checkpoint := _stand_in(name)):
                raise
            notes.append(f"this is the shipped shape of that name, because {error}")
        else:
            if isinstance(checkpoint.absence, Unusable) and not random_weights:
                raise checkpoint.absence
            tokenizer = tokenizer_of(checkpoint)
    checkpoint = with_rope_scaling(checkpoint, chosen)
    shipped = random_weights or isinstance(checkpoint, ShippedModel)
    draft = find_drafter(chosen, checkpoint, partial(_draft_headers, shipped=shipped))
    asked = _ask(checkpoint, tokenizer, draft, chosen, sweep=False)
    from jaxinfer.planning.plan import estimate_runtime

    if device is None:
        check_span(chosen, asked.config, None)
    report = estimate_runtime(asked, chosen, device)
    notes += [*_notes(checkpoint, draft, chosen), *checkpoint.warnings, *report["notes"]]
    return {"model": name, **report, "notes": notes}


def fetch_weights(planned: ModelPlan) -> ModelPlan:
    """Downloads the weights if need be, and checks their headers."""
    if planned.random_weights:
        return planned
    options, before = planned.options, planned.asked
    assert before.checkpoint is not None
    tower, head = options.vision is not False, options.wants_own_head
    whole = with_weights(before.checkpoint, options.revision, tower=tower, head=head)
    checkpoint = with_rope_scaling(narrowed(whole, options), options)
    draft = find_drafter(options, checkpoint, open_drafter)
    asked = before._replace(
        config=checkpoint.config,
        checkpoint=checkpoint,
        drafter=draft.config,
        drafter_checkpoint=draft.checkpoint and narrowed(draft.checkpoint, options),
        tower=_tower(checkpoint, options),
    )
    # Fresh weights can hold a head that the config calls tied, or floats of another width.
    # From now on they are on disk, so `plan_model` sees the same.
    plan = planned.plan if _headers(asked) == _headers(before) else _plan(asked, options, False)
    return replace(planned, plan=plan, asked=asked, notes=_notes(checkpoint, draft, options))


def start_up_lines(planned: ModelPlan) -> list[str]:
    lines = (planned.plan.summary(), *planned.notes, *planned.plan.notes())
    return [f"{planned.name}: {line}" for line in lines]


def announce(planned: ModelPlan, progress: bool) -> None:
    for line in start_up_lines(planned):
        logger.info("%s", line)
        if progress:
            print(line, file=sys.stderr, flush=True)


def load(planned: ModelPlan, progress: bool) -> "DeviceRunner | Replicas":
    from jaxinfer.runtime import load_runner

    target = None if planned.random_weights else planned.asked.checkpoint
    if target and (tower := planned.plan.catalog.weights.config.tower):
        target = target.with_tower(tower)
    plan, group, drafter = planned.plan, planned.group, planned.asked.drafter_checkpoint

    def replica(own: "Plan") -> "DeviceRunner":
        return load_runner(own, target, planned.cache, progress, drafter)

    with _cache_errors():
        if group is None and len(plan.replicas) == 1:
            return replica(plan)
        return load_replicas(plan, replica, planned.cache, group)


def _choose(model: object, options: Mapping[str, object]) -> tuple[Recipe, Options]:
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    if not isinstance(name, str):
        raise OptionError(f"model must be a hub id, a folder or a recipe, not {show(model)}")
    recipe = find_recipe(name)
    return recipe, recipe.options_with(options)


def _shipped(name: str, options: Options) -> Checkpoint | None:
    shipped = shipped_model(name)
    if shipped is not None and options.revision is not None:
        raise OptionError(f"revision does not apply to {name}, whose shape ships with jaxinfer")
    return shipped


def _stand_in(hub_id: str) -> Checkpoint | None:
    """The shipped shape, if this repository is one that it is known to describe."""
    in_recipes = {read_recipe(path).model for path in shipped_recipes().values()}
    return shipped_model(hub_id) if is_publishers(hub_id) or hub_id in in_recipes else None


def _draft_headers(name: str, shipped: bool) -> Checkpoint:
    shape = (shipped_drafter(name) or shipped_model(name)) if shipped else None
    return shape or open_drafter(name, weights=False)


def _ask(
    target: Checkpoint, tokenizer: Tokenizer | None, draft: Found, options: Options, sweep: bool
) -> "Asked":
    if sweep and draft.config is None:
        raise OptionError(f"--sweep-k needs a drafter, and {target.name} has none; set --spec")
    if isinstance(draft.config, ModelConfig) and (model := draft.checkpoint):
        theirs = None if isinstance(model, ShippedModel) else tokenizer_of(model)
        check_vocabulary(target, model, tokenizer, theirs)
    from jaxinfer.planning.plan import Asked

    vocab_size = None if tokenizer is None else tokenizer.vocab_size
    drafter = draft.checkpoint and narrowed(draft.checkpoint, options)
    tower = _tower(target, options)
    return Asked(target.config, vocab_size, target, draft.config, drafter, sweep, tower=tower)


def _tower(checkpoint: Checkpoint, options: Options) -> TowerConfig | None:
    vision = find_vision(options, checkpoint)
    return None if vision is None or isinstance(vision, str) else vision.tower


def _notes(checkpoint: Checkpoint, draft: Found, options: Options) -> tuple[str, ...]:
    unusable = isinstance(checkpoint.tower, CheckpointError) and options.vision is None
    return (*checkpoint.notes, *[f"text only: {checkpoint.tower}"] * unusable, *draft.notes)


def _headers(asked: "Asked") -> object:
    """All that a plan reads of the files."""
    target = asked.checkpoint
    whole = target.with_tower(asked.tower) if target and asked.tower else target
    files = [file for file in (whole, asked.drafter_checkpoint) if file]
    tensors = [{name: (t.shape, t.encoding) for name, t in f.tensors.items()} for f in files]
    return asked.config, asked.drafter, asked.tower, tensors, [file.spare for file in files]


def _plan(
    asked: "Asked", options: Options, random_weights: bool, card: str | None = None
) -> "Plan":
    from compile_cache import CompileCache
    from jaxinfer.planning.checking import failed_ops
    from jaxinfer.planning.plan import plan_runtime

    plan = plan_runtime(asked, options, card)
    with _cache_errors():
        failed = () if card else failed_ops(plan.sizing, lambda: CompileCache(options.cache_dir))
    if failed:
        plan = plan_runtime(asked._replace(failed_ops=failed), options)
    if random_weights and plan.limits.drafting:
        drafting = replace(plan.limits.drafting, suspect="that is expected of random weights")
        plan = replace(plan, limits=replace(plan.limits, drafting=drafting))
    return plan


def narrowed(checkpoint: Checkpoint, options: Options) -> Checkpoint:
    """The host expands a type that has no packed form. Only a quantiser needs it in float32."""
    return checkpoint if options.quant else checkpoint.expanding_to(options.dtype)


def _open_headers(name: str, options: Options) -> Checkpoint:
    try:
        tower, head = options.vision is not False, options.wants_own_head
        opened = open_checkpoint(name, options.revision, weights=False, tower=tower, head=head)
        return narrowed(opened, options)
    except CheckpointError as error:
        if "/" in name or os.path.exists(name):
            raise
        raise CheckpointError(f"{error}; the recipes are {', '.join(shipped_recipes())}") from None


def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer | None:
    if isinstance(checkpoint, GgufCheckpoint):
        return tokenizer_from_gguf(checkpoint.metadata, str(checkpoint.path))
    return load_tokenizer(checkpoint.folder)


def _with_template(tokenizer: Tokenizer | None, template: str) -> Tokenizer:
    """A template that the user chose is tried now, unlike the model's own."""
    if tokenizer is None:
        raise OptionError("chat_template needs a tokenizer, and the model has none")
    tokenizer = tokenizer.with_template(template)
    try:
        _ = tokenizer.chat_format
    except RequestError as error:
        raise OptionError(f"chat_template: {error}") from None
    return tokenizer


def defaults_of(checkpoint: Checkpoint) -> SamplingParams:
    try:
        return checkpoint_defaults(checkpoint.generation_defaults)
    except RequestError as error:
        gguf = isinstance(checkpoint, GgufCheckpoint) and checkpoint.path
        file = gguf or checkpoint.folder / "generation_config.json"
        raise CheckpointError(f"{file}: {error}") from None


@contextmanager
def _cache_errors() -> Iterator[None]:
    """The cache knows nothing of jaxinfer, so its errors get one of our classes here."""
    from compile_cache import CacheError

    try:
        yield
    except CacheError as error:
        raise OptionError(str(error)) from error
