"""An estimate of a step's temporaries, in bytes. XLA knows them only once it has compiled."""

import dataclasses
import functools

import jax.numpy as jnp

from jaxinfer.engine.runner import PAGE_SIZE
from jaxinfer.layers.batch import Compute
from jaxinfer.layers.recurrent import recurrence_of
from jaxinfer.layers.shapes import (
    AttentionShape,
    DeltaShape,
    LatentShape,
    MambaShape,
    MlpShape,
    MoeShape,
)
from jaxinfer.models.block_config import BlockConfig
from jaxinfer.models.config import BlockShape, ModelConfig
from jaxinfer.models.drafter_config import DrafterConfig, layers_of
from jaxinfer.models.tower_config import TowerConfig
from jaxinfer.planning.vision import patch_buckets
from jaxinfer.steps.forward import Setup
from pallas_kernels import (
    Recurrence,
    Target,
    choose_matmul,
    choose_recur,
    choose_segment_attention,
)
from pallas_kernels.experts.dispatch import most_tiles, tile_rows
from pallas_kernels.matmul.tiles import most_splits

# The most that a decode step's kernels split a product, and a sequence's pages, on any card.
_PRODUCT_SPLITS, _PAGE_SPLITS = 8, 64


def step_bytes(
    config: ModelConfig, drafter: DrafterConfig | None, setup: Setup, widened: int
) -> int:
    """A layer's buffers are free again by the time that the next one, or the head, runs.

    `widened` is what reading one weight takes.
    """
    models = filter(None, (config, layers_of(drafter)))
    layer = max(
        _block_bytes(block, model, setup) for model in models for block in set(model.blocks)
    )
    logits = 4 * config.vocab_size  # A row of them. Scoring takes a page of rows.
    sampling = logits * max(8 * setup.control.decode_rows, 4 * PAGE_SIZE)
    held = _drafting_bytes(config, drafter, setup) if drafter else 0
    tower = _tower_bytes(config.tower, setup) + widened if config.tower else 0
    return max(max(max(layer, 2 * PAGE_SIZE * logits) + widened, sampling) + held, tower)


def _tower_bytes(tower: TowerConfig, setup: Setup) -> int:
    """Its input, and the residual stream beside the widest product and that product's next form."""
    patches, compute = patch_buckets(tower, setup.control)[-1], setup.compute
    inner = tower.mlp_size * (2 if tower.activation == "swiglu" else 1)
    merged = max(step.size for step in tower.projector) // tower.merge**2
    floats = tower.frames * tower.patch_values + 3 * tower.width
    floats += 2 * max(inner, 3 * tower.width, merged)
    if not choose_segment_attention(compute.target, tower.head_dim).kernel:
        floats += 4 * tower.width  # The reference's copies of q, k, v and its result.
    # On a CPU, XLA widens the whole buffer of encoded rows to float32 to write some of them.
    widened = 0 if compute.target.has_kernels else setup.control.encoded_rows
    return 4 * (patches * floats + widened * tower.projector[-1].size)


def _recurrence(block: BlockShape, config: ModelConfig) -> Recurrence | None:
    if isinstance(block.mixer, DeltaShape | MambaShape):
        return recurrence_of(block.mixer, config.norm_eps)
    return None


def _drafting_bytes(config: ModelConfig, drafter: DrafterConfig, setup: Setup) -> int:
    """What outlives its layer: tapped residuals, and each recurrence's inputs until they commit."""
    control, shapes = setup.control, (_recurrence(block, config) for block in config.blocks)
    taps = len(drafter.taps) if isinstance(drafter, BlockConfig) else 0
    tapped = (
        2 * taps * config.hidden_size * max(control.prefill_rows * PAGE_SIZE, control.decode_rows)
    )
    widths, target = (shape.columns for shape in shapes if shape), setup.compute.target
    columns = sum(width * _splits(width, config.hidden_size, target) for width in widths)
    return 4 * (tapped + columns * control.decode_rows)


@functools.cache
def _splits(outputs: int, inputs: int, target: Target) -> int:
    """A decode step's partial sums of a product."""
    return most_splits(outputs, inputs, target) if choose_matmul(target).kernel else 1


