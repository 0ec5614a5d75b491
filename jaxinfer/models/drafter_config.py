"""A drafter's shape, whatever file format it came from. A draft model's is a ModelConfig."""

from dataclasses import dataclass

from jaxinfer.models.block_config import BlockConfig
from jaxinfer.models.config import ModelConfig


@dataclass(frozen=True)
class NgramConfig:
    """Lookup of the longest run of latest tokens that has occurred before."""

    longest: int = 8


@dataclass(frozen=True)
class MtpConfig:
    """A multi-token prediction head. Its first block has plain attention, and no other has a mixer.

    Its tensors are those of `body` as a model, without an embedding or a head unless it has its
    own, and `embedding_norm.weight`, `hidden_norm.weight` and `fc.weight`.
    """

    body: ModelConfig
    own_embedding: bool = False
    own_head: bool = False


DrafterConfig = NgramConfig | ModelConfig | MtpConfig | BlockConfig


def kind_of(drafter: DrafterConfig) -> str:
    """As the option `spec` names it."""
    if isinstance(drafter, BlockConfig):
        return drafter.kind
    return {NgramConfig: "ngram", ModelConfig: "draft", MtpConfig: "mtp"}[type(drafter)]


def layers_of(drafter: DrafterConfig | None) -> ModelConfig | None:
    """The shape of its own layers, if it has any."""
    if isinstance(drafter, MtpConfig | BlockConfig):
        return drafter.body
    return drafter if isinstance(drafter, ModelConfig) else None
