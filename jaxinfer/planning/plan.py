"""From a model's headers and the options: the shapes to compile and the memory they take."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from compile_cache import Program
from jaxinfer.checkpoints import Checkpoint
from jaxinfer.engine.runner import Limits
from jaxinfer.errors import CheckpointError, OptionError
from jaxinfer.layers.shapes import AttentionShape, LatentShape
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.drafter_config import DrafterConfig
from jaxinfer.models.tower_config import TowerConfig
from jaxinfer.options import Options
from jaxinfer.planning import report
from jaxinfer.planning.device import Device, compile_only, find_device, named_device, on_mesh
from jaxinfer.planning.drafting import draft_limits
from jaxinfer.planning.remedies import find_remedies, refusal
from jaxinfer.planning.sizing import Sizing, size_up
from jaxinfer.planning.stored import StoredModel, stored_model
from jaxinfer.planning.vision import patch_buckets, tower_limits
from jaxinfer.steps.programs import Programs, state_type
from jaxinfer.steps.state import BURST
from jaxinfer.weights.layout import outline
from jaxinfer.weights.mesh import local_ranks


class Dropped(NamedTuple):
    """Why parts of the checkpoint that no option asked for are left out."""

    head: str | None = None
    tower: str | None = None

    def notes(self) -> list[str]:
        pairs = (("not drafting", self.head), ("text only", self.tower))
        return [f"{result}: {reason}" for result, reason in pairs if reason]


@dataclass(frozen=True)
class Plan:
    limits: Limits
    catalog: Programs
    sizing: Sizing
    dropped: Dropped

    @property
    def device(self) -> Device:
        return self.sizing.device

    @functools.cached_property
    def replicas(self) -> tuple["Plan", ...]:
        """One for each `dp`, alike but for their devices. This plan is the first."""

        def on(replica: int) -> Plan:
            weights = dataclasses.replace(self.catalog.weights, mesh=self.device.mesh(replica))
            state = state_type(weights, self.catalog.setup, self.limits.pages)
            catalog = dataclasses.replace(self.catalog, weights=weights, state=state)
            return dataclasses.replace(self, catalog=catalog)

        return (self, *map(on, range(1, self.device.shape.dp)))

    @property
    def is_local(self) -> bool:
        """Whether this process has any of this replica's devices."""
        return bool(local_ranks(self.catalog.weights.mesh))

    def programs(self) -> list[Program]:
        """All that this process may run."""
        local = (plan for plan in self.replicas if plan.is_local)
        return [program for plan in local for program in plan.catalog.all.values()]

    def summary(self) -> str:
        return report.summary(self.sizing)

    def notes(self) -> list[str]:
        return [*report.notes(self.sizing), *self.dropped.notes()]

    def info(self) -> dict[str, Any]:
        return report.info(self.sizing)


class Asked(NamedTuple):
    """What to plan for. Only headers are read, and without them the matrices are bfloat16."""

    config: ModelConfig
    vocab_size: int | None = None  # The tokenizer's, which may be below the model's.
    checkpoint: Checkpoint | None = None
    drafter: DrafterConfig | None = None
    drafter_checkpoint: Checkpoint | None = None
    sweep: bool = False  # Compile every k, for the engine to be pinned to each in turn.
    failed_ops: tuple[str, ...] = ()  # Whose kernels failed their check on this GPU.
    tower: TowerConfig | None = None  # That of `checkpoint`, whose `config` leaves it out.


