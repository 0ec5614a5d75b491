import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.layers.attention import Attention, Placement
from jaxinfer.layers.batch import Batch, Capacity, Compute
from jaxinfer.layers.shapes import AttentionShape, Rope
from pallas_kernels import PORTABLE, pack, total
from tests.support.kernels import error, normal

TOKENS, SIZE = 8, 16
# Keys far below E4M3's smallest value, and values far above its largest.
MAGNITUDES = {"q_proj": 2.0**14, "k_proj": 2.0**-14, "v_proj": 2.0**12, "o_proj": 1.0}


def attend(kv_dtype, kv_scales):
    def tensor(name, shape):
        part = name.split(".")[1]
        if part.endswith("_scale"):
            return jnp.full(shape, 0.03 * MAGNITUDES[part.replace("scale", "proj")])
        return normal(list(MAGNITUDES).index(part), *shape) * MAGNITUDES[part] / SIZE**0.5

    def provide(spec):
        values = jnp.concatenate([tensor(*source) for source in spec.sources])
        return pack(values, "float32", PORTABLE) if spec.is_matrix else values

    @jax.jit
    def forward(x):
        shape = AttentionShape(1, 1, SIZE, Rope(SIZE, 1e4))
        layer = Attention(provide, "attention", SIZE, shape, 1e-6, kv_scales)
        compute = Compute(PORTABLE, "float32", kv_dtype=kv_dtype)
        zero = jnp.zeros(1, int)
        batch = Batch(jnp.zeros((1, TOKENS), int), zero, zero, zero[None], compute)
        unturned = jnp.tile(jnp.arange(SIZE) < SIZE // 2, (TOKENS, 1)).astype(jnp.float32)
        pool = jax.tree.map(jnp.zeros_like, layer.state_type(Capacity(1, 1), compute))
        return total(layer(x, pool, batch, Placement(unturned, batch.places()))[0])

    return forward(normal(9, TOKENS, SIZE))


def test_a_checkpoints_scales_serve_fp8_and_no_other_format():
    exact = attend(None, kv_scales=True)
    assert error(attend("fp8", kv_scales=True), exact) < 0.1
    assert error(attend("fp8", kv_scales=False), exact) > 0.5
    np.testing.assert_array_equal(attend("bfp8", kv_scales=True), attend("bfp8", kv_scales=False))
