import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from pallas_kernels import logprobs
from tests.support.kernels import (
    KERNEL,
    TARGETS,
    f64,
    lower_for_cuda,
    lowers_kernels,
    normal,
    on_gpu,
    run,
)


def check(x, tokens, wanted, candidates, target, most=6):
    arrays = (jnp.asarray(x), jnp.int32(tokens), jnp.int32(wanted))
    got = run(logprobs, *arrays, most=most, candidates=candidates, target=target)
    assert got.finite.all()
    for row, (token, needs) in enumerate(zip(tokens, wanted, strict=True)):
        exact = log_softmax(f64(x[row]))
        ids = np.argsort(-x[row, :candidates], kind="stable")[: max(needs - 1, 0)]
        unused = (0, most - len(ids))
        np.testing.assert_array_equal(got.top_ids[row], np.pad(ids, unused))
        np.testing.assert_allclose(got.top[row], np.pad(exact[ids], unused), 1e-6, 2e-6)
        np.testing.assert_allclose(got.chosen[row], exact[token] * (needs > 0), 1e-6, 2e-6)
    assert (got.top <= 0).all()
    return got


@pytest.mark.parametrize("target", TARGETS)
def test_logprobs_equal_float64_with_ties_to_the_lower_id(target):
    x = 3 * np.array(normal(0, 5, 300))
    x[0, [290, 3, 200, 4, 130]] = 20  # Ties within a chunk, and across chunks.
    x[0, 295], x[1] = 30, x[1] - 100  # The first is no candidate. Padding would beat the second.
    check(x, [295, 299, 0, 7], [7, 3, 1, 0], 293, target)


@pytest.mark.parametrize("target", TARGETS)
def test_a_vocabulary_may_have_fewer_candidates_than_are_wanted(target):
    check(np.array(normal(0, 1, 5)), [4], [7], 3, target)


@pytest.mark.parametrize("target", TARGETS)
def test_a_row_that_is_not_finite_is_reported_whether_or_not_logprobs_are_wanted(target):
    x = normal(0, 4, 200).at[0, 199].set(jnp.nan).at[1, 0].set(-jnp.inf).at[2, 130].set(jnp.inf)
    arrays = (x, jnp.zeros(4, jnp.int32), jnp.int32([3, 0, 3, 0]))
    got = run(logprobs, *arrays, most=2, candidates=200, target=target)
    assert got.finite.tolist() == [False, False, False, True]
    assert ((got.top_ids >= 0) & (got.top_ids < 200)).all()


@on_gpu
@pytest.mark.parametrize("size", [32003, 131072, 248320, 262208])
def test_real_vocabularies_are_right_and_exact(size):
    x = 4 * np.array(normal(0, 33, size))
    x[0], x[1, -300:], x[2, -1] = np.round(x[0]), x[1, -300:] + 20, 100
    tokens, wanted = [size - 1 - row for row in range(33)], [21 - row % 22 for row in range(33)]
    together = check(x, tokens, wanted, size - 100, KERNEL, most=20)
    alone = check(x[:8], tokens[:1], wanted[:1], size - 100, KERNEL, most=20)
    for one, every in zip(alone, together, strict=True):
        np.testing.assert_array_equal(one, every[:1])


@lowers_kernels
def test_lowers_for_cuda():
    x, ints = jax.ShapeDtypeStruct((8, 248320), jnp.float32), jax.ShapeDtypeStruct((1,), jnp.int32)
    assert "mosaic_gpu" in lower_for_cuda(logprobs, x, ints, ints, most=20, candidates=248077)
