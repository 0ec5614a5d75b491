"""Everything between the QKV product and attention: head norms, rotation, and the cache write."""

import functools

import jax

from pallas_kernels.backend import Backend
from pallas_kernels.rope import reference


@functools.partial(jax.jit, static_argnames=("eps", "dtype", "backend", "prefill"))
def rope_store(
    qkv: jax.Array,
    norms: jax.Array | None,
    rotation: jax.Array,
    pool: jax.Array,
    places: jax.Array,
    *,
    eps: float,
    dtype: str,
    backend: Backend,
    prefill: bool,
) -> tuple[jax.Array, jax.Array]:
    """Writes each token's key and value into the pool, and returns (queries, pool).

    qkv       float32 partial sums [S, M, (H + 2 J) * D]. Rows past B * W are ignored.
    norms     float32 [2, D]: RMS norm scales for queries and keys, if the model has them
    rotation  float32 [M, D]: cosines, then sines. Element i pairs with element i + D / 2.
    places    int32 [B, W]: page * PAGE_SIZE + offset. In prefill each sequence fills one page.
    queries   [B, J, R, D] in `dtype`, as `pool.query_rows` describes
    """
    if backend is Backend.PORTABLE:
        return reference.rope_store(qkv, norms, rotation, pool, places, eps, dtype, prefill)
    from pallas_kernels.rope import kernel

    return kernel.rope_store(qkv, norms, rotation, pool, places, eps, backend, prefill)
