"""A target, its drafter and its vision tower, which share one list of weights and one state."""

import dataclasses
from typing import Any, NamedTuple

import jax

from jaxinfer.layers.batch import Batch
from jaxinfer.layers.spec import Provider, WeightSpec
from jaxinfer.layers.split import ONE, Split
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.decoder import Decoder, table
from jaxinfer.models.drafter_config import DrafterConfig, MtpConfig
from jaxinfer.models.tower import Tower
from jaxinfer.speculation import build_drafter
from jaxinfer.speculation.drafter import Drafter, Seen, Tables

DRAFTER = "drafter."  # Begins the names of a drafter's own tensors.

Layers = tuple[Any, ...]


class Models(NamedTuple):
    target: Decoder
    drafter: Drafter | None
    tower: Tower | None

    @property
    def stateful_layers(self) -> tuple[Any, ...]:
        """What declares each entry of the state's `layers`, or None for an entry of ()."""
        mixers = (block.mixer for block in self.target.blocks)
        return (*mixers, *(self.drafter.stateful_layers if self.drafter else ()))

    def split(self, layers: Layers) -> tuple[Layers, Layers]:
        """The target's entries, and the drafter's."""
        return layers[: len(self.target.blocks)], layers[len(self.target.blocks) :]

    def forward(self, batch: Batch, layers: Layers) -> tuple[jax.Array, Layers]:
        """A pass without drafts, which the drafter follows. Returns the final hidden rows too."""
        layers, kept = self.split(layers)
        hidden, layers, taps = self.target(batch, layers, self.drafter.taps if self.drafter else ())
        if self.drafter:
            with jax.named_scope("observe"):
                kept = self.drafter.observe(batch, Seen(hidden, taps), kept)
        return hidden, (*layers, *kept)


def build_models(
    config: ModelConfig, drafter: DrafterConfig | None, provide: Provider, split: Split = ONE
) -> Models:
    target = Decoder(config, provide, split)
    models = Models(target, None, Tower(config.tower, provide) if config.tower else None)
    return models if drafter is None else with_drafter(models, drafter, provide, split)


def with_drafter(models: Models, drafter: DrafterConfig, provide: Provider, split: Split) -> Models:
    def provide_coarse(spec: WeightSpec) -> Any:
        return provide(dataclasses.replace(spec, coarse=True))

    target = models.target
    head = target.embedding if target.head is None else target.head
    if isinstance(drafter, MtpConfig) and not drafter.own_head:  # It reads the head k times.
        name = "model.embed_tokens" if target.head is None else "lm_head"
        head = table(provide_coarse, name, target.config, split)

    def provide_own(spec: WeightSpec) -> Any:
        sources = tuple((DRAFTER + name, shape) for name, shape in spec.sources)
        unquantised = tuple(DRAFTER + name for name in spec.unquantised)
        return provide(dataclasses.replace(spec, sources=sources, unquantised=unquantised))

    tables = Tables(target.embedding, head, split)
    return models._replace(drafter=build_drafter(drafter, provide_own, tables))