def _block_bytes(block: BlockShape, config: ModelConfig, setup: Setup) -> int:
    control, compute = setup.control, setup.compute
    prefilled = control.prefill_rows * PAGE_SIZE
    # On a mesh the rest is an upper bound, and each rank may also hold all ranks' terms of a sum.
    floats = (3 + setup.split.ranks) * config.hidden_size + _mixer_floats(block, config)
    floats += _mlp_floats(block.mlp, compute)
    decoding = _PRODUCT_SPLITS * floats + _attention_partials(block, setup)
    total = 4 * max(prefilled * floats, control.decode_rows * decoding)
    if isinstance(block.mlp, MoeShape):
        reading = dataclasses.replace(setup.for_prefill, fp8_rows=config.fp8_activations)
        total += max(
            _tile_bytes(block.mlp, config.hidden_size, prefilled, reading),
            _tile_bytes(block.mlp, config.hidden_size, control.decode_rows, compute),
        )
    if isinstance(mixer := block.mixer, AttentionShape) and mixer.window:  # Each row's copy of it.
        token = 2 * mixer.kv_heads * mixer.head_dim * jnp.dtype(compute.dtype).itemsize
        total += control.prefill_rows * (mixer.window + 3 * PAGE_SIZE) * token
    shape = _recurrence(block, config)
    if shape and not choose_recur(compute.target, shape).kernel:
        # The reference takes one run at a time: copies of its state, and token-by-token tables.
        total += 4 * 4 * (shape.values * shape.key_dims + shape.heads * PAGE_SIZE**2)
    return total


def _mixer_floats(block: BlockShape, config: ModelConfig) -> int:
    """For each token."""
    if isinstance(mixer := block.mixer, AttentionShape):
        return (mixer.heads * (1 + mixer.gated) + 2 * mixer.kv_heads) * mixer.head_dim
    if isinstance(mixer, LatentShape):
        # Each head's query, and then its query and its result in the latent's space.
        return mixer.heads * (mixer.head_dim + 2 * (mixer.kv_rank + mixer.rotary_dims))
    shape = _recurrence(block, config)
    forms = filter(None, (shape, shape and shape.widened))
    return sum(form.columns + form.channels + form.values for form in forms)


def _attention_partials(block: BlockShape, setup: Setup) -> int:
    """The floats of one decoded token's results, one for each split of its pages."""
    mixer, splits = block.mixer, min(_PAGE_SPLITS, setup.control.pages_per_slot)
    if not (isinstance(mixer, AttentionShape | LatentShape) and setup.compute.target.has_kernels):
        return 0
    size = mixer.kv_rank if isinstance(mixer, LatentShape) else mixer.head_dim
    return splits * mixer.heads * size


def _mlp_floats(shape: MlpShape | MoeShape | None, compute: Compute) -> int:
    """For each token, apart from routed experts."""
    # The kernel gates in registers, and the references keep both products and their result.
    copies = 1 if choose_matmul(compute.target).kernel else 3
    if isinstance(shape, MoeShape):
        return copies * shape.shared_size + shape.experts + shape.latent_size
    return (3 if shape.gelu else copies) * shape.size if shape else 0


def _tile_bytes(shape: MoeShape, hidden: int, tokens: int, compute: Compute) -> int:
    """Tiles hold their inputs and inner rows in the dtype, and their results in float32."""
    assignments, width = tokens * shape.chosen, shape.latent_size or hidden
    fp8 = bool(compute.fp8_rows)
    rows = tile_rows(assignments, shape.experts, compute.target, compute.prefill, fp8)
    # The reference holds the inner rows of one tile at a time.
    inner = shape.size if choose_matmul(compute.target).kernel else 0
    row = jnp.dtype(compute.dtype).itemsize * (width + inner) + 4 * width
    row += 2 * inner * fp8  # The inner rows' codes and scales.
    row += 8 * inner if shape.glu else 0  # Its gate and up are separate products.
    return most_tiles(assignments, shape.experts, rows) * rows * row
