"""A model's shape, whatever file format it came from. All of it is in the compile-cache key."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeVar

from jaxinfer.layers.shapes import (
    AttentionShape,
    DeltaShape,
    LatentShape,
    MambaShape,
    MixerShape,
    MlpShape,
    MoeShape,
    Rope,
)
from jaxinfer.models.tower_config import TowerConfig

Mixer = TypeVar("Mixer", bound=MixerShape)


@dataclass(frozen=True)
class BlockShape:
    """A mixer and then an MLP, each behind its own norm. Either may be absent."""

    mixer: MixerShape | None
    mlp: MlpShape | MoeShape | None
    post_norms: bool = False  # Whether the output of each has a norm too.

    @property
    def window(self) -> int:
        return self.mixer.window if isinstance(self.mixer, AttentionShape) else 0

    @property
    def rope(self) -> Rope | None:
        return self.mixer.rope if isinstance(self.mixer, AttentionShape | LatentShape) else None


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    context: int
    norm_eps: float
    blocks: tuple[BlockShape, ...]
    tied_embeddings: bool = False
    kv_scales: bool = False  # Each layer that attends has a k_scale and a v_scale, for FP8 pages.
    embedding_scale: float = 1.0  # Of the looked-up rows, and not of a tied head.
    reordered: tuple[str, ...] = ()  # Matrices that take their inputs in a stored order.
    tower: TowerConfig | None = None  # Set only by `Checkpoint.with_tower`.
    fp8_activations: Literal["block", "token"] | None = None  # In prefill. Set only by a plan.

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def window(self) -> int:
        """The widest sliding window, or 0."""
        return max((block.window for block in self.blocks), default=0)

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer has state that cannot be rewound. A sliding window counts."""
        return any(b.window or isinstance(b.mixer, DeltaShape | MambaShape) for b in self.blocks)

    def mixers(self, kind: type[Mixer]) -> list[Mixer]:
        """The distinct mixers of one kind, in order."""
        return list(dict.fromkeys(b.mixer for b in self.blocks if isinstance(b.mixer, kind)))

    def mixture_of(self, tensor: str) -> MoeShape | None:
        """If the tensor holds routed experts, their shape."""
        layer = re.match(r"model\.layers\.(\d+)\.mlp\.experts\.", tensor)
        mlp = layer and self.blocks[int(layer[1])].mlp
        return mlp if isinstance(mlp, MoeShape) else None

    def replace_mixers(self, kind: type[Mixer], **changes: Any) -> Self:
        """A copy in which every mixer of one kind has these changes."""
        blocks = tuple(
            replace(b, mixer=replace(b.mixer, **changes)) if isinstance(b.mixer, kind) else b
            for b in self.blocks
        )
        return replace(self, blocks=blocks)
