import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as ops
from pallas_kernels import HOPPER, PORTABLE, BiasedGlu, Routing, route, squared_matmul
from pallas_kernels.partials import Mixture
from tests.support.kernels import (
    KERNEL,
    ON_GPU,
    TARGETS,
    error,
    f64,
    lower_for_cuda,
    lowers_kernels,
    normal,
    on_gpu,
    run,
    runs_kernels,
    thorough,
)
from tests.support.weights import random_experts, random_weight

ROUTINGS = [
    Routing(256, 8, "softmax", normalise=True, shared_gate=True),
    Routing(5, 2, "softmax", normalise=False),
    Routing(240, 22, "sigmoid", normalise=True, scale=2.5),
]
ROUNDINGS = 2**-6  # Two products of rounded weights, with a rounded activation between.


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("routing", ROUTINGS)
def test_routing_equals_float64(target, routing):
    count, sigmoid = routing.experts, routing.scoring == "sigmoid"
    logits = normal(0, 3, 8, count + 1).at[:, :, count].add(2)  # The last column is no expert.
    logits = logits.at[:, 0, 1:4].set(3).at[:, 6].set(jnp.nan)
    bias = (normal(1, count) / 4 - 2).at[1:4].set(-1) if sigmoid else None
    ids, shares = run(route, logits, bias, routing=routing, tokens=7, target=target)

    powers = np.exp(f64(logits).sum(axis=0)[:6, :count])
    scores = powers / (1 + powers if sigmoid else powers.sum(axis=1, keepdims=True))
    best = np.argsort(-scores - (f64(bias) if sigmoid else 0), kind="stable")[:, : routing.chosen]
    want = np.take_along_axis(scores, best, axis=1)
    want *= routing.scale / (want.sum(axis=1, keepdims=True) if routing.normalise else 1)
    if routing.shared_gate:
        want = np.column_stack([want, 1 / (1 + np.exp(-f64(logits).sum(axis=0)[:6, count]))])
    np.testing.assert_array_equal(ids[:6], best)
    np.testing.assert_allclose(shares[:6], want, rtol=1e-5)
    assert ((ids[6] >= 0) & (ids[6] < count)).all()
    assert np.isnan(shares[6]).any()


@pytest.mark.parametrize("target", TARGETS)
def test_routing_beside_a_shared_expert_equals_float64(target):
    routing = Routing(5, 2, "softmax", normalise=False, shared_gate=True)
    shapes = {(6, 128): "bfloat16", (256, 128): "q8_0"}
    router, up = (random_weight(0, *pair, target) for pair in shapes.items())
    x, gate = normal(0, 16, 128, dtype=jnp.bfloat16), random_weight(1, up.shape, "q8_0", target)
    how = {"routing": routing, "tokens": 11, "target": target}
    ids, shares, inner = run(ops.route_beside, x, router, (gate, up), **how)

    logits, gates, ups = (f64(x) @ f64(w.dequantize(jnp.float32)).T for w in (router, gate, up))
    powers = np.exp(logits[:11])
    scores = powers[:, :5] / powers[:, :5].sum(axis=1, keepdims=True)
    np.testing.assert_array_equal(ids, np.argsort(-scores)[:, :2])
    want = np.column_stack([-np.sort(-scores)[:, :2], powers[:, 5] / (1 + powers[:, 5])])
    np.testing.assert_allclose(shares, want, rtol=1e-4)
    assert error(inner, gates / (1 + np.exp(-gates)) * ups) < ROUNDINGS


@pytest.mark.parametrize("target", TARGETS)
def test_routing_beside_a_latent_projection_equals_float64(target):
    routing = Routing(37, 3, "sigmoid", normalise=False)
    shapes = {(37, 128): "bfloat16", (256, 128): "q8_0", (128, 128): "q4_0"}
    router, up, narrow = weights = [random_weight(0, *pair, target) for pair in shapes.items()]
    x, bias = normal(0, 8, 128, dtype=jnp.bfloat16), (normal(1, 37) / 4).at[35].set(2)
    how = {"routing": routing, "tokens": 5, "target": target}
    ids, _, inner, latent = run(ops.route_beside, x, router, (up,), bias, narrow, **how)

    logits, ups, latents = (f64(x) @ f64(w.dequantize(jnp.float32)).T for w in weights)
    keys = 1 / (1 + np.exp(-logits[:5])) + f64(bias)
    np.testing.assert_array_equal(ids, np.argsort(-keys)[:, :3])
    assert error(inner, np.maximum(ups, 0) ** 2) < ROUNDINGS
    assert error(latent, latents) < ROUNDINGS / 2


