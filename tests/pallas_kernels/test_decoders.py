"""The assembly that decodes each layout, run in NumPy. test_matmul.py ties that to the GPU."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import HOPPER, decode, repack
from pallas_kernels.formats.layouts import GRIDS, LAYOUTS
from tests.support.kernels import f64
from tests.support.ptx import kernel_values
from tests.support.weights import random_weight

ROUNDING = 2**-8  # The most by which rounding to bfloat16 changes a value.
ROUNDINGS = {"q4_0": 2, "q5_0": 2, "q8_0": 2, "q8_z": 2, "q6_k": 3, "fp8_block": 2}
ROUNDINGS |= {"q3_k": 3, "iq4_nl": 2, "iq4_xs": 3} | dict.fromkeys(GRIDS, 3)
WITH_MINIMA = {"q4_1": 1, "q5_1": 1, "q2_k": 2, "q4_k": 2, "q5_k": 2}  # Roundings in each term.


@pytest.mark.parametrize("format", LAYOUTS)
def test_a_decoder_only_rounds(format):
    weight = random_weight(0, (128, 512), format, HOPPER)
    got, want = kernel_values(weight), f64(weight.dequantize(jnp.float32))
    if format in WITH_MINIMA:  # Two rounded terms cancel, so the error follows their sizes.
        layout = LAYOUTS[format]
        fields = layout.unpack(weight.words)
        low = f64(layout.values({**fields, "codes": 0 * fields["codes"]}))
        terms = WITH_MINIMA[format] * (np.abs(want - low) + np.abs(low))
        assert (np.abs(got - want) <= ROUNDING * (terms + np.abs(want))).all()
    else:  # The other formats' values are exact in bfloat16, and a float32 gain comes after.
        np.testing.assert_allclose(got, want, rtol=ROUNDINGS.get(format, 0) * ROUNDING + 2**-24)


@pytest.mark.parametrize("format", GRIDS)
def test_half_the_copies_of_a_table_give_the_same_values(format):
    weight = random_weight(0, (128, 512), format, HOPPER)
    other = next(name for name in GRIDS if name != format)
    np.testing.assert_array_equal(kernel_values(weight, beside=other), kernel_values(weight))


def test_every_fp8_code_is_exact():
    codes = np.resize([code for code in range(256) if code & 127 != 127], (64, 256)).astype("u1")
    weight = repack("fp8", (codes, np.ones(64, "f4")), codes.shape, HOPPER)
    np.testing.assert_array_equal(kernel_values(weight), f64(codes.view(jnp.float8_e4m3fn)))


def test_every_nvfp4_code_is_exact_under_every_scale():
    scales = np.array([[scale] for scale in range(256) if scale & 127 != 127], "u1")
    codes = np.tile(np.arange(0, 16, 2) | np.arange(1, 16, 2) << 4, (254, 1)).astype("u1")
    arrays = (codes, scales, np.ones(254, "f4"))
    want = f64(np.arange(16, dtype="u1").view(jnp.float4_e2m1fn)) * f64(
        scales.view("float8_e4m3fn")
    )
    np.testing.assert_array_equal(decode("nvfp4", arrays, (254, 16)), want)
    np.testing.assert_array_equal(kernel_values(repack("nvfp4", arrays, (254, 16), HOPPER)), want)


def test_every_q8_z_code_is_exact_under_every_zero_point():
    blocks, numbers = np.zeros((256, 8, 35), "u1"), np.arange(256)
    blocks[..., :2] = np.array([1], "f2").view("u1")
    blocks[..., 2], blocks[..., 3:] = numbers[:, None], numbers.reshape(8, 32)
    arrays, want = (blocks.reshape(256, -1),), numbers - numbers[:, None]
    np.testing.assert_array_equal(decode("q8_z", arrays, want.shape), want)
    np.testing.assert_array_equal(kernel_values(repack("q8_z", arrays, want.shape, HOPPER)), want)


@pytest.mark.parametrize("d", [2.0**-24, 2.0**15, 0.0])
@pytest.mark.parametrize(
    ("format", "size", "at"), [("q8_0", 34, 0), ("q8_z", 35, 0), ("q6_k", 210, 208)]
)
def test_the_ends_of_float16_neither_overflow_nor_vanish(format, size, at, d):
    blocks = np.random.default_rng(0).integers(0, 256, (64, size), "u1")
    blocks[:, at : at + 2] = np.array([d], "f2").view("u1")
    shape = (64, 256 if format == "q6_k" else 32)
    got = kernel_values(repack(format, (blocks,), shape, HOPPER))
    np.testing.assert_allclose(got, decode(format, (blocks,), shape), rtol=ROUNDING)
