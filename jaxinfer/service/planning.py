"""From a model's name and the user's options to a plan, without reading a weight."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from jaxinfer.checkpoints import Checkpoint, GgufCheckpoint, open_checkpoint, shipped_config
from jaxinfer.checks import show
from jaxinfer.errors import CheckpointError, OptionError, RequestError
from jaxinfer.models.config import ModelConfig
from jaxinfer.options import Options
from jaxinfer.params import SamplingParams, with_defaults
from jaxinfer.recipes import find_recipe, shipped_recipes
from jaxinfer.service.defaults import checkpoint_defaults
from jaxinfer.service.requests import check_settings
from jaxinfer.text.gguf_tokenizer import tokenizer_from_gguf
from jaxinfer.text.tokenizer import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from compile_cache import CompileCache
    from jaxinfer.runtime import DeviceRunner, Plan


@dataclass(frozen=True)
class ModelPlan:
    """All that is known about a deployment before its weights are read."""

    name: str  # The model, as the user or the recipe wrote it.
    options: Options
    plan: "Plan"
    config: ModelConfig
    source: str  # A hub id, a shipped shape's name or an absolute path: valid from any directory.
    random_weights: bool
    tokenizer: Tokenizer | None
    eos_token_ids: frozenset[int]
    defaults: SamplingParams

    @property
    def origin(self) -> dict[str, object]:
        """The arguments, as JSON values, with which `plan_model` makes this plan again."""
        return {
            "model": self.source,
            "options": self.options.to_mapping(),
            "random_weights": self.random_weights,
        }

    @cached_property
    def cache(self) -> "CompileCache":
        """The compile cache that the options name. Entries written through it record `origin`."""
        from compile_cache import CompileCache

        with _cache_errors():
            return CompileCache(self.options.cache_dir, self.origin)


def plan_model(
    model: str | os.PathLike[str], options: Mapping[str, object], *, random_weights: bool = False
) -> ModelPlan:
    """Plans a hub id, path or recipe. `options` holds only those that the user set."""
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    if not isinstance(name, str):
        raise OptionError(f"model must be a hub id, a folder or a recipe, not {show(model)}")
    recipe = find_recipe(name)
    if options.get("prefix_cache") is False:  # The recipe's size for the cache goes with it.
        options = {"prefix_cache_bytes": None, **options}
    chosen = recipe.options_with(options)
    name = source = recipe.model
    tokenizer, eos_ids, defaults = None, frozenset[int](), SamplingParams()
    config = shipped_config(name) if random_weights else None
    if config is None:
        checkpoint = _open_config(name, chosen.revision)
        config, eos_ids = checkpoint.config, checkpoint.eos_token_ids
        tokenizer, defaults = _tokenizer_of(checkpoint), _defaults_of(checkpoint)
        source = checkpoint.source
    elif chosen.revision is not None:
        raise OptionError(f"revision does not apply to {name}, whose shape ships with jaxinfer")
    plan = _plan(config, chosen, tokenizer)
    try:
        defaults = with_defaults(recipe.sampling, defaults)
        check_settings(recipe.sampling, plan.limits.vocab_size)
    except RequestError as error:
        raise OptionError(f"recipe {os.fspath(model)}: {error}") from None
    return ModelPlan(
        name, chosen, plan, config, source, random_weights, tokenizer, eos_ids, defaults
    )


def fetch_weights(planned: ModelPlan) -> tuple[ModelPlan, Checkpoint | None]:
    """Downloads the weights if need be, and checks their headers. None stands for random ones."""
    if planned.random_weights:
        return planned, None
    checkpoint = open_checkpoint(planned.source, planned.options.revision)
    if checkpoint.config != planned.config:
        # Fresh weights can hold a head that the config calls tied. From now on they are on disk,
        # so `plan_model` sees the same.
        plan = _plan(checkpoint.config, planned.options, planned.tokenizer)
        planned = replace(planned, plan=plan, config=checkpoint.config)
    if isinstance(checkpoint, GgufCheckpoint) and planned.options.quant is None:
        checkpoint = checkpoint.expanding_to(planned.options.dtype)
    return planned, checkpoint


def start_up_lines(planned: ModelPlan, checkpoint: Checkpoint | None) -> list[str]:
    lines: list[str | None] = [planned.plan.summary()]
    if isinstance(checkpoint, GgufCheckpoint):
        weight_bytes = planned.plan.info()["weight_bytes"]
        lines.append(checkpoint.expansion_notice(weight_bytes, planned.options.quant))
    return [f"{planned.name}: {line}" for line in lines if line]


def load(planned: ModelPlan, checkpoint: Checkpoint | None, progress: bool) -> "DeviceRunner":
    from jaxinfer.runtime import load_runner

    with _cache_errors():
        return load_runner(planned.plan, checkpoint, planned.cache, progress)


def _plan(config: ModelConfig, options: Options, tokenizer: Tokenizer | None) -> "Plan":
    # Imported last, so that a mistyped name or option is refused before JAX starts.
    from jaxinfer.runtime import plan_runtime

    return plan_runtime(config, options, None if tokenizer is None else tokenizer.vocab_size)


def _open_config(name: str, revision: str | None) -> Checkpoint:
    try:
        return open_checkpoint(name, revision, weights=False)
    except CheckpointError as error:
        if "/" in name or os.path.exists(name):
            raise
        raise CheckpointError(f"{error}; the recipes are {', '.join(shipped_recipes())}") from None


def _tokenizer_of(checkpoint: Checkpoint) -> Tokenizer | None:
    if isinstance(checkpoint, GgufCheckpoint):
        return tokenizer_from_gguf(checkpoint.metadata, str(checkpoint.path))
    return load_tokenizer(checkpoint.folder)


def _defaults_of(checkpoint: Checkpoint) -> SamplingParams:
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
