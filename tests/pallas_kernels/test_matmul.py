import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import HOPPER, PORTABLE, gated_matmul, matmul, pack, stack, total
from pallas_kernels.formats.layouts import GRIDS, LAYOUTS
from pallas_kernels.matmul import reference
from pallas_kernels.weights import Packed, Stacked
from tests.support.kernels import (
    INTERPRETED,
    KERNEL,
    ON_GPU,
    TARGETS,
    THOROUGH,
    error,
    f64,
    lower_for_cuda,
    lowers_kernels,
    normal,
    on_gpu,
    run,
    slow_to_interpret,
    thorough,
)
from tests.support.ptx import kernel_values
from tests.support.weights import random_weight, weight_type

ALL = ["bfloat16", *LAYOUTS]
# One of each way to fetch and finish. test_decoders.py covers every decoder without a GPU.
SOME = ["bfloat16", "q4_0", "q4_k", "iq2_xxs", "nvfp4"]
BY_UNPACKING = dict.fromkeys(GRIDS, "bfloat16")  # They have no fused product, so are rounded.
formats = pytest.mark.parametrize("format", ALL if THOROUGH else SOME)


def values(w, target):
    """What the target multiplies by. Each rounds a packed weight in its own way."""
    if isinstance(w, Stacked):
        return np.concatenate([values(part, target) for part in w.parts])
    if isinstance(w, Packed) and target is KERNEL and ON_GPU:
        return kernel_values(w)
    exact = isinstance(w, Packed) and w.gain is not None and target is INTERPRETED
    return f64(jax.jit(lambda w: w.dequantize(jnp.float32 if exact else jnp.bfloat16))(w))


def product(x, w, target):
    return f64(x) @ values(w, target).T


def fitting(format, inputs):
    """Formats with blocks of 256 have no ragged sizes."""
    return -(-inputs // 256) * 256 if format in LAYOUTS and LAYOUTS[format].shared else inputs


@formats
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "prefill"), [(3, 104, 1600, False), (192, 72, 700, True)]
)
def test_matmul_equals_float64(format, target, rows, outputs, inputs, prefill):
    x = normal(0, rows, fitting(format, inputs), dtype=jnp.bfloat16)
    w = random_weight(1, (outputs, x.shape[1]), format, target)
    got = total(run(matmul, x, w, target=target, prefill=prefill))
    assert error(got, product(x, w, target)) < 1e-5


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "pair",
    [
        slow_to_interpret(("bfloat16",) * 2),
        ("q4_k", "q8_0"),
        slow_to_interpret(("iq2_xxs", "fp8")),
        thorough(("iq2_s", "iq3_s")),
    ],
)
@pytest.mark.parametrize(
    ("rows", "prefill", "narrow"), [(5, False, False), (6, False, True), (128, True, True)]
)
def test_gated_matmul_equals_float64(target, pair, rows, prefill, narrow):
    x = normal(0, rows, 768, dtype=jnp.bfloat16)
    gate, up = (random_weight(i, (96, 768), format, target) for i, format in enumerate(pair))
    opened = product(x, gate, target)
    want = opened / (1 + np.exp(-opened)) * product(x, up, target)
    target = dataclasses.replace(target, processors=132 if narrow else 1)
    assert error(run(gated_matmul, x, gate, up, target=target, prefill=prefill), want) < 2**-8


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("parts", "rows", "prefill"),
    [({"q4_k": 256, "q6_k": 64}, 8, False), ({"fp8": 72, "bfloat16": 40, "q5_1": 136}, 64, True)],
)
def test_a_stack_equals_its_parts_side_by_side(target, parts, rows, prefill):
    x = normal(0, rows, 512, dtype=jnp.bfloat16)
    w = stack([random_weight(n, (n, 512), format, target) for format, n in parts.items()])
    got = total(run(matmul, x, w, target=target, prefill=prefill))
    assert error(got, product(x, w, target)) < 1e-5


