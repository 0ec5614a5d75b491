import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Backend, gated_matmul, matmul, pack, total
from tests.support.kernels import (
    BACKENDS,
    KERNEL,
    ON_HOPPER,
    error,
    f64,
    lower_for_cuda,
    lowers_kernels,
    normal,
    on_hopper,
    run,
)

formats = pytest.mark.parametrize("format", ["bfloat16", "q8_0", "q4_0"])
packed = jax.jit(pack, static_argnums=(1, 2))


def weight(seed, outputs, inputs, format, backend):
    return packed(normal(seed, outputs, inputs) * inputs**-0.5, format, backend)


def product(x, w):
    return f64(x) @ f64(w.dequantize(jnp.bfloat16)).T


@formats
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "prefill"),
    [(3, 100, 576, False), (16, 64, 1024, False), (192, 70, 200, True), (8, 64, 1024, True)],
)
def test_matmul_equals_float64(format, backend, rows, outputs, inputs, prefill):
    x, w = normal(0, rows, inputs, dtype=jnp.bfloat16), weight(1, outputs, inputs, format, backend)
    got = total(run(matmul, x, w, backend=backend, prefill=prefill))
    assert error(got, product(x, w)) < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("pair", [("bfloat16",) * 2, ("q4_0", "q4_0"), ("q4_0", "q8_0")])
@pytest.mark.parametrize(("rows", "prefill"), [(5, False), (128, True)])
def test_gated_matmul_equals_float64(backend, pair, rows, prefill):
    x = normal(0, rows, 576, dtype=jnp.bfloat16)
    gate, up = (weight(seed, 96, 576, format, backend) for seed, format in enumerate(pair, 1))
    want = product(x, gate) / (1 + np.exp(-product(x, gate))) * product(x, up)
    assert error(run(gated_matmul, x, gate, up, backend=backend, prefill=prefill), want) < 2**-8


@formats
def test_a_rows_bits_ignore_its_neighbours(format):
    # The interpreter multiplies with XLA's dot, so it says nothing of the tensor cores' bits.
    backend = Backend.PALLAS if ON_HOPPER else Backend.PORTABLE
    x, w = normal(0, 40, 768, dtype=jnp.bfloat16), weight(1, 128, 768, format, backend)
    together = run(matmul, x, w, backend=backend, prefill=False)
    for rows in (slice(13, 14), slice(8, 24)):
        alone = run(matmul, x[rows], w, backend=backend, prefill=False)
        np.testing.assert_array_equal(alone, together[:, rows])


def test_a_weight_that_the_cpu_takes_in_uneven_blocks():
    x = normal(0, 9, 970, dtype=jnp.bfloat16)
    w = weight(1, 5003, 970, "bfloat16", Backend.PORTABLE)
    got = matmul(x, w, backend=Backend.PORTABLE, prefill=False)[0]
    assert error(got, product(x, w)) < 1e-5
    if jax.default_backend() == "cpu":
        alone = matmul(x[8:], w, backend=Backend.PORTABLE, prefill=False)[0]
        np.testing.assert_array_equal(alone, got[8:])


@on_hopper
@formats
@pytest.mark.parametrize(("counts", "prefill"), [((256, 32, 8), False), ((1024, 256, 64), True)])
def test_a_real_shape_is_right_and_exact(format, counts, prefill):
    x, w = normal(0, counts[0], 4096, dtype=jnp.bfloat16), weight(1, 6144, 4096, format, KERNEL)
    results = [matmul(x[-rows:], w, backend=KERNEL, prefill=prefill) for rows in counts]
    assert error(total(results[0]), product(x, w)) < 1e-5
    for rows, result in zip(counts[1:], results[1:], strict=True):
        np.testing.assert_array_equal(result, results[0][:, -rows:])


@lowers_kernels
@formats
@pytest.mark.parametrize(("rows", "prefill"), [(1, False), (32, False), (1024, True)])
def test_lowers_for_cuda(format, rows, prefill):
    x = jax.ShapeDtypeStruct((rows, 5120), jnp.bfloat16)
    w = packed.eval_shape(jax.ShapeDtypeStruct((25600, 5120), x.dtype), format, Backend.PALLAS)
    assert "mosaic_gpu" in lower_for_cuda(matmul, x, w, prefill=prefill)
    assert "mosaic_gpu" in lower_for_cuda(gated_matmul, x, w, w, prefill=prefill)
