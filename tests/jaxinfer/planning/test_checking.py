"""A first start on a GPU that the kernels have never run on, with scripted outcomes."""

from unittest import mock

import pytest

from compile_cache import CompileCache
from jaxinfer.errors import OptionError
from jaxinfer.planning import checking, kernels, plan
from jaxinfer.planning.device import Device, find_card, target_of
from jaxinfer.service import plan_model
from jaxinfer.weights.mesh import mesh_of
from pallas_kernels.check import Outcome, samples
from pallas_kernels.target import Target
from tests.support.gguf_files import write_gguf

KNOWN = {sample.name for sample in samples.samples(every=True)}


def gpu(name):
    card = find_card(name)
    number = card.target.architecture.removeprefix("sm_")
    return mock.Mock(
        platform="gpu",
        device_kind=card.device_kind,
        compute_capability=f"{number[:-1]}.{number[-1]}",
        shared_memory_per_block_optin=card.target.shared_memory,
        core_count=card.target.processors,
    )


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Gives the plan, and the samples that were run for it."""
    monkeypatch.setattr(kernels, "OLDEST_JAX", (0,))
    monkeypatch.setattr(Target, "prepare_process", lambda _: None)
    monkeypatch.setattr("jaxinfer.planning.device.Device.mesh", sized_only)

    def start(card, model="Qwen3.5-27B:Q4_K_M", crashes=(), crash="illegal address", **options):
        ran, failure = [], {"crash": crash, "tried": crash != "no GPU"}

        def check(names, target, processes=None):
            ran.extend(names)
            return [Outcome(n, **failure) if n in crashes else Outcome(n, 0, True) for n in names]

        monkeypatch.setattr(checking, "check", check)
        monkeypatch.setattr(plan, "find_device", lambda _: Device(gpu(card), 70 << 30, 0.92))
        options |= {"cache_dir": str(tmp_path / "cache"), "max_context": 512, "max_batch": 2}
        return plan_model(model, options, random_weights=True).plan, ran

    return start


def sized_only(device, _):
    return mesh_of(device.split, ())


def test_the_models_own_kernels_are_checked_once_for_each_card(start):
    planned, ran = start("rtx4090")
    assert planned.info()["kernels"] == "pallas"
    assert {"matmul q6_k", "Gated DeltaNet, prefill", "attention, heads of 256, bfloat16"} < {*ran}
    assert {"gated matmul q4_k", "matmul q4_k, prefill", "stacked matmul"} < {*ran}
    assert {*ran} < KNOWN - {"squared matmul", "Mamba-2", "matmul nvfp4"}
    assert start("rtx4090")[1] == []
    assert start("rtx5090")[1] == ran
    assert start("rtx4090", kv_dtype="fp8")[1] == [
        "attention, heads of 256, fp8",
        "attention, heads of 256, fp8, prefill",
    ]
    assert start("h100")[1] == start("h200")[1] == start("l4", kernels="portable")[1] == []


def test_one_decoder_that_fails_takes_all_matmuls_off_their_kernel(start, tmp_path):
    model = write_gguf(tmp_path / "tiny.gguf", types=["Q4_K", "IQ2_XXS", "IQ3_S"])
    planned, ran = start("l4", model, crashes=["matmul iq3_s"])
    assert {*ran} > {"matmul iq3_s", "gated matmul iq2_xs and iq3_s, prefill"}
    assert planned.catalog.setup.compute.target.failed == ("matmul",)


@pytest.mark.parametrize("model", ["T-Search-NVFP4", "Mistral-Small-4-119B-2603-NVFP4"])
def test_every_sample_that_a_model_needs_is_one_that_the_workers_know(start, model):
    ran = start("b200", model)[1]
    assert {"routing by softmax", "experts nvfp4"} < {*ran} < KNOWN


def test_an_untested_hopper_card_checks_the_kernels_for_large_batches(start, monkeypatch):
    monkeypatch.setattr(checking, "TESTED_CARDS", ())
    ran = start("h100", "Mistral-Small-4-119B-2603-NVFP4")[1]
    assert {"latent attention, bfloat16, 32 sequences"} < {*ran} < KNOWN


def test_an_emulated_card_is_checked_and_so_is_another_assembler(start, monkeypatch):
    monkeypatch.setenv("JAXINFER_EMULATE", "l40s")
    assert (ran := start("h100")[1]) and not start("h100")[1]
    monkeypatch.setattr(checking, "assemblers", lambda: {"ptxas": "newer"})
    assert start("h100")[1] == ran


def test_an_op_that_fails_runs_its_reference_at_every_start_and_is_named(start):
    for crashes in (["Gated DeltaNet, prefill"], []):
        planned, _ = start("rtx4090", crashes=crashes)
        assert planned.catalog.setup.compute.target.failed == ("recur",)
        assert "except recur (its kernel failed `jaxinfer check`" in planned.summary()
    with pytest.raises(OptionError, match="failed `jaxinfer check`"):
        start("rtx4090", kernels="pallas")


def test_a_gpu_that_cannot_write_to_pinned_memory_posts_nothing_and_stays_exact(start):
    assert start("rtx5090")[0].catalog.setup.posts
    planned, _ = start("rtx4090", crashes=["posting to pinned memory"])
    assert not planned.catalog.setup.posts and planned.info()["kernels"] == "pallas"
    assert "except post (its kernel failed `jaxinfer check`" in planned.summary()


def test_a_full_gpu_is_not_held_against_a_kernel(start):
    with pytest.raises(OptionError, match="free memory"):
        start("rtx4090", crashes=["norm"], crash="CUDA_ERROR_OUT_OF_MEMORY")
    assert start("rtx4090")[0].info()["kernels"] == "pallas"


def test_a_worker_that_cannot_use_the_gpu_is_not_held_against_a_kernel(start, monkeypatch):
    monkeypatch.setattr(checking, "check_here", lambda n, _: Outcome(n, crash="nor I", tried=False))
    with pytest.raises(OptionError, match=r"'norm' could not run.*nor I"):
        start("rtx4090", crashes=["norm"], crash="no GPU")
    monkeypatch.setattr(checking, "check_here", lambda name, _: Outcome(name, 0, True))
    planned, ran = start("rtx4090", crashes=["norm"], crash="no GPU")
    assert ran == ["norm"] and planned.info()["kernels"] == "pallas"


def test_a_gpu_can_stand_in_only_for_a_card_whose_code_it_can_run(monkeypatch):
    monkeypatch.setenv("JAXINFER_EMULATE", "a100-80gb")
    assert target_of(gpu("h100")) == find_card("a100-80gb").target
    for name, real in (("a100-80gb", "rtx4090"), ("h100", "b200")):
        monkeypatch.setenv("JAXINFER_EMULATE", name)
        with pytest.raises(OptionError, match="cannot run its code"):
            target_of(gpu(real))


@pytest.mark.parametrize(
    ("card", "memory", "at_first", "once_checked"),
    [("h100", 80, True, True), ("l40s", 48, False, True), ("rtx4090", 24, False, False)],
)
def test_jax_takes_its_pool_early_only_if_no_check_will_lack_memory(
    start, tmp_path, card, memory, at_first, once_checked
):
    device = Device(gpu(card), int(0.92 * (memory << 30)), 0.92)
    assert checking.may_take_pool(device, lambda: CompileCache(tmp_path / "cache")) == at_first
    start(card)
    assert checking.may_take_pool(device, lambda: CompileCache(tmp_path / "cache")) == once_checked
