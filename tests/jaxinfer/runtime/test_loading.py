"""Weights from a file to the device. No step program runs here."""

import contextlib
import threading
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxinfer import CheckpointError
from jaxinfer.runtime import loading
from jaxinfer.runtime.executables import Executables
from jaxinfer.service import plan_model
from jaxinfer.startup import planning
from jaxinfer.steps.programs import RESERVE
from tests.support.gguf_files import dequantised, write_gguf
from tests.support.packed import stay_packed
from tests.support.quantised_checkpoints import LAYOUTS, write_quantised

SMALL = {"max_batch": 1, "max_context": 64}
# The embedding, a layer's q, k, v, output, gate, up and down, the same again, and the head.
Q4_K_M = ["Q4_K", *["Q4_K", "Q4_K", "Q6_K", "Q4_K", "Q4_K", "Q4_K", "Q6_K"] * 2, "Q6_K"]


@pytest.fixture(autouse=True)
def _packed(monkeypatch):
    stay_packed(monkeypatch)


def load(path, random_weights=False, **options):
    planned = plan_model(path, SMALL | options, random_weights=random_weights)
    planned = planning.fetch_weights(planned)
    checkpoint = None if planned.random_weights else planned.asked.checkpoint
    catalog = planned.plan.catalog
    tensors = (
        loading.StoredTensors(checkpoint, None)
        if checkpoint
        else loading.RandomTensors(catalog.weights)
    )
    with contextlib.closing(Executables(catalog.all, planned.cache)) as executables:
        leaves = loading.load_weights(catalog, tensors, executables, progress=False)
    return catalog.weights.models(leaves).target


def values(linear):
    return np.asarray(jax.jit(lambda w: w.dequantize("float32"))(linear.weight.get_value()))


def test_neighbours_of_one_format_are_joined_and_nothing_is_lost(tmp_path):
    path = write_gguf(tmp_path / "tiny.gguf", "qwen3", types=Q4_K_M)
    model, theirs = load(path), dequantised(path)
    qkv = model.blocks[1].mixer.qkv
    assert [(part.format, part.shape[0]) for part in qkv.weight.get_value().parts] == [
        ("q4_k", 512 + 256),
        ("q6_k", 256),
    ]
    want = np.concatenate([theirs[f"blk.1.attn_{part}.weight"] for part in "qkv"])
    np.testing.assert_array_equal(values(qkv), want)
    for linear, name, format in (
        (model.embedding, "token_embd", "q4_k"),
        (model.head, "output", "q6_k"),
    ):
        assert linear.weight.get_value().format == format
        np.testing.assert_array_equal(values(linear), theirs[f"{name}.weight"])


def test_weights_are_packed_into_the_buffers_reserved_for_them(tmp_path, monkeypatch):
    reserved, fetch = [], Executables.__getitem__

    def reserve(executables):
        buffers = fetch(executables, RESERVE)()
        reserved.extend(leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(buffers))
        return buffers

    def spy(self, name):
        return (lambda: reserve(self)) if name == RESERVE else fetch(self, name)

    monkeypatch.setattr(Executables, "__getitem__", spy)
    model = load(write_gguf(tmp_path / "tiny.gguf", "qwen3", types=Q4_K_M))
    matrices = [leaf for leaf in jax.tree.leaves(model) if leaf.ndim > 1]
    assert sorted(leaf.unsafe_buffer_pointer() for leaf in matrices) == sorted(reserved)


def test_quant_leaves_its_own_format_untouched_and_rounds_the_others(tmp_path):
    fp8, nvfp4, iq2_xxs, *_ = LAYOUTS["mixed"].writers
    layout = replace(LAYOUTS["mixed"], writers=(fp8, nvfp4, iq2_xxs, *[fp8] * 4), head=fp8)
    stored = write_quantised(tmp_path, replace(layout, modelopt=None))
    model = load(tmp_path, quant="fp8")
    qkv = model.blocks[0].mixer.qkv
    assert qkv.weight.get_value().format == "fp8"
    # Their scales are not the ones that a quantiser would pick, so a second rounding would show.
    np.testing.assert_array_equal(
        values(model.embedding), stored.values["model.embed_tokens.weight"]
    )
    q, k, v = (stored.values[f"model.layers.0.self_attn.{part}_proj.weight"] for part in "qkv")
    np.testing.assert_array_equal(values(qkv)[: len(q)], q)
    others = np.concatenate([k, v])  # NVFP4 and IQ2_XXS
    assert 0 < np.linalg.norm(values(qkv)[len(q) :] - others) / np.linalg.norm(others) < 2**-4


def test_random_weights_keep_the_files_formats(tmp_path):
    path = write_gguf(tmp_path / "tiny.gguf", "qwen3", types=Q4_K_M)
    model = load(path, random_weights=True)
    assert jax.tree.structure(model) == jax.tree.structure(load(path))
    first, second = (values(block.mlp.down) for block in model.blocks)
    assert first.std() == pytest.approx(512**-0.5, rel=0.2)
    assert not np.array_equal(first, second)
    assert not np.array_equal(first, dequantised(path)["blk.0.ffn_down.weight"])


def test_formats_of_equal_shapes_share_no_cache_entry(tmp_path):
    path = write_gguf(tmp_path / "tiny.gguf", types=["F16"])
    plans = [plan_model(path, SMALL | {"quant": quant}) for quant in ("q8_0", "bfp8")]
    first, second = (planned.plan.catalog.weights.leaves for planned in plans)
    assert first == second
    keys = [{planned.cache.key(p) for p in planned.plan.programs()} for planned in plans]
    assert not keys[0] & keys[1]


def test_jobs_overlap_up_to_the_bytes_allowed_and_a_larger_one_runs_alone():
    sizes = {"a": 3, "b": 3, "c": 3, "huge": 50, "d": 5, "e": 5, "f": 5}
    running, seen, lock = set(), [], threading.Lock()
    together = threading.Barrier(3, timeout=30)

    def work(job):
        with lock:
            running.add(job)
            seen.append(set(running))
        if job in "abc":
            together.wait()
        threading.Event().wait(0.02)
        with lock:
            running.remove(job)
        return job.upper()

    assert dict(loading.overlapped(work, sizes, 10)) == {job: job.upper() for job in sizes}
    assert all(jobs == {"huge"} or sum(map(sizes.get, jobs)) <= 10 for jobs in seen)


def test_a_file_cut_short_while_it_loads_is_named(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "tiny.gguf", "qwen3", types=Q4_K_M)
    fetch = planning.fetch_weights

    def then_cut(planned):
        fetched = fetch(planned)
        path.write_bytes(path.read_bytes()[:-1000])
        return fetched

    monkeypatch.setattr(planning, "fetch_weights", then_cut)
    with pytest.raises(CheckpointError, match=r"tiny\.gguf was truncated"):
        load(path)
