"""Which rounds are compiled for a drafter, and what the engine is told of it."""

from collections.abc import Sequence

from jaxinfer.engine.runner import MAX_DRAFTS, DraftLimits
from jaxinfer.errors import OptionError
from jaxinfer.models.block_config import BlockConfig
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.drafter_config import DrafterConfig, kind_of

# Each k is another program at each batch size, so a drafter gets few: the one that suits it at its
# best, and cheaper ones. Where drafts cost a pass each, fewer of them pay.
_LENGTHS = {"mtp": (1, 3), "draft": (2, 4), "ngram": (1, 3, 7)}
_BLOCK_LENGTHS = (3, MAX_DRAFTS)
_SUSPECTS = {
    "ngram": "the replies repeat little of their prompts or of themselves",
    "draft": "the draft model is probably unrelated to this one, or has another chat template",
    "mtp": "the head probably belongs to the model that this one was tuned from, or is damaged",
}
_BLOCK_SUSPECT = (
    "it was probably trained for another model, or its config has the wrong target_layer_ids, "
    "mask_token_id or sample_from_anchor"
)


def draft_lengths(drafter: DrafterConfig, k: int | None, sweep: bool) -> tuple[int, ...]:
    """Every k that a round may have."""
    most = min(MAX_DRAFTS, drafter.most_drafts) if isinstance(drafter, BlockConfig) else MAX_DRAFTS
    if k and k > most:
        raise OptionError(f"k={k} is more than the {most} drafts that this drafter's block gives")
    if sweep or k:
        return (k,) if k else tuple(range(1, most + 1))
    return tuple(sorted({min(n, most) for n in _LENGTHS.get(kind_of(drafter), _BLOCK_LENGTHS)}))


def draft_limits(
    drafter: DrafterConfig,
    lengths: Sequence[int],
    shapes: Sequence[tuple[int, int]],
    pinned: int | None,
) -> DraftLimits:
    kind = kind_of(drafter)
    return DraftLimits(
        name=kind,
        most=max(lengths),
        pinned=pinned,
        reach=drafter.block_size - 1 if isinstance(drafter, BlockConfig) else 0,
        catches_up=isinstance(drafter, ModelConfig),
        rereads=isinstance(drafter, ModelConfig) and drafter.is_recurrent,
        suspect=_SUSPECTS.get(kind, _BLOCK_SUSPECT),
        shapes=tuple(shapes),
    )
