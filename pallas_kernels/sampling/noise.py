"""Gumbel noise from a counter-based hash, so that it needs no state and no JAX version."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

Seeds = tuple[jax.Array, jax.Array]  # uint32


def seeds_from(words: jax.Array) -> Seeds:
    """int32 [B, n] -> two of [B, 1]"""
    first, second = jnp.uint32(0x243F6A88), jnp.uint32(0x85A308D3)
    for word in jnp.hsplit(lax.bitcast_convert_type(words, jnp.uint32), words.shape[1]):
        first = _mix(first ^ word) + second
        second = _mix(second + first)
    return first, second


def gumbel(
    seeds: Seeds, ids: jax.Array, log1p: Callable[[jax.Array], jax.Array] = jnp.log1p
) -> jax.Array:
    bits = _mix(_mix(_mix(ids.astype(jnp.uint32)) ^ seeds[0]) + seeds[1])
    # Winners come from uniforms near zero, where float32 keeps all 32 bits.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-log1p(-uniform))


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's 32-bit finaliser: a bijection in which every bit affects every other."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
