import json
import multiprocessing

import pytest

from tests.support.checkpoints import write_tiny
from tests.support.cuda import need_cuda_plugin


@pytest.mark.slow
def test_compile_needs_no_weights_skips_what_is_there_and_serves_bench(jaxinfer, tmp_path):
    model = write_tiny(tmp_path / "model", "llama", num_hidden_layers=1)
    options = ("--max-batch", 1, "--max-context", 64, "--cache-dir", tmp_path / "cache")
    weights = model / "model.safetensors"
    whole = weights.read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    weights.write_bytes(whole[:header].ljust(len(whole), b"\xff"))  # Every value is a NaN.

    first = jaxinfer("compile", model, *options, "--jobs", 2)
    count = int(first.out.split()[0])
    assert count > 0 and " and 0 already cached" in first.out
    assert f"[{count}/{count}]" in first.err
    assert jaxinfer("compile", model, *options).out.startswith(f"0 compiled and {count} already")

    weights.write_bytes(whole)
    lengths = ("--prompt-tokens", 8, "--output-tokens", 8)
    report = json.loads(jaxinfer("bench", model, *options, *lengths, "--json").out)
    assert report["compiles"] == 0 < report["cache_hits"]
    assert report["runs"][0]["total_tok_s"] > 0


@pytest.mark.optimised
def test_processes_compile_what_this_one_then_finds(jaxinfer, tmp_path, monkeypatch):
    monkeypatch.setattr("serve.cli.compile._can_use_processes", lambda _: True)
    model = write_tiny(tmp_path / "model", "llama", num_hidden_layers=1)
    options = ("--max-batch", 1, "--max-context", 64, "--cache-dir", tmp_path / "cache")
    with monkeypatch.context() as patch:
        patch.delattr("compile_cache.CompileCache._compile")
        count = int(jaxinfer("compile", model, *options, "--jobs", 2).out.split()[0])
        again = jaxinfer("compile", model, *options)
    assert count > 0 and again.out.startswith(f"0 compiled and {count} already")


@pytest.mark.slow
def test_a_process_that_plans_differently_is_not_trusted(jaxinfer, tmp_path, monkeypatch):
    monkeypatch.setattr("serve.cli.compile._can_use_processes", lambda _: True)
    monkeypatch.setattr("compile_cache.CompileCache.key", lambda *_: "another key")
    filled = []
    monkeypatch.setattr("compile_cache.CompileCache.fill", lambda *a: filled.extend(a[1]) or 0)
    model = write_tiny(tmp_path / "model", "llama", num_hidden_layers=1)
    result = jaxinfer("compile", model, "--cache-dir", tmp_path / "cache", "--jobs", 2)
    assert "this one does the rest: it planned" in result.err
    assert result.out.startswith(f"0 compiled and {len(filled)} already")
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("cores", "gib", "want"), [(64, 1024, [10]), (16, 128, [5]), (64, 12, [3]), (64, 3, [])]
)
def test_processes_fit_the_cores_and_memory(jaxinfer, tmp_path, monkeypatch, cores, gib, want):
    started = []

    def compile_apart(planned, programs, processes):
        started.append(processes)
        yield from ()

    monkeypatch.setattr("serve.cli.compile._can_use_processes", lambda _: True)
    monkeypatch.setattr("serve.cli.compile.compile_apart", compile_apart)
    monkeypatch.setattr("compile_cache.CompileCache.fill", lambda *_: 0)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores))
    monkeypatch.setattr("jaxinfer.planning.device.host_memory", lambda: gib * 2**30)
    options = ("--max-context", 256, "--cache-dir", tmp_path)
    jaxinfer("compile", "Qwen3-0.6B", "--random-weights", *options)
    assert started == want


@pytest.mark.lowers_kernels
def test_a_named_card_gets_its_loading_programs_too(jaxinfer, tmp_path, monkeypatch):
    need_cuda_plugin()
    filled = []
    monkeypatch.setattr("serve.cli.compile.stay_off_the_gpu", lambda: None)
    monkeypatch.setattr("compile_cache.CompileCache.fill", lambda *a: filled.extend(a[1]) or 0)
    options = ("--device", "rtx3090", "--cache-dir", tmp_path, "--jobs", 1)
    done = jaxinfer("compile", "Qwen3-0.6B", "--random-weights", *options)
    assert done.status == 0 and "RTX 3090, Pallas kernels" in done.err
    assert {"decode", "prefill", "reserve", "pack"} < {one.name.split()[0] for one in filled}
    assert {one.devices()[0].device_kind for one in filled} == {"NVIDIA GeForce RTX 3090"}


def test_a_named_card_cannot_join_a_group(jaxinfer):
    done = jaxinfer("compile", "Qwen3-0.6B", "--device", "h100", "--processes", 2)
    assert done.status == 1 and "--device compiles for the cards of one host" in done.err