@pytest.mark.parametrize("format", [*SOME[:2], *map(thorough, SOME[2:])])
@pytest.mark.optimised
def test_a_rows_bits_ignore_its_neighbours(format):
    # The interpreter multiplies with XLA's dot, so it says nothing of the tensor cores' bits.
    target = KERNEL if ON_GPU else PORTABLE
    x, w = normal(0, 40, 768, dtype=jnp.bfloat16), random_weight(1, (128, 768), format, target)
    together = run(matmul, x, w, target=target, prefill=False)
    for rows in (slice(13, 14), slice(8, 24)):
        alone = run(matmul, x[rows], w, target=target, prefill=False)
        np.testing.assert_array_equal(alone, together[:, rows])


@pytest.mark.parametrize(
    "format",
    [
        *("q3_k", "q4_k", "q5_1", "q6_k", "fp8_block", "nvfp4", "iq2_xxs"),
        *map(thorough, ("q2_k", "q5_k", "iq4_nl", "iq4_xs", "mxfp4", "iq3_s", "q8_z")),
    ],
)
def test_an_accelerator_without_kernels_multiplies_few_rows_by_the_exact_values(format):
    target, inputs = HOPPER.without_kernels(), fitting(format, 700)
    x, w = normal(0, 2, inputs, dtype=jnp.bfloat16), random_weight(1, (72, inputs), format, target)
    unpacked = random_weight(1, w.shape, format, PORTABLE).dequantize
    want = f64(x) @ f64(jax.jit(unpacked, static_argnums=0)(BY_UNPACKING.get(format, "f4"))).T
    assert error(total(matmul(x, w, target=target, prefill=False)), want) < 1e-5


@pytest.mark.parametrize("target", [PORTABLE, HOPPER.without_kernels()])
def test_the_portable_path_unpacks_a_large_weight_in_slabs(target, monkeypatch):
    monkeypatch.setattr(reference, "MOST_UNPACKED", 3 * 64 * 256)  # 10 panels, in 4 slabs of 3.
    x = normal(0, 3, 256, dtype=jnp.bfloat16)
    w = random_weight(1, (600, 256), "nvfp4", target)
    traced = jax.jit(lambda x, w: reference.matmul(x, w)).trace(x, w)
    assert "[640,256]" not in str(traced.jaxpr)
    assert error(traced.lower().compile()(x, w), product(x, w, PORTABLE)) < 1e-5


@pytest.mark.optimised
def test_a_weight_that_the_cpu_takes_in_uneven_blocks():
    x = normal(0, 9, 970, dtype=jnp.bfloat16)
    w = pack(normal(1, 5003, 970), "bfloat16", PORTABLE)
    got = matmul(x, w, target=PORTABLE, prefill=False)[0]
    assert error(got, product(x, w, PORTABLE)) < 1e-5
    if jax.default_backend() == "cpu":
        alone = matmul(x[8:], w, target=PORTABLE, prefill=False)[0]
        np.testing.assert_array_equal(alone, got[8:])


@on_gpu
@formats
@pytest.mark.parametrize(("counts", "prefill"), [((256, 32, 8), False), ((1024, 64), True)])
def test_a_real_shape_is_right_and_exact(format, counts, prefill):
    x = normal(0, counts[0], 4096, dtype=jnp.bfloat16)
    w = random_weight(1, (6144, 4096), format, KERNEL)
    results = [matmul(x[-rows:], w, target=KERNEL, prefill=prefill) for rows in counts]
    exact = jnp.dot(x.astype(jnp.float32), w.dequantize(jnp.float32).T, precision="highest")
    assert error(total(results[0]), exact) < 2**-7  # The weights are rounded to bfloat16.
    for rows, result in zip(counts[1:], results[1:], strict=True):
        np.testing.assert_array_equal(result, results[0][:, -rows:])


@lowers_kernels
@pytest.mark.parametrize("format", SOME)
@pytest.mark.parametrize(("rows", "prefill"), [(1, False), (1024, True)])
def test_lowers_for_cuda(format, rows, prefill):
    x = jax.ShapeDtypeStruct((rows, 5120), jnp.bfloat16)
    w, other = (weight_type((25600, 5120), name, HOPPER) for name in (format, "q6_k"))
    assert "mosaic_gpu" in lower_for_cuda(matmul, x, stack([w, other]), prefill=prefill)
    assert "mosaic_gpu" in lower_for_cuda(gated_matmul, x, w, w, prefill=prefill)
