import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import HOPPER
from pallas_kernels.matmul import tiles
from pallas_kernels.matmul.tiles import Product, Tiles, by_rule, choose, most_splits
from pallas_kernels.weights import Stacked
from tests.support.kernels import (
    KERNEL,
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
from tests.support.weights import random_weight, weight_type

GATED = Product(((("q4_k", 12288),),) * 2, 4096, True, 8)
PAIRED = Tiles(8, 1, 256, 2, warpgroups=2)


def with_tiles(chosen):
    from pallas_kernels.matmul import kernel

    return functools.partial(kernel.matmul, prefill=False, tiles=chosen)


def test_an_entry_holds_for_its_card_and_shape_and_its_bits_for_every_row_count(monkeypatch):
    entry = {"fused": False, "splits": 2, "8 rows": {"stages": 7}}
    table = {"another card": {GATED.name: entry}}
    monkeypatch.setattr(tiles, "measured", lambda: table)
    assert choose(GATED, HOPPER) == by_rule(GATED, HOPPER) and choose(GATED, HOPPER).fused
    table[HOPPER.kind] = {GATED.name: entry}
    for rows in (1, 8, 16, 64, 512):
        chosen = choose(dataclasses.replace(GATED, rows=rows), HOPPER)
        assert (chosen.fused, chosen.splits, chosen.stages == 7) == (False, 2, rows <= 8)
    for other in (dataclasses.replace(GATED, **{name: 1}) for name in ("inputs", "prefill")):
        assert choose(other, HOPPER) == by_rule(other, HOPPER)


def test_q8_z_takes_the_entry_of_q8_0_unless_it_has_its_own(monkeypatch):
    own, other = (Product((((name, 4096),),), 4096, False, 8) for name in ("q8_z", "q8_0"))
    entries = {other.name: {"splits": 7}}
    monkeypatch.setattr(tiles, "measured", lambda: {HOPPER.kind: entries})
    assert choose(own, HOPPER).splits == 7
    entries[own.name] = {"splits": 5}
    assert choose(own, HOPPER).splits == 5


def test_the_shipped_table_lets_no_row_count_change_the_bits():
    free = {field.name for field in dataclasses.fields(Tiles)} - set(tiles.FIXED)
    entries = [entry for card in tiles.measured().values() for entry in card.values()]
    buckets = [value for one in entries for key, value in one.items() if key not in tiles.FIXED]
    assert buckets and all(bucket.keys() <= free for bucket in buckets)


@runs_kernels
@pytest.mark.parametrize(
    "pair", [("q4_k", "q8_0"), pytest.param(("q8_0", "iq2_xxs"), marks=pytest.mark.thorough)]
)
def test_a_fused_gate_gives_the_same_bits_from_one_warpgroup_and_from_two(pair):
    x = normal(0, 5, 768, dtype=jnp.bfloat16)
    weights = tuple(random_weight(i, (128, 768), format, KERNEL) for i, format in enumerate(pair))
    opened, values = (f64(x) @ f64(w.dequantize(jnp.float32)).T for w in weights)
    one, two = (
        run(
            with_tiles(dataclasses.replace(PAIRED, depth=128, warpgroups=count)),
            x,
            weights,
            target=KERNEL,
        )
        for count in (1, 2)
    )
    np.testing.assert_array_equal(one, two)
    # The weights are rounded to bfloat16, and so is the result.
    assert error(one[0], opened / (1 + np.exp(-opened)) * values) < 2**-6


@runs_kernels
@pytest.mark.parametrize("format", ["q4_k", "nvfp4"])  # The second has a factor for each output.
def test_halves_of_the_inputs_give_the_same_bits_in_turn_and_side_by_side(format):
    """A plain product shows them, which an activation would mostly round away."""
    x, weight = (
        normal(0, 5, 1536, dtype=jnp.bfloat16),
        random_weight(0, (128, 1536), format, KERNEL),
    )
    in_turn, together = (
        run(with_tiles(Tiles(8, 1, 256, 2, parts=2, crews=crews)), x, (weight,), target=KERNEL)
        for crews in (1, 2)
    )
    np.testing.assert_array_equal(in_turn, together)
    assert error(together[0], f64(x) @ f64(weight.dequantize(jnp.float32)).T) < 2**-7


@on_gpu
@pytest.mark.parametrize(
    ("format", "shape", "matrices"),
    [
        ("q4_k", (12288, 4096), 2),
        ("q4_k", (17408, 5120), 2),
        ("bfloat16", (12288, 4096), 2),
        ("q6_k", (5120, 17408), 1),
    ],
)
def test_shapes_of_the_shipped_table_are_right_and_exact(format, shape, matrices):
    x = normal(0, 64, shape[1], dtype=jnp.bfloat16)
    weights = tuple(random_weight(i, shape, format, KERNEL) for i in range(matrices))
    *gate, want = (
        jnp.dot(x.astype(jnp.float32), w.dequantize(jnp.float32).T, precision="highest")
        for w in weights
    )
    product = jax.jit(functools.partial(with_tiles(None), target=KERNEL))
    together = product(x, weights)
    want = want * jax.nn.silu(gate[0]) if gate else want
    assert error(f64(together).sum(0), want) < matrices * 2**-7  # Each is rounded to bfloat16.
    for rows in (8, 16, 32):
        np.testing.assert_array_equal(product(x[:rows], weights), together[:, :rows])


@lowers_kernels
def test_two_warpgroups_lower_for_cuda():
    x = jax.ShapeDtypeStruct((8, 4096), jnp.bfloat16)
    w = weight_type((12288, 4096), "q4_k", HOPPER)
    assert "mosaic_gpu" in lower_for_cuda(with_tiles(PAIRED), x, (w, w))


def shipped_entries():
    """Without the experts', which hold only for the tiles that were timed."""
    entries = [item for card in tiles.measured().values() for item in card.items()]
    entries = [(name, entry) for name, entry in entries if not name.startswith("experts")]
    quick = max(entries, key=lambda item: len(item[1].keys() & tiles.FIXED))
    return [(pytest.param if item is quick else thorough)(*item, id=item[0]) for item in entries]


def product_of(name):
    kind, parts, _, inputs, *prefill = name.split()
    parts = tuple((format, int(n)) for n, format in (part.split(":") for part in parts.split("+")))
    return Product(
        (parts,) * (1 + (kind == "gated")), int(inputs), kind != "matmul", 8, bool(prefill)
    )


@on_gpu
@pytest.mark.parametrize(("name", "entry"), shipped_entries())
def test_a_shipped_entry_gives_a_row_the_same_bits_at_any_row_count(name, entry):
    from benchmarks.matmul_tiles.chain import random_weights
    from pallas_kernels.matmul import kernel

    product = product_of(name)
    weights = jax.jit(random_weights, static_argnums=0)(product, 0)
    how = {"target": KERNEL, "prefill": product.prefill, "activate": product.activate}
    multiply = jax.jit(functools.partial(kernel.matmul, **how))
    *counts, most = (64, 128, 1024) if product.prefill else (8, 16, 32, 128)
    x = np.asarray(normal(0, most, product.inputs, dtype=jnp.bfloat16))
    together = f64(multiply(x, weights))
    assert np.isfinite(together).all() and together.std(axis=1).mean() > 0
    for rows in counts:
        assert np.array_equal(f64(multiply(x[:rows], weights)), together[:, :rows]), rows


@lowers_kernels
@pytest.mark.parametrize(("name", "entry"), shipped_entries())
def test_a_shipped_entry_lowers_at_row_counts_that_were_not_timed(name, entry, monkeypatch):
    from pallas_kernels.matmul import kernel

    product = product_of(name)
    matrices = tuple(
        weight_type((outputs, product.inputs), format, HOPPER)
        for format, outputs in product.weights[0]
    )
    weights = (Stacked(matrices) if matrices[1:] else matrices[0],) * len(product.weights)
    asked = set()
    monkeypatch.setattr(tiles, "measured", lambda: {HOPPER.kind: {name: entry}})
    monkeypatch.setattr(
        kernel, "choose", lambda one, target: asked.add(one.name) or choose(one, target)
    )
    how = {"prefill": product.prefill, "activate": product.activate}
    for rows in (64, 1024) if product.prefill else (16, 24, 64, 256):
        x = jax.ShapeDtypeStruct((rows, product.inputs), jnp.bfloat16)
        assert "mosaic_gpu" in lower_for_cuda(kernel.matmul, x, weights, **how)
    assert asked == {name}


@pytest.mark.parametrize(
    ("parts", "inputs"),
    [((("nvfp4", 18560),), 4096), ((("q6_k", 8192), ("q4_k", 4224)), 2048), ((("fp8", 640),), 512)],
)
def test_a_plan_counts_at_least_the_partial_sums_that_a_product_makes(parts, inputs):
    product = Product((parts,), inputs, False, 8)
    assert most_splits(product.outputs - 64, inputs, HOPPER) >= choose(product, HOPPER).splits > 1