@pytest.mark.parametrize("target", TARGETS)
def test_a_mixture_is_added_up_with_zeros_after_its_tokens(target):
    results, shares, places = (
        normal(0, 2, 6, 200),
        normal(1, 3, 2),
        np.arange(6)[::-1].reshape(3, 2),
    )
    mixture = Mixture(results, jnp.asarray(places, jnp.int32), shares, None, (8, 200))
    got = run(ops.add_up, mixture, dtype="bfloat16", target=target)
    assert error(got[:3], np.einsum("strn,tr->tn", f64(results)[:, places], f64(shares))) < 2**-8
    assert got.shape == (8, 200) and not f64(got[3:]).any()


@runs_kernels
@pytest.mark.parametrize(
    "formats", [("q4_k", "q4_k", "q6_k"), thorough(("iq2_xs", "iq3_s", "iq2_s"))]
)
def test_a_lone_tokens_mixture_has_the_bits_that_it_has_among_others(formats):
    routing = Routing(5, 3, "softmax", normalise=True, shared_gate=True)
    (first, down), how = experts(5, 512, 512, formats, KERNEL), {"target": KERNEL, "prefill": False}
    shared = tuple(random_weight(i, (512, 512), one, KERNEL) for i, one in enumerate(formats))
    x, router = normal(0, 8, 512, dtype=jnp.bfloat16), random_weight(3, (6, 512), "q8_0", KERNEL)
    assert ops.can_mix_alone(KERNEL, routing, down, shared[2])
    alone = run(ops.mix_alone, x, router, shared, (*first, down), routing=routing, target=KERNEL)

    arguments = (x, router, shared[:2])
    ids, shares, inner = ops.route_beside(*arguments, routing=routing, tokens=2, target=KERNEL)
    sums = ops.matmul(inner, shared[2], **how)
    together = ops.mix_experts(x, ids, shares, first, down, shared=sums, **how)
    np.testing.assert_array_equal(ops.total(alone)[0], ops.total(together)[0])


@runs_kernels
def test_a_lone_tokens_long_experts_are_split_among_blocks_with_the_same_bits():
    """Five units of inputs make three unequal parts."""
    x, (ids, shares) = normal(0, 8, 256, dtype=jnp.bfloat16), choices(2, 4, 2)
    weights = experts(4, 256, 1280, ("q8_0", "iq2_xxs"), KERNEL)
    alone, together = (
        run(ops.mix_experts, x, ids[:n], shares[:n], *weights, target=KERNEL, prefill=False)
        for n in (1, 2)
    )
    assert (len(alone.results), len(together.results)) == (3, 1)
    sums = [run(ops.add_up, one, dtype="float32", target=KERNEL) for one in (alone, together)]
    np.testing.assert_array_equal(sums[0][0], sums[1][0])
    assert error(sums[1][:2], in_float64(x, ids, shares, *weights)) < ROUNDINGS


def mix_experts(x, *arguments, target, **options):
    """Added up by the norm, as in a model."""
    mixed = ops.mix_experts(x, *arguments, target=target, **options)
    zeros = jnp.zeros(jax.eval_shape(ops.total, mixed).shape)
    return ops.add_norm(zeros, mixed, zeros[0], eps=1.0, dtype="float32", target=target)[0]


def experts(count, hidden, size, formats, target):
    *first, down = formats
    first = (random_experts(i, count, (size, hidden), f, target) for i, f in enumerate(first))
    return tuple(first), random_experts(2, count, (hidden, size), down, target)


def choices(tokens, count, chosen):
    """Expert 0 takes every token, and the last takes none."""
    rng = np.random.default_rng(0)
    ids = rng.random((tokens, count - 2)).argsort()[:, : chosen - 1] + 1
    ids = rng.permuted(np.column_stack([ids, np.zeros(tokens, int)]), axis=1)
    return jnp.asarray(ids, jnp.int32), jnp.asarray(rng.random(ids.shape), jnp.float32)


