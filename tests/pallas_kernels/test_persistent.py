"""Hopper's kernels that keep a block on each processor, and its FP8 products."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import (
    HOPPER,
    BiasedGlu,
    Experts,
    gated_matmul,
    matmul,
    mix_experts,
    repack,
    stack,
    total,
)
from pallas_kernels.formats.layouts import LAYOUTS
from pallas_kernels.matmul import decoders, fp8
from pallas_kernels.matmul.persistent.schedule import Schedule, choose_schedule
from pallas_kernels.matmul.tiles import Product, Tiles, choose
from tests.support import ptx
from tests.support.kernels import (
    KERNEL,
    ON_GPU,
    error,
    f64,
    lower_for_cuda,
    lowers_kernels,
    normal,
    run,
    runs_kernels,
    slow_to_interpret,
)
from tests.support.weights import encoded, random_experts, random_weight, weight_type

on_hopper = pytest.mark.skipif(not KERNEL.is_hopper, reason="only Hopper has this kernel")
FEW = dataclasses.replace(KERNEL, processors=2)  # So that a block takes several tiles.


def multiply(x, weights, prefill=True, **how):
    from pallas_kernels.matmul import kernel

    op = functools.partial(kernel.matmul, prefill=prefill, **how)
    return run(jax.jit(op, static_argnames="target"), x, weights, target=FEW)


@runs_kernels
@on_hopper
@pytest.mark.parametrize(
    ("formats", "schedule", "how"),
    [
        ([["q4_k", "bfloat16"]], Schedule(96, stages=3), {}),  # Its last tile is part empty.
        ([["q6_k"], ["q8_0"]], Schedule(64, stages=3), {}),
        slow_to_interpret([["bfloat16"]] * 2, Schedule(64, panels=2), {}),
        slow_to_interpret([["nvfp4"]], Schedule(64, cluster=2), {"activate": True}),
        slow_to_interpret([["q4_k"]], Schedule(128), {"prefill": False}),
    ],
)
def test_it_agrees_with_the_other_kernel(formats, schedule, how):
    x, seeds = normal(0, 128, 768, dtype=jnp.bfloat16), iter(range(9))
    parts = [[random_weight(next(seeds), (256, 768), f, FEW) for f in own] for own in formats]
    weights = tuple(map(stack, parts))
    product = Product(((("q4_k", 256),),), 768, False, 64, how.get("prefill", True))
    tiles = dataclasses.replace(choose(product, KERNEL), panels=1)
    want, got = (multiply(x, weights, tiles=tiles, schedule=s, **how) for s in (None, schedule))
    if ON_GPU:
        np.testing.assert_array_equal(got, want)
    else:  # The interpreter multiplies with XLA's dot, whose bits follow the tile.
        assert error(got, want) < (1e-5 if got.dtype == jnp.float32 else 2**-8)


@runs_kernels
@on_hopper
@pytest.mark.parametrize(("format", "workers"), [("iq2_s", 3), slow_to_interpret("iq2_xxs", 6)])
def test_warpgroups_that_share_a_table_agree_with_the_other_kernel(format, workers):
    """Some have more jobs than others, and a job has more steps than there are stages."""
    x = normal(0, 8, 1536, dtype=jnp.bfloat16)
    weights = (stack([random_weight(seed, (128, 1536), format, FEW) for seed in range(2)]),)
    each = (Tiles(8, 1, 256, 2, splits=2, workers=count) for count in (0, workers))
    want, got = (multiply(x, weights, prefill=False, tiles=tiles) for tiles in each)
    np.testing.assert_array_equal(got, want)


@runs_kernels
@on_hopper
def test_it_takes_each_tile_to_its_expert():
    from pallas_kernels.matmul.kernel import grouped_matmul

    x, owners = normal(0, 4 * 128, 256, dtype=jnp.bfloat16), jnp.array([2, 2, 0, -1])
    experts = random_experts(0, 3, (128, 256), "bfloat16", FEW)
    op = jax.jit(grouped_matmul, static_argnames=("rows", "activate", "target"))
    got = run(op, x, (experts,), owners, rows=128, activate=False, target=FEW).reshape(4, 128, -1)
    assert choose_schedule(Product(((("bfloat16", 128),),), 256, False, 128, experts=4), 1, FEW)
    for tile, owner in enumerate((2, 2, 0)):
        weight = f64(Experts(experts.matrices)[owner].dequantize(jnp.float32))
        assert error(got[tile], f64(x[128 * tile :][:128]) @ weight.T) < 1e-5


def in_blocks(seed, shape, format, target):
    """A random FP8 matrix whose scales are constant over `fp8.BLOCK`."""
    codes, scales = encoded(jax.random.key(seed), format, shape)
    if format == "fp8_block":
        scales = scales[::2, ::4].repeat(2, 0).repeat(4, 1)
    return repack(format, (codes, scales), shape, target)


def rounded_in_numpy(x, scheme):
    groups = f64(x).reshape(len(x), -1, 128 if scheme == "block" else x.shape[1])
    scales = np.abs(groups).max(axis=2, keepdims=True) / 448
    return (f64((groups / scales).astype(jnp.float8_e4m3fn)) * scales).reshape(x.shape)


@runs_kernels
@on_hopper
@pytest.mark.parametrize(
    ("format", "scheme"), [("fp8_block", "block"), slow_to_interpret("fp8", "token")]
)
def test_an_fp8_product_is_that_of_the_rounded_rows(format, scheme):
    # With each group's peak at 448 times a power of two, every way to divide gives the same codes.
    x = np.array(normal(0, 64, 384, dtype=jnp.bfloat16))
    x[:, ::128] = 448 * 2.0 ** np.random.default_rng(0).integers(-6, -3, (64, 3))
    eight, plain = (
        in_blocks(1, (256, 384), format, FEW),
        random_weight(2, (128, 384), "bfloat16", FEW),
    )
    got = multiply(x, (stack([eight, plain]),), fp8_rows=scheme)[0]
    values = [f64(one.dequantize(jnp.float32)).T for one in (eight, plain)]
    # Hopper adds a strip's FP8 products with about 13 bits.
    assert error(got[:, :256], rounded_in_numpy(x, scheme) @ values[0]) < 2**-10
    assert error(got[:, 256:], f64(x) @ values[1]) < 1e-5


@runs_kernels
@on_hopper
@pytest.mark.parametrize(
    ("format", "scheme", "first"), [("fp8_block", "block", 2), slow_to_interpret("fp8", "token", 1)]
)
def test_fp8_experts_round_both_of_their_inputs(format, scheme, first):
    x = np.array(normal(0, 64, 256, dtype=jnp.bfloat16))
    x[:, ::128] = 448 * 2.0 ** np.random.default_rng(0).integers(-6, -3, (64, 2))
    shapes = [(128, 256)] * first + [(256, 128)]
    each = [[in_blocks(3 * i + e, s, format, FEW) for e in range(3)] for i, s in enumerate(shapes)]
    *ups, down = (Experts(jax.tree.map(lambda *parts: jnp.stack(parts), *own)) for own in each)
    ids = (np.arange(64, dtype="i4") % 2 * 2)[:, None]
    arguments = (x, ids, np.ones((64, 1), "f4"), tuple(ups), down)
    got = total(run(mix_experts, *arguments, target=FEW, prefill=True, fp8_rows=scheme))

    def in_numpy(first_input, last_input):
        out = np.zeros((64, 256))
        for expert in (0, 2):
            *values, last = (f64(own[expert].dequantize(jnp.float32)).T for own in each)
            *gate, up = (first_input(x[expert // 2 :: 2], scheme) @ one for one in values)
            inner = up * (gate[0] / (1 + np.exp(-gate[0])) if gate else np.maximum(up, 0))
            out[expert // 2 :: 2] = last_input(inner.astype(jnp.bfloat16), scheme) @ last
        return out

    def kept(values, _):
        return f64(values)

    def distance(*inputs):  # The median, since a value between two codes may round either way.
        return np.median(np.abs(f64(got) - in_numpy(*inputs)))

    unrounded = min(distance(kept, rounded_in_numpy), distance(rounded_in_numpy, kept))
    assert distance(rounded_in_numpy, rounded_in_numpy) < unrounded / 4


@pytest.mark.parametrize("format", fp8.FORMATS)
def test_the_assembly_gives_the_stored_codes_interleaved_and_their_scale(format):
    codes = np.resize(np.arange(255, dtype="u1"), (64, 128))
    scales = (
        np.array([0.3, 1e-4, 7, 1 + 2**-9], "f4") if format == "fp8_block" else np.ones(4, "f4")
    )
    stored = np.broadcast_to(scales.repeat(2)[:, None], (8, 4)) if format == "fp8_block" else None
    weight = repack(
        format, (codes, np.ones(64, "f4") if stored is None else stored), (64, 128), HOPPER
    )
    memory = np.asarray(weight.words).ravel()[: LAYOUTS[format].own_words]
    *words, scale = ptx.execute(decoders.fp8_assembly(format), memory, [np.zeros(128, int)] * 3, 17)
    # column, row, warp, quad, lane, byte
    got = np.stack(words).astype("u4").view("u1").reshape(8, 2, 4, 8, 4, 4)
    got = got.transpose(2, 1, 3, 0, 4, 5).reshape(64, 128)
    np.testing.assert_array_equal(got, fp8.interleaved(codes))
    np.testing.assert_array_equal(scale.astype("u4").view("f4"), scales.repeat(32))


def test_only_fp8_ties_a_product_to_one_kernel():
    product = Product(((("fp8_block", 5120),),), 5120, False, 64, True)
    assert choose_schedule(product, 1, HOPPER) is None
    assert choose_schedule(dataclasses.replace(product, fp8_rows="block"), 1, HOPPER)
    many = dataclasses.replace(product, rows=4096)
    assert choose_schedule(many, 1, HOPPER)
    assert choose_schedule(many, 1, dataclasses.replace(HOPPER, architecture="sm_120")) is None


@lowers_kernels
def test_fp8_experts_lower_for_cuda_with_biases_padding_and_some_absent():
    def experts(shape):
        one = weight_type(shape, "fp8", HOPPER)
        return Experts(jax.tree.map(lambda x: jax.ShapeDtypeStruct((3, *x.shape), x.dtype), one))

    glu = BiasedGlu(jnp.zeros((3, 144)), jnp.zeros((3, 144)), jnp.zeros((3, 320)), 1.7, 7.0)
    x, ids = jnp.zeros((64, 320), jnp.bfloat16), jnp.zeros((64, 2), int)
    arguments = (x, ids, ids * 1.0, (experts((144, 320)),) * 2, experts((320, 144)), None, glu)
    text = lower_for_cuda(mix_experts, *arguments, sets=2, prefill=True, fp8_rows="token")
    assert "fp8_rows" in text and "scatter_rows" in text


@lowers_kernels
@pytest.mark.parametrize("rows", [64, pytest.param(2048, marks=pytest.mark.thorough)])
def test_fp8_rows_lower_for_cuda(rows):
    x = jax.ShapeDtypeStruct((rows, 5120), jnp.bfloat16)
    w, other = (weight_type((5120, 5120), name, HOPPER) for name in ("fp8_block", "bfloat16"))
    how = {"prefill": True, "fp8_rows": "block"}
    assert "fp8_rows" in lower_for_cuda(matmul, x, stack([w, other]), **how)
    assert "fp8_rows" in lower_for_cuda(gated_matmul, x, w, other, **how)
