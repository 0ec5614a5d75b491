"""The native library's products. Its other ops are tested beside their GPU kernels."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import (
    PORTABLE,
    BiasedGlu,
    Experts,
    decode,
    encoded_types,
    gated_matmul,
    matmul,
    mix_experts,
    pack,
    packing,
    repack,
    squared_matmul,
    stack,
    total,
)
from pallas_kernels.formats import lanes
from pallas_kernels.formats.encodings import ENCODINGS
from pallas_kernels.formats.layouts import LAYOUTS
from pallas_kernels.formats.random import random_encoded
from pallas_kernels.native import ops
from pallas_kernels.native.library import library
from tests.support.kernels import NATIVE, error, f64, normal

pytestmark = pytest.mark.native

SHAPE = (40, 768)
ON_THE_CPU = {"target": NATIVE, "prefill": False}
UNROUNDED = ("bfloat16", "fp8", "fp8_block")
SIXTEEN_BITS = ("q8_0", "q8_z", "bfp8", "iq4_nl", "iq4_xs")


@functools.cache
def sample(format, shape=SHAPE):
    """A weight, its values as the file's own decoder gives them, and the weight's own rows."""

    @jax.jit
    def make():
        arrays = random_encoded(jax.random.key(0, impl="rbg"), format, shape)
        if format == "bfloat16":
            weight = pack(arrays[0], format, NATIVE)
        else:
            weight = repack(format, arrays, shape, NATIVE)
        return weight, decode(format, arrays, shape)

    weight, values = make()
    return weight, f64(values)


def as_multiplied(x, format):
    """Each 32 inputs become integers of 8 or 16 bits, with one scale."""
    if format in UNROUNDED:
        return f64(x)
    top = np.float32(32767 if format in SIXTEEN_BITS else 127)
    blocks = np.pad(f64(x), ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)
    peaks = np.abs(blocks).max(axis=-1, keepdims=True).clip(1e-30)
    rounded = np.rint(blocks * (top / peaks.astype(np.float32))) * peaks / top
    return rounded.reshape(len(x), -1)[:, : x.shape[1]]


def product(x, format, values):
    return as_multiplied(x, format) @ values.T


def inputs(rows, size=SHAPE[1]):
    return normal(0, rows, size, dtype=jnp.bfloat16)


def test_the_library_passes_its_self_test_and_has_every_layout():
    assert not library().problem
    assert set(library().formats) == {"bfloat16", *LAYOUTS}


@pytest.mark.parametrize("format", ["bfloat16", *LAYOUTS])
def test_a_product_equals_float64_and_a_rows_bits_ignore_its_neighbours(format):
    size = 768 if format in LAYOUTS and LAYOUTS[format].shared else 600
    weight, values = sample(format, (40, size))
    x = inputs(71, size).at[3, 32:64].set(0).at[5].set(3)  # The last sum is the largest possible.
    both = jax.jit(lambda x, w: [matmul(rows, w, **ON_THE_CPU)[0] for rows in (x, x[1:])])
    got, shifted = both(x, weight)
    assert error(got, product(x, format, values)) < 1e-5
    assert error(got[6:], f64(x[6:]) @ values.T) < 0.01
    np.testing.assert_array_equal(shifted, got[1:])  # Rows 68 to 70 are in no tile, and 64 moves.


@pytest.mark.parametrize("format", ["q4_0", "q5_0", "q6_k", "q8_0", "mxfp4"])
def test_the_largest_codes_and_inputs_overflow_no_sum(format):
    (blocks,), shape = encoded_types(format, (16, 256)), (16, 256)
    part = ENCODINGS[format].parts[0]
    blocks = np.full(blocks.shape, {"q8_0": 127, "mxfp4": 0x77}.get(format, 255), np.uint8)
    blocks.reshape(16, -1, part.size)[..., slice(*part.scales)] = (
        0x7F if format == "mxfp4" else 0x3C
    )

    @jax.jit
    def both(blocks, x):
        weight = repack(format, (blocks,), shape, NATIVE)
        return matmul(x, weight, **ON_THE_CPU)[0], decode(format, (blocks,), shape)

    x = jnp.asarray([[1], [-1], [1], [-1], [1]], jnp.bfloat16).repeat(256, axis=1)
    got, values = both(blocks, x)
    assert error(got, f64(x) @ f64(values).T) < 1e-5


@pytest.mark.parametrize("format", ["bfloat16", "q4_k", "fp8_block", "nvfp4", "iq3_s"])
def test_a_weight_gives_back_its_values(format):
    size = 768 if format in LAYOUTS and LAYOUTS[format].shared else 600
    (weight, values), ids = sample(format, (40, size)), np.array([39, 0, 16, 3])
    whole, rows = jax.jit(lambda w, ids: (w.dequantize(jnp.float32), w.rows(ids)))(weight, ids)
    np.testing.assert_array_equal(whole, values)
    np.testing.assert_array_equal(rows, values[ids])


@pytest.mark.parametrize("encoding", [name for name, one in ENCODINGS.items() if one.affine])
def test_the_library_rearranges_any_bytes_as_the_layout_says(encoding):
    """The last panel is part empty, and so is the last span if blocks are smaller."""
    described, rng = ENCODINGS[encoding], np.random.default_rng(0)
    shape = (21, 512 + max(part.columns for part in described.parts))
    types = encoded_types(encoding, shape)[: len(described.parts)]
    parts = [rng.integers(0, 256, one.shape, np.uint8) for one in types]
    got = jax.jit(lambda *parts: ops.shuffle(encoding, parts, shape))(*parts)
    whole = encoded_types(encoding, (32, got.shape[1] * lanes.span(described.layout)[0]))
    padded = [
        np.pad(x, [(0, 11), (0, one.shape[1] - x.shape[1])])
        for x, one in zip(parts, whole, strict=False)
    ]
    np.testing.assert_array_equal(got, lanes.pack(described.layout, described.fields_of(padded)))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_weight_takes_little_more_than_its_encoding(encoding):
    def size(tree):
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    held = size(packing.repacked_type(encoding, (64, 512), NATIVE))
    most = 1.11 if encoding == "fp8_block" or encoding.startswith("iq") else 1.02
    assert held <= most * size(encoded_types(encoding, (64, 512)))


def test_a_stack_and_the_activations_take_any_mix_of_formats():
    x, formats = inputs(6), ("q4_k", "iq4_xs", "bfloat16")
    weights, values = zip(*map(sample, formats), strict=True)
    a, b, _ = wanted = [product(x, *pair) for pair in zip(formats, values, strict=True)]
    assert error(matmul(x, stack(weights), **ON_THE_CPU)[0], np.hstack(wanted)) < 1e-5
    assert error(gated_matmul(x, *weights[:2], **ON_THE_CPU), a / (1 + np.exp(-a)) * b) < 2**-8
    assert error(squared_matmul(x, weights[0], **ON_THE_CPU), np.maximum(a, 0) ** 2) < 2**-8


@pytest.mark.parametrize("format", ["q4_k", "iq4_xs", "bfloat16"])
def test_an_input_that_is_not_finite_spoils_its_own_row_and_no_other(format):
    x, weight = inputs(6), sample(format)[0]
    spoilt = x.at[1, 700].set(jnp.nan).at[4, 5].set(-jnp.inf)
    for op in (
        lambda x: matmul(x, weight, **ON_THE_CPU)[0],
        lambda x: gated_matmul(x, weight, weight, **ON_THE_CPU),
    ):
        got, clean = f64(op(spoilt)), f64(op(x))
        assert not np.isfinite(got[[1, 4]]).any()
        np.testing.assert_array_equal(got[[0, 2, 3, 5]], clean[[0, 2, 3, 5]])


@pytest.mark.parametrize("kind", ["gated", "squared", "biased", "ordered"])
def test_experts_equal_their_own_products(kind):
    count, tokens, size, inner = 5, 70, 96, 72
    rng = np.random.default_rng(0)
    shapes = [(inner, size)] * (1 if kind == "squared" else 2) + [(size, inner)]
    values = [normal(i, count, *shape, dtype=jnp.bfloat16) / 8 for i, shape in enumerate(shapes)]
    # Expert 0 takes more rows than one group holds, expert 4 none, and some are another rank's.
    ids = np.stack([np.zeros(tokens, np.int32), rng.choice([-1, 1, 2, 3], tokens)], axis=1)
    biases = (normal(i, count, n) for i, n in enumerate((inner, inner, size)))
    glu = BiasedGlu(*biases, 1.7, 2.0) if kind == "biased" else None
    orders = (
        rng.permuted(np.tile(np.arange(size), (count, 1)), axis=1) if kind == "ordered" else None
    )

    @functools.partial(jax.jit, static_argnums=0)
    def mixed(target, x, ids, shares):
        one = functools.partial(pack, format="bfloat16", target=target)
        *first, down = (Experts(jax.lax.map(one, each)) for each in values)
        how = {"orders": orders, "sets": 2, "target": target, "prefill": False}
        return total(mix_experts(x, ids, shares, tuple(first), down, None, glu, **how))

    x, shares = inputs(tokens, size), normal(9, tokens, 2)
    got = mixed(NATIVE, x, ids, shares)
    assert error(got, mixed(PORTABLE, x, ids, shares)) < 2**-8
    if kind == "gated":
        np.testing.assert_array_equal(mixed(NATIVE, x[9:10], ids[9:10], shares[9:10]), got[9:10])


def test_quantised_experts_have_their_own_gains():
    (weight, values), x = sample("nvfp4", (40, 600)), inputs(3, 600)
    both = jax.tree.map(lambda a: jnp.stack([a, a * 2 if a.dtype == jnp.float32 else a]), weight)
    got = ops.product(x, (Experts(both),), ids=jnp.array([[1, 0]] * 3)).reshape(3, 2, -1)
    assert error(got, product(x, "nvfp4", values)[:, None] * [[2], [1]]) < 1e-5


def test_arrays_that_do_not_belong_together_are_refused():
    weight = sample("q4_k")[0]
    with pytest.raises(ValueError, match="rows of 512 cannot multiply"):
        matmul(inputs(1, 512), weight, **ON_THE_CPU)
    cut = jax.tree.map(lambda words: words[:2], weight)
    with pytest.raises(jax.errors.JaxRuntimeError, match="wrong shape"):
        matmul(inputs(1), cut, **ON_THE_CPU).block_until_ready()


THREADED = """
import hashlib, sys, threading, jax, numpy as np
import pallas_kernels as ops
from pallas_kernels.native.library import library

target, rng = ops.Target("cpu", native=library().identity), np.random.default_rng(0)
x, values = (rng.standard_normal((n, 512)).astype("bfloat16") for n in (70, 1000))
weight = jax.jit(ops.pack, static_argnums=(1, 2))(values, "bfloat16", target)
seen = set()

def repeat():
    for _ in range(20):
        got = ops.matmul(x, weight, target=target, prefill=True)
        seen.add(hashlib.sha256(np.asarray(got)).hexdigest())

callers = [threading.Thread(target=repeat) for _ in range(int(sys.argv[1]))]
for step in (threading.Thread.start, threading.Thread.join):
    list(map(step, callers))
print(*seen)
"""


def test_bits_ignore_the_number_of_threads_and_of_calls_at_once():
    def hashes(threads):
        env = os.environ | {"PJRT_NPROC": str(threads), "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-c", THREADED, str(threads)]
        return subprocess.run(command, env=env, capture_output=True, check=True).stdout.split()

    assert len(alone := hashes(1)) == 1 and hashes(7) == alone
