import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from pallas_kernels import HOPPER, KV_FORMATS, PORTABLE, pool_type
from tests.support.kernels import error, f64, normal
from tests.support.kv_formats import ROUND_TRIPS, packed, unpacked

formats = pytest.mark.parametrize("kv_dtype", KV_FORMATS)


def round_trip(kv_dtype, x):
    x = jnp.asarray(x, jnp.float32)[None, None]
    return [f64(side)[0, 0] for side in unpacked(kv_dtype, packed(kv_dtype, x, x))]


@pytest.mark.parametrize(
    ("kv_dtype", "size"),
    [(name, size) for name in KV_FORMATS for size in (16, 256)]
    + [("bfp8", 24), ("q8k_tq3v", 8), ("q8k_tq3v", 64)],
)
def test_a_round_trip_equals_the_definition(kv_dtype, size):
    x = np.asarray(normal(0, 32, size)) * np.logspace(-3, 3, 32, dtype=np.float32)[:, None]
    for got, definition in zip(round_trip(kv_dtype, x), ROUND_TRIPS[kv_dtype], strict=True):
        want = definition(f64(x))
        assert (np.abs(got - want) <= 1e-6 * np.abs(want).max(-1, keepdims=True)).all()


@pytest.mark.optimised
def test_fp8_rounds_every_tie_to_even_and_saturates():
    grid = f64(np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn))
    ties = ((grid[1:] + grid[:-1]) / 2).astype(np.float32)
    x = np.concatenate([grid, ties, np.nextafter(ties, 0), np.nextafter(ties, 999), [465, np.inf]])
    x = np.concatenate([x, -x])[None]
    np.testing.assert_array_equal(round_trip("fp8", x)[0], ROUND_TRIPS["fp8"][0](x))


@pytest.mark.optimised
def test_bfp8_rounds_ties_to_even_and_saturates_without_raising_the_exponent():
    x, want = np.zeros((2, 3, 16))
    x[0, :5], want[0, :5] = [127.9, 0.5, 1.5, -2.5, -0.4], [127, 0, 2, -2, 0]
    x[1, :2], want[1, :2] = [-(2.0**127), 2.0**121], [-(2.0**127), 2.0**121]
    x[2, 0] = 1e-40
    np.testing.assert_array_equal(round_trip("bfp8", x)[0], want)


@pytest.mark.parametrize("outliers", [False, True])
def test_three_bit_values_lose_what_lloyd_max_predicts(outliers):
    x = f64(normal(0, 32, 256)) * (1 + 5 * outliers * (np.arange(256) % 16 == 3))
    keys, values = round_trip("q8k_tq3v", x)
    assert 0.031 < ((values - x) ** 2).sum() / (x**2).sum() < 0.036
    assert error(keys, x) < 0.03


@formats
@pytest.mark.optimised
def test_whatever_is_written_reads_back_finite(kv_dtype):
    x = np.tile(f64(normal(0, 16)), (32, 1))
    x[0], x[1], x[2], x[3] = 0, 3.4e38, 1e-30, np.nan
    x[4:7, 0] = np.nan, np.inf, -np.inf
    for side in round_trip(kv_dtype, x):
        assert np.isfinite(side).all()
        assert not side[[0, 3]].any()


@pytest.mark.parametrize(
    ("kv_dtype", "size", "expected"),
    [("fp8", 128, 256), ("bfp8", 128, 272), ("q8k_tq3v", 256, 358), ("q8k_tq3v", 64, 92)],
)
def test_a_pool_takes_the_formats_own_bytes(kv_dtype, size, expected):
    pool = pool_type(3, 5, size, jnp.bfloat16, HOPPER, kv_dtype)
    leaves = jax.tree.leaves(pool)
    assert {leaf.shape[:2] for leaf in leaves} == {(3, 5)}
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) == 3 * 5 * 64 * expected


@pytest.mark.parametrize(
    ("kv_dtype", "size", "reason"),
    [("int4", 64, "not int4"), ("fp8", 7, "even"), ("q8k_tq3v", 96, "not 96")],
)
def test_what_cannot_be_stored_is_refused(kv_dtype, size, reason):
    with pytest.raises(ValueError, match=reason):
        pool_type(1, 1, size, jnp.bfloat16, PORTABLE, kv_dtype)
