"""The decoder of every family. A family is a ModelConfig, which names each block's layers."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as ops
from jaxinfer.layers import rotary
from jaxinfer.layers.attention import Attention, Placement
from jaxinfer.layers.batch import Batch, Compute
from jaxinfer.layers.latent import LatentAttention
from jaxinfer.layers.linear import Table
from jaxinfer.layers.mlp import Mlp
from jaxinfer.layers.moe import Moe
from jaxinfer.layers.norm import AddNorm
from jaxinfer.layers.orders import with_orders
from jaxinfer.layers.recurrent import Recurrent, Tentative, commit_all
from jaxinfer.layers.shapes import (
    AttentionShape,
    DeltaShape,
    LatentShape,
    MambaShape,
    MixerShape,
    MoeShape,
    Rope,
)
from jaxinfer.layers.spec import Provider
from jaxinfer.layers.split import ONE, Split
from jaxinfer.layers.window import WindowAttention
from jaxinfer.models.config import BlockShape, ModelConfig

# The residual stream, and the last layer's output, which the next norm adds to it.
Stream = tuple[jax.Array, ops.Partials]


def _mixer(
    provide: Provider,
    name: str,
    shape: MixerShape,
    config: ModelConfig,
    mask: ops.AttentionMask,
    split: Split,
) -> Any:
    hidden, eps, scales = config.hidden_size, config.norm_eps, config.kv_scales
    match shape:
        case AttentionShape():
            kind = WindowAttention if shape.window else Attention
            return kind(provide, f"{name}.self_attn", hidden, shape, eps, scales, mask, split)
        case LatentShape():
            return LatentAttention(provide, f"{name}.self_attn", hidden, shape, eps, scales, split)
        case DeltaShape():
            return Recurrent(provide, f"{name}.linear_attn", hidden, shape, eps, split)
        case MambaShape():
            return Recurrent(provide, f"{name}.mamba", hidden, shape, eps, split)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Placements:
    """Computed once a step, with one rotation for each distinct rope among the layers."""

    rotations: tuple[jax.Array, ...]
    places: jax.Array
    ropes: tuple[Rope, ...] = dataclasses.field(metadata={"static": True})

    def of(self, rope: Rope | None) -> Placement:
        rotation = None if rope is None else self.rotations[self.ropes.index(rope)]
        return Placement(rotation, self.places)


def place(batch: Batch, config: ModelConfig) -> Placements:
    positions = batch.rotary_positions(config.tower.rotary_axes if config.tower else ())
    ropes = tuple(dict.fromkeys(block.rope for block in config.blocks if block.rope))
    rotations = tuple(rotary.rotation(positions, rope) for rope in ropes)
    return Placements(rotations, batch.places(), ropes)


def table(provide: Provider, name: str, config: ModelConfig, split: Split) -> Table:
    return Table(provide, name, config.vocab_size, config.hidden_size, split)


class Pass(NamedTuple):
    """Of the M rows, the first B * W are real."""

    hidden: jax.Array  # [M, hidden], after the final norm
    states: tuple[Any, ...]
    taps: tuple[jax.Array, ...]  # float32 [M, hidden]: the residual after each layer asked for


class Block(nnx.Module):
    def __init__(
        self,
        provide: Provider,
        name: str,
        shape: BlockShape,
        config: ModelConfig,
        mask: ops.AttentionMask = ops.CAUSAL,
        split: Split = ONE,
    ) -> None:
        def norm(part: str) -> AddNorm:
            return AddNorm(provide, f"{name}.{part}", config.hidden_size, config.norm_eps)

        provide = with_orders(provide, config.reordered)
        mlp: Any = Moe if isinstance(shape.mlp, MoeShape) else Mlp
        self.split, self.rope = split, shape.rope
        self.mixer_norm = norm("input_layernorm") if shape.mixer else None
        self.mixer: Any = (
            None if shape.mixer is None else _mixer(provide, name, shape.mixer, config, mask, split)
        )
        self.mlp_norm = norm("post_attention_layernorm") if shape.mlp else None
        self.mlp = (
            mlp(provide, f"{name}.mlp", config.hidden_size, shape.mlp, split) if shape.mlp else None
        )
        self.after_mixer = norm("mixer_post_norm") if shape.post_norms else None
        self.after_mlp = norm("mlp_post_norm") if shape.post_norms else None

    @jax.jit  # Blocks of one structure are traced and lowered once.
    def __call__(
        self, stream: Stream, state: Any, batch: Batch, placements: Placements
    ) -> tuple[Stream, Any]:
        if self.mixer_norm is not None and self.mixer is not None:
            with jax.named_scope("mixer"):
                residual, x = self.mixer_norm(*stream, batch.compute)
                update, state = self.mixer(x, state, batch, placements.of(self.rope))
                stream = residual, self._joined(update, self.after_mixer, batch.compute)
        if self.mlp_norm is not None and self.mlp is not None:
            with jax.named_scope("mlp"):
                residual, x = self.mlp_norm(*stream, batch.compute)
                stream = residual, self._joined(self.mlp(x, batch), self.after_mlp, batch.compute)
        return stream, state

    def _joined(self, update: ops.Partials, norm: AddNorm | None, compute: Compute) -> ops.Partials:
        """A layer's partial sums from every rank, or their norm."""
        update = self.split.add(update, compute.prefill)
        if norm is None:
            return update
        wide = dataclasses.replace(compute, dtype="float32")
        return ops.rounded(norm(jnp.zeros_like(ops.total(update)), update, wide)[1])[None]

    def remember(
        self, stream: Stream, pool: ops.Pool, batch: Batch, placements: Placements
    ) -> ops.Pool:
        """What a call does to the pool of plain attention, and no more."""
        assert self.mixer_norm is not None and isinstance(self.mixer, Attention)
        x = self.mixer_norm(*stream, batch.compute)[1]
        return self.mixer.remember(x, pool, batch.compute, placements.of(self.rope))


