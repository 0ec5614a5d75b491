"""The sampling op, in each of its forms, against the search that meshes run."""

import jax
import numpy as np
import pytest

import pallas_kernels as ops
from jaxinfer.engine.runner import Sampling
from jaxinfer.runtime import slots
from jaxinfer.steps.sampling import Settings, sample
from tests.support.kernels import ALL_TARGETS, ON_GPU, run

pytestmark = [pytest.mark.optimised, pytest.mark.parametrize("target", ALL_TARGETS)]
VOCAB = 248_320 if ON_GPU else 2_001
search = jax.jit(lambda logits, rows: sample(logits, Settings(rows)))


def by_op(x, rows, target):
    settings = Settings(rows)
    return np.asarray(run(ops.sample, x, settings.words, settings.filters, target=target))


def case(seed, top_ks):
    """Eight rows: flat, peaked, coarse enough to tie, mostly masked, and crowded together."""
    rng = np.random.default_rng(seed)
    x = rng.normal(0, rng.choice([1, 4], (8, 1)), (8, VOCAB)).astype(np.float32)
    x[1], x[2] = np.round(x[1] * 4), np.where(rng.random(VOCAB) < 20 / VOCAB, x[2], -np.inf)
    x[3, -200:] += 20
    x[4, :: 4096 if ON_GPU else 128] += 20  # The kernel finds them all in one column.
    if seed % 3 == 0:
        x[0] = np.minimum(x[0], 0)  # Half of all tokens tie at the top.
    settings = [
        Sampling(
            temperature=rng.choice([0, 0.3, 1, 1, 5]),
            top_k=rng.choice(top_ks),
            top_p=rng.choice([0.3, 0.9, 1]),
            min_p=rng.choice([0, 0, 0.2]),
            seed=int(rng.integers(2**62)),
        )
        for _ in x
    ]
    return x, np.array([slots.slot_entries(s, [1], []) for s in settings], np.int32)


@pytest.mark.parametrize("top_ks", [[0], [1, 5, 40, 500, 10**6]])
def test_it_gives_the_searchs_tokens(target, top_ks):
    for seed in range(100 if ON_GPU else 3 if target.interpret else 24):
        x, rows = case(seed, top_ks)
        np.testing.assert_array_equal(by_op(x, rows, target), search(x, rows))


def test_rows_that_are_not_finite_get_some_token_and_spoil_no_other(target):
    x, rows = case(1, [0, 40])
    x[0], x[1, 5], x[2], x[3, ::2] = np.nan, np.inf, -np.inf, np.nan
    tokens = by_op(x, rows, target)
    assert (tokens >= 0).all() and (tokens < VOCAB).all()
    np.testing.assert_array_equal(tokens[4:], search(x, rows)[4:])
