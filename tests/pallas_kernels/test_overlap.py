"""A kernel starts beside the one before it, and must read nothing that one has yet to write."""

import functools
import re

import jax
import pytest

from jaxinfer.planning.cards import find_card
from pallas_kernels import HOPPER
from pallas_kernels.check import samples
from pallas_kernels.matmul.tiles import Product, choose, shared_bytes, spacer_bytes
from tests.support.cuda import absent_h100
from tests.support.kernels import lowers_kernels


def traced(sample, target, count, **placement):
    types = jax.eval_shape(functools.partial(sample.inputs, target))
    types = jax.tree.map(lambda x: x.update(**placement), types)
    return jax.jit(functools.partial(sample.run, target, count)).trace(*types)


@lowers_kernels
@pytest.mark.parametrize(
    ("sample", "target", "overlaps"),
    [
        (samples.norm(), HOPPER, True),
        (samples.norm(), HOPPER.without_overlap(), False),
        (samples.recurrence(False, False, widened=True), HOPPER, False),
    ],
)
def test_no_kernel_starts_early_if_the_program_may_make_its_weights(sample, target, overlaps):
    text = traced(sample, target, 1).lower(lowering_platforms=("cuda",)).as_text()
    assert ("griddepcontrol.wait" in text) == ("launch_dependents" in text) == overlaps


@lowers_kernels
def test_a_kernel_that_waited_for_the_experts_ids_runs_before_any_that_reads_them_early(
    monkeypatch,
):
    monkeypatch.setattr(samples.ops, "can_mix_alone", lambda *_: False)  # As for wide experts.
    there = jax.sharding.NamedSharding(jax.sharding.Mesh([absent_h100()], "x"), jax.P())
    program = traced(samples.shared_expert(), HOPPER, 1, sharding=there).lower().compile().as_text()
    calls = re.findall(r"%(\S+) = .* custom-call\((.*?)\).*/(\w+)/mpmd_map", program)
    order = ["matmul_640x512", "route", "matmul_512x256", "experts_gated_256x512"]
    assert [name for *_, name in calls] == [*order, "experts_matmul_512x256"]
    assert f"%{calls[2][0]}" in calls[3][1]  # XLA could not choose another order.


@pytest.mark.parametrize("blocks", [64, 132, 133, 240, 396, 528])
def test_a_processor_has_room_for_its_share_of_the_blocks_and_no_more(blocks):
    product = Product(((("q4_k", 5120),),), 17408, False, 8)
    tiles = choose(product, HOPPER)
    size = shared_bytes(product, tiles) + spacer_bytes(product, tiles, blocks, HOPPER)
    # CUDA keeps 1 KiB for each block, and so a processor has that much more than a block's limit.
    assert (HOPPER.shared_memory + 1024) // (size + 1024) == -(-blocks // HOPPER.processors)
    assert not spacer_bytes(product, tiles, blocks, find_card("rtx4090").target)
