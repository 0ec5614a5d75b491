"""What only separate processes can show."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

PRELUDE = """
import json, sys, time
from pathlib import Path
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from compile_cache import CacheError, CompileCache, Program

X = np.arange(4, dtype=np.float32)
def step(x):
    return jnp.sin(x) * 0 + jnp.where(x > 1, x, 0).sum()
def program(fn=step, sharding=None):
    shape = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=sharding)
    return Program("step", fn, (shape,), frozenset("hash order"), (Path(sys.argv[2]),))
def report(result, **more):
    print(json.dumps({"result": np.asarray(result).tolist(), "compiles": cache.compiles, **more}))
cache = CompileCache(sys.argv[1])
"""
RIGHT = [5.0] * 4


@pytest.fixture
def start(tmp_path):
    """Runs a script from a folder of its own, with its own copy of the traced source."""
    started = []

    def start(script, *, cache="cache", **env):
        home = tmp_path / f"install{len(started)}"
        home.mkdir()
        (home / "source.py").write_text("the same everywhere")
        (home / "main.py").write_text("\n" * len(started) + PRELUDE + textwrap.dedent(script))
        command = [sys.executable, home / "main.py", tmp_path / cache, home / "source.py"]
        env = {**os.environ, "PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu", **env}
        pipe = subprocess.PIPE
        started.append(subprocess.Popen(command, env=env, stdout=pipe, stderr=pipe, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def finish(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return json.loads(out), err


def test_two_at_once_compile_once_and_a_third_does_not_trace(start, tmp_path):
    script = """
        Path(sys.argv[2]).with_name("ready").touch()
        def slow(x):  # Holds the entry's lock until the other process wants it too.
            while len(list(Path(sys.argv[1]).parent.glob("*/ready"))) < 2:
                time.sleep(0.05)
            time.sleep(1)
            return step(x)
        report(cache.get(program(slow))(X))
    """
    reports = [finish(process)[0] for process in [start(script), start(script)]]
    assert [report["result"] for report in reports] == [RIGHT, RIGHT]
    assert sorted(report["compiles"] for report in reports) == [0, 1]
    assert [file.suffix for file in (tmp_path / "cache").iterdir()] == [".entry"]

    moved = tmp_path / "moved"
    shutil.copytree(ROOT / "compile_cache", moved / "compile_cache")
    script = """
        result = cache.get(program(fn=None))(X)
        print("loaded", file=sys.stderr, flush=True)
        report(result, status=cache.verify([program()])[0].status)
    """
    report, log = finish(start(script, JAX_LOG_COMPILES="1", PYTHONPATH=str(moved)))
    assert report == {"result": RIGHT, "compiles": 0, "status": "ok"}
    before, _, after = log.partition("loaded")
    assert before == "" and "Finished tracing" in after


def test_a_killed_compile_blocks_nobody_and_a_failed_write_leaves_nothing(start, tmp_path):
    killed = start("import os; cache.get(program(lambda x: os._exit(9)))")
    assert killed.wait(300) == 9
    assert [file.suffix for file in (tmp_path / "cache").iterdir()] == [".lock"]
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))  # The write stops part-way.
        result = cache.get(program())(X)
        try:
            cache.fill([program()])
        except CacheError as error:
            report(result, error=str(error))
    """
    report, log = finish(start(script))
    assert report["result"] == RIGHT
    assert "cannot be written" in report["error"] and "step was not cached" in log
    assert not list((tmp_path / "cache").iterdir())


def test_executables_load_onto_the_devices_that_the_shardings_name(start):
    script = """
        devices, results, placed = jax.devices(), [], []
        for ids in ([2], [3], [3, 1]):
            mesh = Mesh(np.array([devices[i] for i in ids]), ("tp",))
            sharding = NamedSharding(mesh, PartitionSpec("tp"))
            sharded = program(sharding=sharding)
            cache.fill([sharded])
            result = cache.get(sharded)(jax.device_put(X, sharding))
            results.append(result)
            placed.append([device.id for device in result.sharding.mesh.devices.flat])
        report(results, placed=placed, hits=cache.hits)
    """
    report, _ = finish(start(script, JAX_NUM_CPU_DEVICES="4"))
    assert report == {"result": [RIGHT] * 3, "compiles": 3, "hits": 3, "placed": [[2], [3], [3, 1]]}


def test_entries_are_sound_when_jaxs_own_cache_is_warm(start, tmp_path):
    env = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for cache in ("first", "second"):
        finish(start("report(cache.get(program())(X))", cache=cache, **env))
    assert list((tmp_path / "jax").iterdir())
    report, _ = finish(start("report(cache.get(program())(X))", cache="second"))
    assert report == {"result": RIGHT, "compiles": 0}


@pytest.mark.lowers_kernels
def test_a_kernels_hash_ignores_its_path_and_what_was_lowered_before(start):
    script = """
        from jax.experimental.pallas import mosaic_gpu as plgpu
        from compile_cache.module_hash import module_hash
        import pallas_kernels.lowering.reuse

        def hash_kernel(addend):
            def body(x_ref, out_ref):
                out_ref[...] = x_ref[...] + addend
            shape = jax.ShapeDtypeStruct((128,), jnp.float32)
            kernel = jax.jit(plgpu.kernel(body, out_type=shape))
            traced = jax.jit(lambda x: kernel(kernel(x))).trace(shape)
            return module_hash(traced.lower(lowering_platforms=("cuda",)))

        print(json.dumps({addend: hash_kernel(addend) for addend in ORDER}))
    """
    processes = [start(script.replace("ORDER", order)) for order in ("(1, 2)", "(2, 1)")]
    first, second = (finish(process)[0] for process in processes)
    assert first == second
    assert first["1"] != first["2"]
