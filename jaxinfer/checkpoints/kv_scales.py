"""The scales of an FP8 KV cache, under one pair of names whatever the file calls them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from jaxinfer.checkpoints.safetensors.quant_layouts import check_scalar
from jaxinfer.checkpoints.tensors import StoredTensor
from jaxinfer.errors import CheckpointError

# What follows an attention module's name, and the sides of the cache that it scales.
_SIDES = {
    "k_proj.k_scale": "k",  # ModelOpt
    "v_proj.v_scale": "v",
    "k_scale": "k",  # compressed-tensors
    "v_scale": "v",
    "k_proj.output_scale": "k",  # AutoFP8
    "v_proj.output_scale": "v",
    "kv_scale": "kv",
    # These are for attention's own products, which stay in 16 bits.
    "q_proj.q_scale": "",
    "q_scale": "",
    "prob_scale": "",
}
_SCALE = re.compile(rf"(.+?)\.({'|'.join(map(re.escape, _SIDES))})")
_OFFSET = re.compile(r".+\.(k_proj\.k_bias|v_proj\.v_bias|[kv]_zero_point|[kv]_global_scale)")


@dataclass(frozen=True)
class CacheScale(StoredTensor):
    stored: StoredTensor | None  # None stands for 1, where the scale plays no part.

    def read(self) -> np.ndarray:
        if self.stored is None:
            return np.ones(1, np.float32)
        value = self.stored.read_finite().reshape(1)
        if value[0] < np.finfo(np.float32).tiny:  # The cache divides by it.
            raise self.fault(f"holds a scale of {value[0]}, which must be positive")
        return value


def settle_kv_scales(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """If any attention module has a scale, each must have a `k_scale` and a `v_scale`."""
    tensors: dict[str, StoredTensor] = {}
    scales: dict[str, StoredTensor] = {}
    for name, tensor in stored.items():
        if not (match := _SCALE.fullmatch(name)):
            tensors[name] = tensor
            continue
        for side in _SIDES[match[2]]:
            check_scalar(tensor)
            ours = f"{match[1]}.{side}_scale"
            if ours in scales:
                raise tensor.fault(f"and {scales[ours].name!r} are scales for the same cache")
            scales[ours] = _cache_scale(tensor, tensor)
    for name, tensor in tensors.items() if scales else ():
        latent = name.endswith(".kv_a_proj_with_mqa.weight")
        for side in "kv" if latent or name.endswith(".k_proj.weight") else ():
            if (ours := f"{name.rsplit('.', 2)[0]}.{side}_scale") in scales:
                continue
            if not (latent and side == "v"):  # A latent is both key and value, with one scale.
                raise _lacking(tensor, side, scales)
            scales[ours] = _cache_scale(replace(tensor, name=ours), None)
    return tensors | scales


def has_kv_scales(settled: Mapping[str, StoredTensor]) -> bool:
    return any(isinstance(tensor, CacheScale) for tensor in settled.values())


def without_kv_scales(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """For a checkpoint that was calibrated for a cache format that jaxinfer does not have."""
    return {n: t for n, t in stored.items() if not (_SCALE.fullmatch(n) or _OFFSET.fullmatch(n))}


def _lacking(keys: StoredTensor, side: str, scales: Mapping[str, StoredTensor]) -> CheckpointError:
    """Spells the missing scale of the layer that has `keys` as the file spells its others."""
    other = scales[min(scales, key=lambda ours: not ours.endswith(f".{side}_scale"))].name
    name = re.sub(r"(?<=[._])[kv](?=[._])", side, other)
    if layer := re.search(r"\.\d+\.", keys.name):
        name = re.sub(r"\.\d+\.", layer[0], name, count=1)
    return CheckpointError(f"{keys.path} lacks tensor {name!r}, though the model has {other!r}")


def _cache_scale(place: StoredTensor, stored: StoredTensor | None) -> CacheScale:
    nbytes = 0 if stored is None else stored.nbytes
    dtype = np.dtype(np.float32)
    return CacheScale((1,), dtype, nbytes, place.path, place.offset, place.name, stored)
