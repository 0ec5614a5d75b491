"""Real shapes, cut to a few layers, and without weights."""

import pytest

from benchmarks.grid.cases import few_layers
from benchmarks.mesh_programs import exchanges, lowered_for, plan_as_h100, steps_of, weight_bytes
from jaxinfer.startup import planning

pytestmark = pytest.mark.devices
LAYERS, HIDDEN = 2, 5120


@pytest.fixture(autouse=True)
def _few_layers(monkeypatch):
    def shorter(asked, *others, plan=planning._plan):
        return plan(few_layers(asked), *others)

    monkeypatch.setattr(planning, "_plan", shorter)


def test_a_layer_has_two_sums_and_nothing_large_is_gathered():
    planned = plan_as_h100("qwen3-32b-tp4", {"kernels": "portable"})
    alone = plan_as_h100("qwen3-32b-tp4", {"kernels": "portable", "mesh": "tp=1"})
    decode = steps_of(planned)[0]
    compiled = decode.lower().compile()
    found = exchanges(compiled)
    wide = [one for one in found if one.values > 32 * 4 * 2 * 20]  # More than ranks' top 20 a row.
    assert sorted((one.kind, one.values) for one in wide) == [
        *[("all-gather", 4 * 32 * HIDDEN)] * 2 * LAYERS,
        ("all-reduce", 32 * HIDDEN),  # The embedding's rows.
    ]
    assert weight_bytes(decode, compiled) < 1.1 * alone.info()["weight_bytes"] / 4


@pytest.mark.parametrize("mesh", ["tp=4", pytest.param("tp=8", marks=pytest.mark.thorough)])
def test_the_portable_steps_lower_for_tpu(mesh):
    for program in steps_of(plan_as_h100("qwen3-32b-tp4", {"kernels": "portable", "mesh": mesh})):
        text = lowered_for(program, "tpu")
        assert "all_gather" in text and "mosaic" not in text


@pytest.mark.lowers_kernels
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("qwen3-32b-tp4", {"mesh": "tp=4"}),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [
                ("qwen3-32b-tp4", {"mesh": "tp=8"}),
                ("Qwen3.5-35B-A3B:Q4_K_M", {"mesh": "ep=2,tp=4", "k": 3}),
                ("qwen3.8-27b-fp8-dspark", {"mesh": "tp=8", "k": 7}),
                ("nemotron-3.5-bolt", {"mesh": "tp=8", "spec": "off"}),
                ("mistral-small-4-nvfp4", {"mesh": "ep=8"}),
            ]
        ),
    ],
)
def test_the_steps_lower_for_cuda_with_their_kernels(model, options):
    for program in steps_of(plan_as_h100(model, options)):
        text = lowered_for(program, "cuda")
        assert "all_gather" in text and "mosaic_gpu" in text and "dot_general" not in text
