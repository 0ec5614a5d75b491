"""Arrays in, arrays out. Each op has a public function, a `jax.numpy` reference and a kernel.

Every op keeps one rule: a row's bits do not depend on the rows that travel with it.

Axis letters: B sequences, W tokens a sequence, M = B * W rows, K inputs, N outputs, S partial
sums, H query heads, J key/value heads, D head size, P pages.
"""

from pallas_kernels.arrays import rounded
from pallas_kernels.attention import paged_attention
from pallas_kernels.backend import Backend, why_no_kernels
from pallas_kernels.matmul import gated_matmul, matmul, total
from pallas_kernels.norm import add_norm
from pallas_kernels.pool import PAGE_SIZE, pool_type
from pallas_kernels.rope import rope_store
from pallas_kernels.weights import Weight, leading_axes, pack

__all__ = [
    "PAGE_SIZE",
    "Backend",
    "Weight",
    "add_norm",
    "gated_matmul",
    "leading_axes",
    "matmul",
    "pack",
    "paged_attention",
    "pool_type",
    "rope_store",
    "rounded",
    "total",
    "why_no_kernels",
]
