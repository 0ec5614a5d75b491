"""What a multi-token prediction head is, in any file format."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from jaxinfer.checkpoints.checkpoint import EMBEDDING, HEAD, Checkpoint
from jaxinfer.checkpoints.tensors import StoredTensor
from jaxinfer.errors import CheckpointError
from jaxinfer.layers.shapes import AttentionShape, MlpShape, MoeShape
from jaxinfer.models.config import BlockShape, ModelConfig
from jaxinfer.models.drafter_config import MtpConfig
from jaxinfer.models.parsing.settings import Refused

Shapes = dict[str, tuple[int, ...]]
Kind = TypeVar("Kind", bound=Checkpoint)


def with_head(trunk: Kind, settings: Path, find: Callable[[], Checkpoint | None]) -> Kind:
    """A fault in the head is kept in its place, since the trunk serves without it."""
    try:
        return replace(trunk, mtp=find())
    except Refused as reason:
        return replace(trunk, mtp=CheckpointError(f"{settings}: {reason}"))
    except CheckpointError as error:
        return replace(trunk, mtp=error)


def body_of(trunk: ModelConfig, blocks: tuple[BlockShape, ...]) -> ModelConfig:
    return replace(trunk, blocks=blocks, tied_embeddings=False, kv_scales=False)


def head_of(trunk: Kind, body: ModelConfig, tensors: Mapping[str, StoredTensor]) -> Kind:
    """The tensors say whether it has an embedding and an output matrix of its own."""
    drafter = MtpConfig(body, own_embedding=EMBEDDING in tensors, own_head=HEAD in tensors)
    return replace(
        trunk, config=body, tensors=tensors, drafter=drafter, notes=(), warnings=(), mtp=None
    )


def checked(head: Kind) -> Kind:
    assert isinstance(head.drafter, MtpConfig)
    head.check_tensors(head_shapes(head.drafter))
    return head


def head_shapes(config: MtpConfig) -> Shapes:
    """What MtpHead asks for. It cannot be asked here, since it needs JAX."""
    body, hidden = config.body, config.body.hidden_size
    shapes = _linear("fc", hidden, 2 * hidden)
    norms = ["embedding_norm", "hidden_norm", "model.norm"]
    for index, block in enumerate(body.blocks):
        layer = f"model.layers.{index}"
        if isinstance(block.mixer, AttentionShape):
            norms.append(f"{layer}.input_layernorm")
            shapes |= _attention(f"{layer}.self_attn", block.mixer, body)
        if block.mlp:
            norms.append(f"{layer}.post_attention_layernorm")
        if isinstance(block.mlp, MlpShape):
            shapes |= _mlp(f"{layer}.mlp", hidden, block.mlp)
        elif isinstance(block.mlp, MoeShape):
            shapes |= _moe(f"{layer}.mlp", hidden, block.mlp)
    own = {EMBEDDING: config.own_embedding, HEAD: config.own_head}
    shapes |= {name: (body.vocab_size, hidden) for name in own if own[name]}
    return shapes | {f"{name}.weight": (hidden,) for name in norms}


def _attention(name: str, shape: AttentionShape, body: ModelConfig) -> Shapes:
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    shapes: Shapes = {}
    for side, rows in {"q": queries * (1 + shape.gated), "k": keys, "v": keys}.items():
        shapes |= _linear(f"{name}.{side}_proj", rows, body.hidden_size, shape.qkv_bias)
    if shape.qk_norm:
        shapes |= {f"{name}.{side}_norm.weight": (shape.head_dim,) for side in "qk"}
    if body.kv_scales:
        shapes |= {f"{name}.{side}_scale": (1,) for side in "kv"}
    return shapes | _linear(f"{name}.o_proj", body.hidden_size, queries, shape.output_bias)


def _mlp(name: str, width: int, shape: MlpShape, copies: int = 1) -> Shapes:
    shapes = _linear(f"{name}.down_proj", copies * width, shape.size, shape.bias)
    for part in ("gate", "up") if shape.gated else ("up",):
        shapes |= _linear(f"{name}.{part}_proj", copies * shape.size, width, shape.bias)
    return shapes


def _moe(name: str, hidden: int, shape: MoeShape) -> Shapes:
    width = shape.latent_size or hidden
    shapes = _linear(f"{name}.gate", shape.experts, hidden, shape.choice_bias)
    shapes |= _mlp(f"{name}.experts", width, MlpShape(shape.size, shape.gated), shape.experts)
    if shape.shared_size:
        shapes |= _mlp(f"{name}.shared_expert", hidden, MlpShape(shape.shared_size, shape.gated))
    if shape.shared_gate:
        shapes |= _linear(f"{name}.shared_expert_gate", 1, hidden)
    if shape.latent_size:
        shapes |= _linear(f"{name}.fc1_latent_proj", width, hidden)
        shapes |= _linear(f"{name}.fc2_latent_proj", hidden, width)
    return shapes


def _linear(name: str, outputs: int, inputs: int, bias: bool = False) -> Shapes:
    weight: Shapes = {f"{name}.weight": (outputs, inputs)}
    return weight | ({f"{name}.bias": (outputs,)} if bias else {})