def plan_runtime(asked: Asked, options: Options, card: str | None = None) -> Plan:
    """Plans for this machine's device, or refuses with the options that would fit.

    Allocates nothing. The programs of a plan for a named `card` can be compiled, but not run.
    """
    device = _device(asked, options, card)
    sizing, dropped = _size_up(asked, options, device if card is None else compile_only(device))
    if sizing.obstacle:
        raise OptionError(refusal(sizing, find_remedies(sizing)))
    weights, setup, defaults = sizing.weights, sizing.setup, sizing.defaults
    weights.target.prepare_process()
    slots, pages = setup.control.slots, sizing.memory.pages
    if pages < setup.control.pages_per_slot:
        control = dataclasses.replace(setup.control, pages_per_slot=pages)
        setup = dataclasses.replace(setup, control=control)
    drafter, lengths, tower = weights.drafter, sizing.draft_lengths, weights.config.tower
    pinned = 0 if asked.sweep else options.k
    burst = BURST if _steps_are_short(sizing) else 1
    doublings = (defaults.second_bucket << i for i in range(slots.bit_length()))
    buckets = tuple(sorted({1, slots, *(size for size in doublings if size < slots)}))
    state = state_type(weights, setup, pages)
    shapes = (buckets, sizing.prefill_buckets, sizing.model.guessed, burst, lengths)
    patches = patch_buckets(tower, setup.control) if tower else ()
    catalog = Programs(weights, setup, state, *shapes, plain=not options.k, patch_buckets=patches)
    limits = Limits(
        slots=slots,
        context=sizing.context,
        pages=pages,
        page_bytes=sizing.memory.page,
        prefill_rows=setup.control.prefill_rows,
        prefill_rows_beside_decode=defaults.prefill_rows_beside_decode,
        vocab_size=setup.vocab_size,
        state_bytes=sizing.memory.slot,
        snapshots=setup.control.snapshots,
        burst=burst,
        drafting=draft_limits(drafter, lengths, catalog.shapes, pinned) if drafter else None,
        tower=tower_limits(tower, setup.control) if tower else None,
        attention_parity=0 if device.is_cpu else _attention_parity(sizing),
    )
    return Plan(limits, catalog, sizing, dropped)


def _attention_parity(sizing: Sizing) -> int:
    """From a token's multiply-adds, of which attention's run at about two thirds of the rate."""
    config, products, attention = sizing.weights.config, 0.0, 1
    for spec in outline(config).specs:
        if spec.is_matrix and spec.name.startswith("model.layers."):
            share = moe.chosen / moe.experts if (moe := config.mixture_of(spec.name)) else 1
            products += share * sum(map(math.prod, spec.shapes))
    for mixer in (block.mixer for block in config.blocks if not block.window):
        if isinstance(mixer, AttentionShape):
            attention += 2 * mixer.heads * mixer.head_dim
        elif isinstance(mixer, LatentShape):
            attention += mixer.heads * (2 * mixer.kv_rank + mixer.rotary_dims)
    return math.ceil(products / (1.5 * attention))


def _steps_are_short(sizing: Sizing) -> bool:
    info = report.info(sizing)
    unpacks = info["kernels"] == "portable" and info["quant"] is not None
    return not unpacks and bool(info["step_weight_bytes"] < sizing.defaults.short_step_bytes)


def estimate_runtime(asked: Asked, options: Options, device: str | None = None) -> dict[str, Any]:
    """What `plan_runtime` would find on the named device or this machine's, as JSON values."""
    sizing, dropped = _size_up(asked, options, _device(asked, options, device))
    estimate = report.estimate(sizing)
    return estimate | {"notes": [*estimate["notes"], *dropped.notes()]}


def _device(asked: Asked, options: Options, card: str | None) -> Device:
    fraction = options.memory_fraction
    device = find_device(fraction) if card is None else named_device(card, fraction)
    device = on_mesh(device, options.mesh, asked.config)
    return dataclasses.replace(device, failed_ops=asked.failed_ops)


def _size_up(asked: Asked, options: Options, device: Device) -> tuple[Sizing, Dropped]:
    """Unless an option asks for the tower, it is left out if the model does not fit with it."""
    config, checkpoint, no_room = asked.config, asked.checkpoint, None
    if tower := asked.tower:
        whole = dataclasses.replace(config, tower=tower)
        model = stored_model(whole, asked.vocab_size, checkpoint and checkpoint.with_tower(tower))
        sizing, head = _with_drafter(model, asked, options, device)
        if options.needs_vision or sizing.obstacle is None:
            return sizing, Dropped(head)
        no_room = "the vision tower does not fit; vision=True names options that make room"
    model = stored_model(config, asked.vocab_size, checkpoint)
    sizing, head = _with_drafter(model, asked, options, device)
    return sizing, Dropped(head, no_room)


def _with_drafter(
    model: StoredModel, asked: Asked, options: Options, device: Device
) -> tuple[Sizing, str | None]:
    """A head that nobody asked for never costs a model its start, or any of its context."""
    if asked.drafter is None:
        return size_up(model, options, device), None
    optional = options.drafts_if_it_can and not asked.sweep
    try:
        both = model.with_drafter(asked.drafter, asked.drafter_checkpoint)
    except CheckpointError as fault:
        if not optional:
            raise
        return size_up(model, options, device), str(fault)
    sizing = size_up(both, options, device, asked.sweep)
    if optional and (sizing.obstacle or sizing.context < sizing.full_context):
        note = "the multi-token prediction head does not fit beside the whole context"
        return size_up(model, options, device), f"{note}; a lower max_context may make room"
    return sizing, None
