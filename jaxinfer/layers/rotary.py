"""Rotary position frequencies and angles."""

import jax
import jax.numpy as jnp
import numpy as np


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


def rotation(positions: jax.Array, speeds: np.ndarray) -> jax.Array:
    """[M] -> float32 [M, D]: cosines, then sines."""
    angles = positions.astype(jnp.float32)[:, None] * speeds
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
