"""From the options `spec` and `draft` to a drafter that fits the target, or to a refusal."""

from collections.abc import Callable
from typing import NamedTuple

from jaxinfer.checkpoints import Checkpoint
from jaxinfer.errors import OptionError
from jaxinfer.models.block_config import BlockConfig
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.drafter_config import DrafterConfig, NgramConfig, kind_of
from jaxinfer.options import Options
from jaxinfer.text.tokenizers.tokenizer import Tokenizer


class Found(NamedTuple):
    config: DrafterConfig | None = None
    checkpoint: Checkpoint | None = None
    notes: tuple[str, ...] = ()  # For start-up.


def find_drafter(
    options: Options, target: Checkpoint, open_draft: Callable[[str], Checkpoint]
) -> Found:
    if options.spec == "off" or options.k == 0:
        return Found()
    if options.spec == "ngram":
        return Found(NgramConfig())
    if options.draft is None:
        return _own_head(options, target)
    checkpoint = open_draft(options.draft)
    config = checkpoint.drafter or checkpoint.config
    if options.spec not in ("auto", kind := kind_of(config)):
        raise OptionError(f"draft {options.draft} is for spec={kind!r}, not {options.spec!r}")
    if isinstance(config, BlockConfig) and (misfit := _block_misfit(config, target.config)):
        raise OptionError(f"draft {options.draft} does not fit {target.name}: {misfit}")
    notes = (*checkpoint.notes, *checkpoint.warnings)
    return Found(config, checkpoint, tuple(f"draft {options.draft}: {note}" for note in notes))


def check_vocabulary(
    target: Checkpoint, draft: Checkpoint, ours: Tokenizer | None, theirs: Tokenizer | None
) -> None:
    """For a draft model. Models of one family may pad their vocabularies to different sizes."""
    sizes = draft.config.vocab_size, target.config.vocab_size
    misfit = None
    if sizes[0] != sizes[1] and (ours is None or theirs is None or sizes[0] < ours.vocab_size):
        misfit = f"its vocab_size is {sizes[0]:,}, and the target's is {sizes[1]:,}"
    elif ours and theirs and (token := ours.first_difference(theirs)) is not None:
        misfit = f"its vocabulary differs from the target's, first at token id {token}"
    if misfit:
        raise OptionError(f"draft {draft.name} does not fit {target.name}: {misfit}")


def _own_head(options: Options, target: Checkpoint) -> Found:
    head = target.mtp
    if isinstance(head, Checkpoint):
        return Found(head.drafter, head)
    if options.drafts_if_it_can:
        return Found(notes=() if head is None else (f"not drafting: {head}",))
    if head is not None:
        raise head
    asked = "spec='mtp'" if options.spec == "mtp" else f"k={options.k}"
    raise OptionError(
        f"{asked} needs a drafter, and {target.name} has no multi-token prediction head; "
        "set draft, or spec='ngram'"
    )


def _block_misfit(drafter: BlockConfig, target: ModelConfig) -> str | None:
    for key in ("vocab_size", "hidden_size"):
        theirs, ours = getattr(drafter.body, key), getattr(target, key)
        if theirs != ours:
            return f"its {key} is {theirs:,}, and the target's is {ours:,}"
    depth = len(target.blocks)
    if max(drafter.taps) >= depth:
        return f"its target_layer_ids are {list(drafter.taps)}, and the target has {depth} layers"
    if drafter.target_layers not in (None, depth):
        return (
            f"its num_target_layers is {drafter.target_layers}, and the target has {depth} layers"
        )
    return None
