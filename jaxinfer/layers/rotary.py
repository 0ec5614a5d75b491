"""Rotary position frequencies and angles."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.layers.shapes import Rope, YarnScaling


def speeds_of(rope: Rope) -> np.ndarray:
    speeds = frequencies(rope.dims, rope.theta)
    if isinstance(rope.scaling, YarnScaling):
        speeds = stretch_by_ramp(speeds, rope.theta, *dataclasses.astuple(rope.scaling))
    elif rope.scaling is not None:
        speeds = stretch_long_waves(speeds, *dataclasses.astuple(rope.scaling))
    return for_neighbours(speeds) if rope.interleaved else speeds


def frequencies(head_dim: int, theta: float) -> np.ndarray:
    """float32 [D / 2], in radians a position."""
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    return 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)


def stretch_long_waves(
    base: np.ndarray, factor: float, low: float, high: float, context: int
) -> np.ndarray:
    """Llama 3's scaling, by how many turns a wave makes in the original context.

    Fewer than `low` turns: slowed by `factor`. More than `high`: unchanged. Between: a blend.
    """
    turns = context * base.astype(np.float64) / (2 * np.pi)
    kept = np.interp(turns, (low, high), (0.0, 1.0))
    return (base * (kept + (1 - kept) / factor)).astype(np.float32)


def stretch_by_ramp(
    base: np.ndarray, theta: float, factor: float, fast: float, slow: float, context: int
) -> np.ndarray:
    """YaRN's scaling: a blend that is linear in the pair's number.

    It runs from the last pair that makes `fast` turns in the original context, which is unchanged,
    to the first that makes at most `slow`, which is slowed by `factor`.
    """
    pairs = len(base)
    first, last = (pairs * math.log(context / (2 * math.pi * n), theta) for n in (fast, slow))
    first, last = max(math.floor(first), 0), min(math.ceil(last), 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 1), 0, 1)
    return (base * (1 - slowed + slowed / factor)).astype(np.float32)


def for_neighbours(speeds: np.ndarray) -> np.ndarray:
    """A speed for each value, where 2 i pairs with 2 i + 1. Signs leave both the same formula."""
    return np.stack([-speeds, speeds], axis=1).reshape(-1)


def rotation(positions: jax.Array, speeds: np.ndarray) -> jax.Array:
    """[M] -> float32 [M, 2 * len(speeds)]: cosines, then sines."""
    angles = positions.astype(jnp.float32)[:, None] * speeds
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
