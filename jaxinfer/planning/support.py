"""Asks each kind of layer that a model has whether the kernels, or a KV format, suit it."""

from collections.abc import Iterator

import pallas_kernels as ops
from jaxinfer.layers.delta import delta_recurrence
from jaxinfer.layers.mamba import mamba_recurrence
from jaxinfer.models.config import ModelConfig
from pallas_kernels.backend import why_no_kernels_for_model
from pallas_kernels.latent import why_no_latent_kernels
from pallas_kernels.pool import why_no_latent_format
from pallas_kernels.recurrent import why_no_recurrent_kernels
from pallas_kernels.rope import why_no_rope_kernel


def recurrences(config: ModelConfig) -> dict[str, ops.Recurrence]:
    """By the kind of mixer."""
    found, kinds = {}, _kinds(config)
    if config.delta and "delta" in kinds:
        found["delta"] = delta_recurrence(config.delta, config.norm_eps)
    if config.mamba and "mamba" in kinds:
        found["mamba"] = mamba_recurrence(config.mamba, config.norm_eps)
    return found


def why_not_tuned(config: ModelConfig, dtype: str) -> str | None:
    """The first reason that the kernels cannot serve this model on any device, if there is one."""
    return next(filter(None, _kernel_obstacles(config, dtype)), None)


def why_not_cached_as(config: ModelConfig, kv_dtype: str) -> str | None:
    """The reason that this packed format cannot hold the model's pages, if there is one."""
    kinds = _kinds(config)
    if "attention" in kinds and (reason := ops.why_no_kv_format(kv_dtype, config.head_dim)):
        return reason
    if config.latent and "latent" in kinds:
        return why_no_latent_format(kv_dtype, config.latent.kv_rank + config.latent.rotary_dims)
    return None if "attention" in kinds else "the model has no attention layer"


def _kernel_obstacles(config: ModelConfig, dtype: str) -> Iterator[str | None]:
    kinds, latent = _kinds(config), config.latent
    yield why_no_kernels_for_model(dtype, config.head_dim if "attention" in kinds else None)
    if config.rotary_dims and "attention" in kinds:
        yield why_no_rope_kernel(config.rotary_dims)
    if latent and "latent" in kinds:
        yield why_no_latent_kernels(latent.query_rank, latent.kv_rank, latent.rotary_dims)
    yield from map(why_no_recurrent_kernels, recurrences(config).values())


def _kinds(config: ModelConfig) -> set[str | None]:
    return {block.mixer for block in config.blocks}
