"""A layer's result, with its last sums left for the op that reads it. That saves a kernel."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from pallas_kernels.arrays import pad_to, rounded


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixture:
    """Stands for [M, N]: each token's experts times their shares, and zeros after the tokens."""

    # float32 partial sums [S, R, N or more]. Rows that no token names may hold anything.
    results: jax.Array
    # int32 [tokens, chosen]: rows of `results`. None for one token, whose rows are evenly spaced.
    places: jax.Array | None
    shares: jax.Array  # float32 [tokens, chosen], and one more column if there is a `shared`.
    shared: jax.Array | None  # The partial sums [S, M, N] of an expert that every token takes.
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @property
    def chosen(self) -> int:
        return self.shares.shape[1] - (self.shared is not None)

    def lone_place(self, rank: int) -> int:
        return rank * (self.results.shape[1] // self.chosen)

    def total(self) -> jax.Array:
        terms = [total(self._rows(rank))[:, : self.shape[1]] for rank in range(self.chosen)]
        if self.shared is not None:
            terms.append(total(self.shared[:, : len(self.shares)]))
        scaled = (
            rounded(x * share[:, None]) for x, share in zip(terms, self.shares.T, strict=True)
        )
        return pad_to(functools.reduce(jnp.add, scaled), *self.shape)

    def _rows(self, rank: int) -> jax.Array:
        if self.places is None:
            return self.results[:, None, self.lone_place(rank)]
        return self.results.at[:, self.places[:, rank]].get(mode="clip")


# An array is float32 [S, M, N], whose S parts add up to the result. A tuple is its members' sum.
Partials = jax.Array | Mixture | tuple["Partials", ...]


def total(partials: Partials) -> jax.Array:
    """Adds them in order."""
    if isinstance(partials, Mixture):
        return partials.total()
    parts = map(total, partials) if isinstance(partials, tuple) else list(partials)
    return functools.reduce(jnp.add, parts)
