"""Small array helpers that the ops share."""

import jax
import jax.numpy as jnp


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_to(x: jax.Array, *sizes: int) -> jax.Array:
    """Appends zeros so that the last axes have these sizes."""
    shape = x.shape[: x.ndim - len(sizes)] + sizes
    if shape == x.shape:
        return x
    return jnp.pad(x, [(0, want - have) for have, want in zip(x.shape, shape, strict=True)])


def spread(x: jax.Array, places: jax.Array | None) -> jax.Array:
    """x's columns in the order of `places`, if any, with zeros for those past its end."""
    return x if places is None else x.at[:, places].get(mode="fill", fill_value=0)


def rounded(x: jax.Array) -> jax.Array:
    """x, kept from fusing with a later addition into a multiply-add, which rounds only once.

    Whether the two would fuse depends on the batch's shape. XLA:CPU drops optimization barriers
    before it decides, but it cannot drop a clamp.
    """
    return jnp.maximum(x, jnp.finfo(x.dtype).min)


def halving_sum(x: jax.Array) -> jax.Array:
    """Sums the last axis, which it keeps, in an order that only that axis's size decides.

    XLA picks the order of a `sum` from the whole shape, so a row's bits would follow the batch.
    """
    x = pad_to(x, 1 << (x.shape[-1] - 1).bit_length())
    while x.shape[-1] > 1:
        half = x.shape[-1] // 2
        x = x[..., :half] + x[..., half:]
    return x