def in_float64(x, ids, shares, first, down, order=slice(None)):
    exact = jax.jit(lambda weight, expert: weight[expert].dequantize(jnp.float32))
    out = np.zeros((len(ids), down.shape[0]))
    for expert in np.unique(ids):
        rows, ranks = np.nonzero(np.asarray(ids) == expert)
        *gate, up = (f64(x)[rows] @ f64(exact(weight, expert)).T for weight in first)
        inner = up * (gate[0] / (1 + np.exp(-gate[0])) if gate else np.maximum(up, 0))
        out[rows] += inner[:, order] @ f64(exact(down, expert)).T * f64(shares)[rows, ranks, None]
    return out


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("formats", "hidden", "size", "tokens", "prefill"),
    [
        (("bfloat16",) * 3, 100, 72, 11, False),
        (("q4_k", "q4_k", "q6_k"), 256, 256, 1, False),
        (("iq2_xxs", "nvfp4"), 256, 144, 64, True),
        (("q8_0",) * 2, 128, 128, 4, False),
        thorough(("iq2_xs", "iq3_xxs", "iq4_xs"), 256, 256, 11, False),
        (("q2_k", "q3_k", "iq4_nl"), 256, 256, 4, False),
        thorough(("mxfp4",) * 3, 320, 320, 64, True),
        thorough(("q8_z",) * 3, 160, 128, 4, False),
    ],
)
def test_experts_equal_float64(target, formats, hidden, size, tokens, prefill):
    x = normal(0, -(-tokens // 8) * 8, hidden, dtype=jnp.bfloat16)
    arguments = (x, *choices(tokens, 5, 2), *experts(5, hidden, size, formats, target))
    got = run(mix_experts, *arguments, target=target, prefill=prefill)
    assert error(got[:tokens], in_float64(*arguments)) < ROUNDINGS
    assert not got[tokens:].any()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_shared_expert_takes_the_last_share(target, tokens):
    x, (ids, shares) = normal(0, 8, 100, dtype=jnp.bfloat16), choices(tokens, 5, 2)
    weights = experts(5, 100, 72, ("bfloat16",) * 3, target)
    shared, gates = normal(1, 2, 8, 100), normal(2, tokens, 1)
    arguments = (x, ids, jnp.hstack([shares, gates]), *weights)
    how = {"shared": shared, "target": target, "prefill": False}
    want = in_float64(x, ids, shares, *weights) + f64(gates) * f64(shared).sum(axis=0)[:tokens]
    for got in (run(mix_experts, *arguments, **how), ops.total(ops.mix_experts(*arguments, **how))):
        assert error(got[:tokens], want) < ROUNDINGS
        assert not got[tokens:].any()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("tokens", [1, 11])
def test_one_set_of_experts_with_reordered_inputs_equals_float64(target, tokens):
    x, (ids, shares) = normal(0, 16, 100, dtype=jnp.bfloat16), choices(tokens, 5, 3)
    first, down = experts(3, 100, 72, ("bfloat16",) * 3, target)
    ours, order = (ids == 0) | (ids == 2), jnp.arange(72)[::-1]
    arguments = (x, jnp.where(ours, ids, -1), shares, first, down, order)
    got = run(mix_experts, *arguments, sets=2, target=target, prefill=False)
    want = in_float64(x, jnp.where(ours, ids, 1), ours * shares, first, down, order)
    assert error(got[:tokens], want) < ROUNDINGS


@pytest.mark.parametrize("target", TARGETS)
def test_experts_with_biases_and_a_clamp_equal_float64(target):
    x, (ids, shares) = normal(0, 16, 96, dtype=jnp.bfloat16), choices(11, 5, 2)
    first, down = experts(5, 96, 160, ("mxfp4",) * 3, target)
    glu = BiasedGlu(normal(3, 5, 160), normal(4, 5, 160), normal(5, 5, 96), 1.702, limit=1.0)
    got = run(mix_experts, x, ids, shares, first, down, None, glu, target=target, prefill=False)

    want = np.zeros((11, 96))
    matrices = [[f64(w[e].dequantize(jnp.float32)) for w in (*first, down)] for e in range(5)]
    for (token, rank), expert in np.ndenumerate(np.asarray(ids)):
        to_gate, to_up, back = matrices[expert]
        gate = np.minimum(to_gate @ f64(x)[token] + f64(glu.gate)[expert], 1)
        up = np.clip(to_up @ f64(x)[token] + f64(glu.up)[expert], -1, 1)
        inner = gate / (1 + np.exp(-1.702 * gate)) * (up + 1)
        want[token] += f64(shares)[token, rank] * (back @ inner + f64(glu.down)[expert])
    assert error(got[:11], want) < ROUNDINGS
    assert not got[11:].any()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("tokens", [1, 11])
@pytest.mark.thorough
def test_experts_that_each_order_their_inputs_equal_float64(target, tokens):
    x, (ids, shares) = normal(0, 16, 100, dtype=jnp.bfloat16), choices(tokens, 5, 2)
    weights = experts(5, 100, 72, ("bfloat16",) * 3, target)
    orders = np.random.default_rng(0).random((5, 100)).argsort().astype(np.int32)
    got = run(mix_experts, x, ids, shares, *weights, orders=orders, target=target, prefill=False)
    want = sum(in_float64(x[:, orders[e]], ids, shares * (ids == e), *weights) for e in range(5))
    assert error(got[:tokens], want) < ROUNDINGS


@pytest.mark.parametrize("target", TARGETS)
def test_squared_matmul_equals_float64(target):
    x, up = normal(0, 5, 200, dtype=jnp.bfloat16), random_weight(1, (72, 200), "bfloat16", target)
    want = np.maximum(f64(x) @ f64(up.dequantize(jnp.float32)).T, 0) ** 2
    assert error(run(squared_matmul, x, up, target=target, prefill=False), want) < 2**-8


@pytest.mark.parametrize("format", [thorough("bfloat16"), "q8_0"])
@pytest.mark.parametrize(("counts", "prefill"), [((40, 8, 4, 1), False), ((256, 64), True)])
@pytest.mark.optimised
def test_a_tokens_bits_ignore_its_neighbours(format, counts, prefill):
    target = KERNEL if ON_GPU else PORTABLE
    rows = (normal(0, counts[0], 192, dtype=jnp.bfloat16), *choices(counts[0], 9, 3))
    weights = experts(9, 192, 160, (format,) * 3, target)
    together, *apart = (
        mix_experts(*(x[-n:] for x in rows), *weights, target=target, prefill=prefill)
        for n in counts
    )
    for part in apart:
        np.testing.assert_array_equal(part, together[-len(part) :])


@on_gpu
@pytest.mark.parametrize(
    ("formats", "hidden", "size"),
    [
        (("q4_k", "q4_k", "q6_k"), 2048, 512),
        (("iq2_xxs",) * 2, 1024, 1536),
        (("nvfp4",) * 2, 2688, 1856),
    ],
)
@pytest.mark.parametrize(("tokens", "prefill"), [(1, False), (32, False), (1024, True)])
def test_real_shapes_equal_float64(formats, hidden, size, tokens, prefill):
    x = normal(0, tokens, hidden, dtype=jnp.bfloat16)
    arguments = (x, *choices(tokens, 48, 8), *experts(48, hidden, size, formats, KERNEL))
    got = mix_experts(*arguments, target=KERNEL, prefill=prefill)
    assert error(got, in_float64(*arguments)) < ROUNDINGS


@lowers_kernels
@pytest.mark.parametrize(("tokens", "prefill"), [(1, False), (32, False), (1024, True)])
def test_lowers_for_cuda(tokens, prefill):
    x = jax.ShapeDtypeStruct((max(tokens, 8), 2048), jnp.bfloat16)
    ids, shares = (jax.ShapeDtypeStruct((tokens, 8), t) for t in (jnp.int32, jnp.float32))
    formats = ("nvfp4",) * 3 if tokens == 32 else ("iq2_xxs", "q6_k")
    weights = jax.eval_shape(lambda: experts(256, 2048, 512, formats, HOPPER))
    assert "mosaic_gpu" in lower_for_cuda(mix_experts, x, ids, shares, *weights, prefill=prefill)


@lowers_kernels
@pytest.mark.parametrize("routing", ROUTINGS)
def test_routing_lowers_for_cuda(routing):
    logits = jax.ShapeDtypeStruct((4, 8, 384), jnp.float32)
    bias = jax.ShapeDtypeStruct((routing.experts,), jnp.float32)
    assert "mosaic_gpu" in lower_for_cuda(route, logits, bias, routing=routing, tokens=5)
