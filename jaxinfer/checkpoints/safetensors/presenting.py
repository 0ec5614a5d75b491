"""From a file's tensors to those that the layers ask for. Only headers are read."""

from collections.abc import Mapping

import numpy as np

from jaxinfer.checkpoints.families.family import Spelling
from jaxinfer.checkpoints.safetensors.experts import Lacking, Tensors, take_experts, unfuse
from jaxinfer.checkpoints.safetensors.quant_config import QuantConfig
from jaxinfer.checkpoints.safetensors.quant_layouts import join_matrices
from jaxinfer.checkpoints.safetensors.renaming import Names
from jaxinfer.checkpoints.tensors import StoredTensor
from jaxinfer.checkpoints.views import derived, joined, row_slice, tap_major
from jaxinfer.layers.shapes import MoeShape
from jaxinfer.models.config import ModelConfig


def present(
    stored: Mapping[str, StoredTensor],
    config: ModelConfig,
    spelling: Spelling,
    names: Names,
    quant: QuantConfig,
) -> Tensors:
    """What the family does not explain is kept, under a name that no layer asks for."""
    mixtures = {
        f"model.layers.{index}.mlp.experts": block.mlp
        for index, block in enumerate(config.varied_blocks)
        if isinstance(block.mlp, MoeShape)
    }
    counts = {names.theirs(module): shape.experts for module, shape in mixtures.items()}
    theirs = join_matrices(unfuse(stored, counts), quant)
    tensors: Tensors = {}
    for module, shape in mixtures.items():
        try:
            taken = take_experts(
                theirs, names.theirs(module), shape, config.hidden_size, spelling.expert
            )
        except Lacking as lack:
            raise Lacking(as_packed(str(lack), theirs)) from None
        tensors |= {f"{module}.{part}.weight": matrix for part, matrix in taken.items()}
    for name, tensor in theirs.items():
        ours = names.ours(name)
        if ours is None or ours in tensors:
            tensors[f"unexplained.{name}"] = tensor
        else:
            tensors |= _converted(ours, tensor, config, spelling)
    return tensors


def as_packed(name: str, stored: Mapping[str, StoredTensor]) -> str:
    """compressed-tensors has its own name for a matrix's codes, and its own for their scale."""
    return f"{name}_packed" if f"{name}_global_scale" in stored else name


def _converted(name: str, tensor: StoredTensor, config: ModelConfig, spelling: Spelling) -> Tensors:
    if name.endswith(spelling.centred_norms):
        tensor = derived(tensor, lambda weight: weight + 1)
    elif name.endswith((".linear_attn.A", ".mamba.A")):
        tensor = derived(tensor, lambda log: -np.exp(log))
    elif name.endswith(".linear_attn.conv1d.weight") and (delta := config.delta):
        channels = 2 * delta.key_heads * delta.key_dims + delta.value_heads * delta.value_dims
        tensor = tap_major(tensor.shaped((channels, 1, delta.conv_taps)))
    elif name.endswith(".mamba.conv1d.weight") and (mamba := config.mamba):
        channels = mamba.heads * mamba.head_dims + 2 * mamba.groups * mamba.state_size
        tensor = tap_major(tensor.shaped((channels, 1, mamba.conv_taps)))
    elif name.endswith(".self_attn.kv_b_proj.weight") and config.latent:
        keys, values = _keys_and_values(tensor, config)
        return {name.replace("kv_b", "k_b"): keys, name.replace("kv_b", "v_b"): values}
    return {name: tensor}


def _keys_and_values(both: StoredTensor, config: ModelConfig) -> tuple[StoredTensor, StoredTensor]:
    """Each head has its key's rows and then its value's. Keys are used transposed, on the query."""
    assert config.latent is not None
    heads, rank, plain = config.heads, config.latent.kv_rank, config.latent.plain_dims
    height = plain + config.latent.value_dims
    both = both.shaped((heads * height, rank))

    def transposed_keys(matrix: np.ndarray) -> np.ndarray:
        return matrix.reshape(heads, height, rank)[:, :plain].swapaxes(1, 2)

    values = [row_slice(both, h * height + plain, (h + 1) * height) for h in range(heads)]
    return derived(both, transposed_keys, (heads * rank, plain), both.dtype), joined(values)
