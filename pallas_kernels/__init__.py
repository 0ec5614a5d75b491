"""Arrays in, arrays out. Each op has a public function, a `jax.numpy` reference and a kernel.

Every op keeps one rule: a row's bits do not depend on the rows that travel with it.

Axis letters: B sequences, W tokens a sequence, M = B * W rows, K inputs, N outputs, S partial
sums, H query heads, J key/value heads, D head size, P pages, E experts.
"""

from pallas_kernels.arrays import rounded, spread
from pallas_kernels.attention import paged_attention
from pallas_kernels.attention.sight import CAUSAL, Sight
from pallas_kernels.backend import Backend, why_no_kernels
from pallas_kernels.experts import mix_experts
from pallas_kernels.formats.encodings import encoded_types
from pallas_kernels.formats.random import random_encoded
from pallas_kernels.kv_formats import KV_FORMATS, why_no_kv_format
from pallas_kernels.latent import latent_attention, latent_store, why_no_latent_kernels
from pallas_kernels.matmul import gated_matmul, matmul, squared_matmul, total
from pallas_kernels.norm import add_norm
from pallas_kernels.packing import decode, pack, repack
from pallas_kernels.pool import PAGE_SIZE, Pool, latent_pool_type, pool_type, why_no_latent_format
from pallas_kernels.recurrent import (
    Recurrence,
    RecurrentState,
    RecurrentWeights,
    Runs,
    recur,
    recurrent_state_type,
    why_no_recurrent_kernels,
)
from pallas_kernels.rope import rope_store
from pallas_kernels.routing import Routing, route
from pallas_kernels.weights import Experts, Matrix, Weight, stack

__all__ = [
    "CAUSAL",
    "KV_FORMATS",
    "PAGE_SIZE",
    "Backend",
    "Experts",
    "Matrix",
    "Pool",
    "Recurrence",
    "RecurrentState",
    "RecurrentWeights",
    "Routing",
    "Runs",
    "Sight",
    "Weight",
    "add_norm",
    "decode",
    "encoded_types",
    "gated_matmul",
    "latent_attention",
    "latent_pool_type",
    "latent_store",
    "matmul",
    "mix_experts",
    "pack",
    "paged_attention",
    "pool_type",
    "random_encoded",
    "recur",
    "recurrent_state_type",
    "repack",
    "rope_store",
    "rounded",
    "route",
    "spread",
    "squared_matmul",
    "stack",
    "total",
    "why_no_kernels",
    "why_no_kv_format",
    "why_no_latent_format",
    "why_no_latent_kernels",
    "why_no_recurrent_kernels",
]
