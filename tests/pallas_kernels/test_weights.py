import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Backend, pack
from tests.support.kernels import normal

GGML = {"q8_0": gguf.GGMLQuantizationType.Q8_0, "q4_0": gguf.GGMLQuantizationType.Q4_0}
packed = jax.jit(pack, static_argnums=(1, 2))


@pytest.mark.parametrize("format", GGML)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_packing_equals_the_gguf_package(format, dtype):
    values = (normal(0, 200, 576) * 0.05).astype(dtype).at[3, 32:64].set(0)
    blocks = gguf.quants.quantize(np.asarray(values, np.float32), GGML[format])
    want = gguf.quants.dequantize(blocks, GGML[format])
    weight = packed(values, format, Backend.PORTABLE)
    np.testing.assert_array_equal(weight.dequantize(jnp.float32), want)
    ids = np.array([199, 0, 64, 3])
    np.testing.assert_array_equal(weight.rows(jnp.asarray(ids)), want[ids])


@pytest.mark.parametrize("backend", [Backend.PORTABLE, Backend.PALLAS])
def test_bfloat16_comes_back_unchanged(backend):
    values = normal(0, 70, 100, dtype=jnp.bfloat16)
    weight, ids = packed(values, "bfloat16", backend), jnp.array([69, 0, 5])
    np.testing.assert_array_equal(weight.dequantize(jnp.float32), values.astype(jnp.float32))
    np.testing.assert_array_equal(weight.rows(ids), values[ids].astype(jnp.float32))


@pytest.mark.parametrize(("format", "bits"), [("q8_0", 8.5), ("q4_0", 4.5), ("bfloat16", 16)])
def test_an_aligned_weight_takes_the_bytes_of_its_format(format, bits):
    weight = packed(normal(0, 256, 384), format, Backend.PALLAS)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(weight)) == 256 * 384 * bits / 8
