"""Multi-head latent attention, in the absorbed form: keys and values are never expanded.

Each head's query is taken into the latent's space, all heads attend to the one cached row a token,
and each head's result is taken out of that space.

Further axis letters: Q query rank, C latent size, T rotary values, V a head's value size.
"""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.arrays import pad_to
from pallas_kernels.latent import reference
from pallas_kernels.matmul import choose_matmul
from pallas_kernels.native import ops as native
from pallas_kernels.partials import total
from pallas_kernels.pool import Pool, check_format, query_rows
from pallas_kernels.target import Choice, Target
from pallas_kernels.weights import ALIGN, Experts


def choose_latent_attention(target: Target, kv_rank: int, rotary_dims: int) -> Choice:
    sizes = f"{kv_rank} and {rotary_dims}"
    reason = f"the latent kernels take a latent of 256 and 64 rotary values, not {sizes}"
    return target.choose(
        "latent_attention", None if (kv_rank, rotary_dims) == (256, 64) else reason
    )


def choose_latent_store(target: Target, query_rank: int, kv_rank: int, rotary_dims: int) -> Choice:
    """The kernel and the reference write the same layout, so attention's kernel reads either."""
    reason = choose_latent_attention(target, kv_rank, rotary_dims).reason
    if reason is None and query_rank % 128:
        reason = f"the kernel takes a query rank that is a multiple of 128, not {query_rank}"
    return target.choose("latent_store", reason)


@functools.partial(
    jax.jit, static_argnames=("rank", "eps", "dtype", "target", "prefill", "kv_dtype")
)
def latent_store(
    ranks: jax.Array,
    norms: jax.Array,
    rotation: jax.Array,
    pool: Pool,
    places: jax.Array,
    scales: jax.Array | None = None,
    *,
    rank: int,
    eps: float,
    dtype: str,
    target: Target,
    prefill: bool,
    kv_dtype: str | None = None,
) -> tuple[jax.Array, Pool]:
    """Caches each token's latent and rotary key. Returns its normalised query [M, Q], and the pool.

    ranks     float32 partial sums [S, M, Q + C + T], or wider. C is `rank`.
    norms     float32 [Q + C]: RMS norm scales for the query and for the latent
    rotation  float32 [M, 2 T]: each value's cosine, then the sine that its neighbour is taken by
    places    int32 [B, W], as for `rope_store`. Rows past B * W are not cached.
    scales    float32 [2]: an fp8 pool holds its rows divided by the first
    """
    check_format(pool, kv_dtype, scales)
    arrays = (ranks, norms, rotation, pool, places, scales)
    if not choose_latent_store(target, len(norms) - rank, rank, rotation.shape[1] // 2).kernel:
        return reference.latent_store(*arrays, rank, eps, dtype, prefill)
    from pallas_kernels.latent import kernel

    return kernel.latent_store(*arrays, rank, eps, target)


@functools.partial(jax.jit, static_argnames=("width", "dtype", "target", "prefill", "kv_dtype"))
def latent_attention(
    queries: jax.Array,
    gains: jax.Array,
    rotation: jax.Array,
    weights: tuple[Experts, Experts],
    pool: Pool,
    table: jax.Array,
    starts: jax.Array,
    scales: jax.Array | None = None,
    *,
    width: int,
    dtype: str,
    target: Target,
    prefill: bool,
    kv_dtype: str | None = None,
) -> jax.Array:
    """Returns [M, H * V]. The pool must already hold these tokens.

    queries  float32 partial sums [S, M, H * D]. The last T of each head rotate.
    gains    float32 [M]: what multiplies each token's scores, the softmax scale included
    weights  for each head, its key matrix [C, D - T] and its value matrix [V, C]

    The others are as for `latent_store` and `paged_attention`, and so is the rule on bits.
    """
    check_format(pool, kv_dtype, scales)
    (keys, values), rows, batch = weights, queries.shape[1], len(starts)
    heads, (rank, plain), tokens = keys.count, keys.shape, batch * width
    product = functools.partial(reference.head_products, prefill=prefill)
    attend = functools.partial(reference.attend, prefill=prefill)
    if choose_matmul(target).native:
        product = functools.partial(native.head_products)
    if choose_matmul(target).kernel:
        from pallas_kernels.latent import kernel

        product = functools.partial(kernel.head_products, target=target)
    if on_kernel := choose_latent_attention(target, rank, rotation.shape[1] // 2).kernel:
        from pallas_kernels.latent import kernel

        attend = functools.partial(kernel.attend, target=target, prefill=prefill)

    if on_kernel and choose_matmul(target).kernel and not (prefill or plain % 32):
        q = kernel.decoded_queries(queries, gains, rotation, keys, target)
    else:
        q = total(queries)[:tokens].reshape(tokens, heads, -1).swapaxes(0, 1)
        parts = (
            product(q[..., :plain].astype(dtype), keys),
            reference.rotate(q[..., plain:], rotation[:tokens]),
        )
        q = (jnp.concatenate(parts, axis=-1) * gains[:tokens, None]).astype(dtype).swapaxes(0, 1)
    if width > 1:  # Otherwise any padding rows stay, which saves the copy that cuts them off.
        q = q[:tokens].reshape(batch, width, heads, -1).swapaxes(1, 2)
    q = pad_to(q.reshape(len(q), 1, heads * width, -1), query_rows(heads, width), q.shape[-1])
    both = None if scales is None else scales[jnp.zeros(2, int)]  # Keys and values are one row.
    mixed = attend(q, pool, table, starts, both, heads, width, rank)
    if choose_matmul(target).kernel and not any(size % ALIGN for size in values.shape):
        return kernel.value_products(pad_to(mixed[:rows], rows, heads * rank), values, target)
    out = product(mixed[:tokens].reshape(tokens, heads, rank).swapaxes(0, 1), values)
    out = out.swapaxes(0, 1).reshape(tokens, -1).astype(dtype)
    return pad_to(out, rows, out.shape[1])
