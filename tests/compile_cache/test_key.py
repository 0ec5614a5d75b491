"""Each ingredient changes the key, and nothing else does."""

import dataclasses
import enum

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from compile_cache import CacheError, Program, environment
from compile_cache.key import derive_key, stable_form


@dataclasses.dataclass(frozen=True)
class Settings:
    size: int = 4
    hidden: float = dataclasses.field(default=1.0, repr=False, compare=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Packed:
    codes: object
    format: str = dataclasses.field(metadata={"static": True})


def sharding(axis="x", *spec):
    return NamedSharding(Mesh(np.array(jax.devices()[:1]), (axis,)), PartitionSpec(*spec))


def array(shape=(4,), dtype=jnp.float32, **more):
    return jax.ShapeDtypeStruct(shape, dtype, **{"sharding": sharding(), **more})


def test_programs_that_share_a_part_still_get_their_own_keys():
    def key(*static):
        return derive_key(Program("step", never_traced, (array(),), static, ()))

    changing = ([1],)
    before = key(changing)
    changing[0].append(2)
    assert len({before, key(changing), key((1,)), key((1.0,)), key((True,)), key(1)}) == 6

    hashable = dataclasses.make_dataclass("Hashable", ["size"], eq=False)(1)
    before, hashable.size = key(hashable), 2
    assert key(hashable) != before


def never_traced(*args):
    raise AssertionError("deriving a key must not trace")


def key(**changes):
    fields = {"name": "step", "args": (Packed(array(), "q4"),), "static": Settings(), "sources": ()}
    return derive_key(Program(fn=never_traced, **{**fields, **changes}))


def test_every_part_of_a_program_counts():
    changes = [
        {},
        {"name": "other"},
        {"static": Settings(size=5)},
        {"static": Settings(hidden=2.0)},
        {"args": (Packed(array(), "q8"),)},
        {"args": ([array()],)},
        {"args": ({"a": array()},)},
        {"args": ({"b": array()},)},
        {"args": ({"b": array(), "c": None},)},
        {"args": (Packed(array((5,)), "q4"),)},
        {"args": (Packed(array(dtype=jnp.bfloat16), "q4"),)},
        {"args": (Packed(array(weak_type=True), "q4"),)},
        {"args": (Packed(array(sharding=None), "q4"),)},
        {"args": (Packed(array(sharding=jnp.zeros(4).sharding), "q4"),)},
        {"args": (Packed(array(sharding=sharding("y")), "q4"),)},
        {"args": (Packed(array(sharding=sharding("x", "x")), "q4"),)},
        {"donate_argnums": (0,)},
        {"out_shardings": sharding()},
        {"out_shardings": sharding("x", "x")},
        {"compiler_options": {"xla_cpu_enable_fast_math": True}},
    ]
    keys = [key(**change) for change in changes]
    assert len(set(keys)) == len(changes)
    assert key() == keys[0]


def test_sources_count_by_content_and_name_but_not_by_place(tmp_path):
    def source(folder, name="layers/norm.py", text="eps = 1"):
        (tmp_path / folder / name).parent.mkdir(parents=True)
        (tmp_path / folder / name).write_text(text)
        (tmp_path / folder / "norm.pyc").write_text(folder)
        return key(sources=(tmp_path / folder,))

    first = source("a")
    assert source("elsewhere/b") == first
    assert source("c", text="eps = 2") != first
    assert source("d", name="layers/rope.py") != first
    (tmp_path / "e").mkdir()
    (tmp_path / "e" / "table.json").write_text("{}")
    assert source("e") != first


@pytest.mark.parametrize("name", ["absent.py", "."])
def test_a_source_that_is_not_there_is_refused(tmp_path, name):
    with pytest.raises(CacheError, match="source"):
        key(sources=(tmp_path / name,))


@pytest.mark.parametrize(
    ("name", "value"), [("versions", {"jax": "0.0.1"}), ("cpu_features", ("sse2",))]
)
def test_the_machine_counts(monkeypatch, name, value):
    if name == "cpu_features" and jax.default_backend() != "cpu":
        pytest.skip("a CPU's features matter only to its own executables")
    before = key()
    monkeypatch.setattr(environment, name, lambda: value)
    assert key() != before


@pytest.mark.parametrize(
    ("variable", "value", "counts"),
    [
        ("XLA_FLAGS", "--xla_cpu_enable_fast_math=true", True),
        ("XLA_FLAGS", "--xla_dump_to=dump --xla_force_host_platform_device_count=4", False),
        ("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5", False),
        ("MOSAIC_GPU_LLVM_DEBUG_ONLY", "x", True),
        ("MOSAIC_GPU_RUNTIME_LIB_PATH", "/elsewhere/runtime.so", False),
    ],
)
def test_environment_variables(monkeypatch, variable, value, counts):
    jax.devices()  # The backend must not start under these flags.
    monkeypatch.delenv(variable, raising=False)
    before = key()
    monkeypatch.setenv(variable, value)
    assert (key() != before) == counts


@pytest.mark.parametrize(
    ("option", "value", "counts"),
    [
        ("jax_enable_x64", True, True),
        ("jax_default_matmul_precision", "highest", True),
        ("jax_default_prng_impl", "rbg", True),
        ("jax_disable_most_optimizations", True, True),
        ("jax_log_compiles", True, False),
        ("jax_explain_cache_misses", True, False),
        ("jax_traceback_filtering", "off", False),
        ("jax_no_tracing", True, False),
        ("jax_pjrt_client_create_options", "memory_fraction:0.9", False),
    ],
)
def test_jax_options(option, value, counts):
    before, old = key(), jax.config.values[option]
    jax.config.update(option, value)
    try:
        assert (key() != before) == counts
    finally:
        jax.config.update(option, old)


def test_no_option_that_jax_traces_by_is_taken_for_inert():
    from jax._src.config import trace_context_names  # noqa: TID251

    traced_by = set(trace_context_names()) & set(jax.config.values)
    assert traced_by - set(environment.jax_options()) == {
        "jax_default_device",  # The devices themselves are in the key.
        "jax_hlo_source_file_canonicalization_regex",
    }


def test_values_that_look_alike_are_told_apart():
    number = enum.IntEnum("Number", ["ONE"])
    values = [1, 1.0, True, "1", (1,), [1], {1}, ((1,),), number.ONE, np.int32(1), None, "None"]
    values += [("a", "b"), ("a','b",), jnp.float32, jnp.bfloat16, np.dtype("int8"), np.dtype("i4")]
    assert len({stable_form(value) for value in values}) == len(values)
    assert stable_form({"a": 1, "b": 2}) == stable_form({"b": 2, "a": 1})


def test_a_dtype_is_spelled_without_its_class_which_libraries_rename():
    assert stable_form(np.dtype(jnp.bfloat16)) == "dtype(bfloat16)"


@pytest.mark.parametrize("value", [object(), lambda: 0, np.zeros(3)])
def test_a_static_value_with_no_stable_form_is_refused(value):
    with pytest.raises(CacheError, match=f"step .* static, a {type(value).__name__} has no form"):
        key(static=(Settings(), {"nested": value}))