class Decoder(nnx.Module):
    def __init__(self, config: ModelConfig, provide: Provider, split: Split = ONE) -> None:
        self.config = config
        self.embedding = table(provide, "model.embed_tokens", config, split)
        self.blocks = nnx.List(
            Block(provide, f"model.layers.{i}", shape, config, split=split)
            for i, shape in enumerate(config.blocks)
        )
        self.norm = AddNorm(provide, "model.norm", config.hidden_size, config.norm_eps)
        self.head = None if config.tied_embeddings else table(provide, "lm_head", config, split)

    def __call__(self, batch: Batch, states: Sequence[Any], taps: Sequence[int] = ()) -> Pass:
        """Without `batch.lengths`, the states must go through `commit` before any other use."""
        return self.transform(self.embed(batch), batch, states, taps)

    @jax.named_scope("embed")
    def embed(self, batch: Batch) -> jax.Array:
        """float32 [M, hidden]"""
        embedded = self.embedding.lookup(batch.as_rows(batch.tokens))
        if (scale := self.config.embedding_scale) != 1:  # Gemma was trained with it rounded.
            embedded = ops.rounded(embedded * jnp.asarray(scale, batch.compute.dtype))
        return batch.splice.into(embedded) if batch.splice and self.config.tower else embedded

    def transform(
        self, x: jax.Array, batch: Batch, states: Sequence[Any], taps: Sequence[int] = ()
    ) -> Pass:
        """Runs the blocks on rows like `embed`'s. They need not be those of `batch.tokens`."""
        if batch.compute.prefill and (scheme := self.config.fp8_activations):
            compute = dataclasses.replace(batch.compute, fp8_rows=scheme)
            batch = dataclasses.replace(batch, compute=compute)
        with jax.named_scope("embed"):
            placements = place(batch, self.config)
        stream, updated, sums = (jnp.zeros_like(x), x[None]), [], {}
        for index, (block, state) in enumerate(zip(self.blocks, states, strict=True)):
            stream, state = block(stream, state, batch, placements)
            updated.append(state)
            if index in taps:  # Now, or XLA would keep all the experts' results until the end.
                whole = stream[0] + ops.total(stream[1])
                stream, sums[index] = jax.lax.optimization_barrier((stream, whole))
        tapped = tuple(sums[index] for index in taps)
        return Pass(self.norm(*stream, batch.compute)[1], tuple(updated), tapped)

    def commit(self, batch: Batch, states: Sequence[Any]) -> tuple[Any, ...]:
        """Keeps the first `batch.lengths` tokens of a pass. Pages need nothing: later tokens are
        hidden by their positions, and then overwritten.
        """
        held = {i: (self.blocks[i].mixer, s) for i, s in enumerate(states) if type(s) is Tentative}
        with jax.named_scope("commit"):
            committed = commit_all(held, batch)
        return tuple(committed.get(index, state) for index, state in enumerate(states))

    def logits(self, hidden: jax.Array, compute: Compute) -> jax.Array:
        """[M, hidden] -> float32 [M, vocab], or a rank's share of them"""
        with jax.named_scope("head"):
            head = self.embedding if self.head is None else self.head
            return ops.total(head(hidden, compute))
