"""Derives a program's key without tracing it. Equal programs get equal keys in any process."""

import dataclasses
import enum
import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from compile_cache import environment
from compile_cache.errors import CacheError
from compile_cache.program import Program

_FROZEN = (int, float, str, bytes, enum.Enum, np.dtype, jax.ShapeDtypeStruct)


@dataclasses.dataclass(frozen=True)
class _Part:
    """Of a program's description. Programs share their large parts, which are slow to spell out.

    Parts are told apart by identity: equal values, such as 1 and 1.0, may compile differently.
    """

    identity: int
    is_tree: bool
    value: object = dataclasses.field(compare=False)


def _parts_of(values: object, are_trees: bool) -> object:
    if type(values) is not tuple:
        return jax.tree.flatten(values) if are_trees else values
    return tuple(_Part(id(value), are_trees, value) for value in values)


def _spelled(part: _Part) -> str:
    form = stable_form(jax.tree.flatten(part.value) if part.is_tree else part.value)
    return hashlib.sha256(form.encode()).hexdigest()


@functools.lru_cache(maxsize=256)
def _spelled_once(part: _Part) -> str | None:
    """None for a part that could change."""
    return _spelled(part) if _is_frozen(part.value) else None


def _is_frozen(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_frozen, value))
    if dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
        return all(_is_frozen(getattr(value, field.name)) for field in dataclasses.fields(value))
    return value is None or isinstance(value, _FROZEN)


def derive_key(program: Program) -> str:
    """64 hexadecimal digits."""
    # This package decides how programs are jitted and stored, so its own source counts too.
    sources = (Path(__file__).parent, *program.sources)
    ingredients = {
        "name": program.name,
        "static": _parts_of(program.static, are_trees=False),
        "args": _parts_of(program.args, are_trees=True),
        "sources": [hash_source(Path(path).absolute()) for path in sources],
        "donated": program.donate_argnums,
        "out_shardings": jax.tree.flatten(program.out_shardings),
        "compiler_options": program.compiler_options,
        "versions": environment.versions(),
        "hardware": environment.hardware(program.devices()),
        "flags": environment.compiler_flags(),
        "options": environment.jax_options(),
    }
    digest = hashlib.sha256()
    for name, value in ingredients.items():
        try:
            digest.update(f"{name}={stable_form(value)}\n".encode())
        except CacheError as error:
            raise CacheError(f"program {program.name} has no key: in {name}, {error}") from None
    return digest.hexdigest()


def stable_form(value: Any) -> str:
    """Spells a value out in full. Unlike `repr`, it omits no field and shows no address."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str, bytes):
        return repr(value)
    if kind is _Part:
        return _spelled_once(value) or _spelled(value)
    if isinstance(value, jax.ShapeDtypeStruct):
        placement = _placement(value.sharding, value.format.layout)
        return f"{_dtype_name(value.dtype)}{value.shape}{'weak' * value.weak_type}@{placement}"
    if isinstance(value, Sharding):
        return _placement(value, None)
    if isinstance(value, Format):
        return _placement(value.sharding, value.layout)
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, np.dtype):  # Its class has another name in other versions of ml_dtypes.
        return f"dtype({value})"
    if isinstance(value, np.generic):
        return f"{kind.__name__}({value})"
    if isinstance(value, enum.Enum):
        return f"{stable_form(kind)}.{value.name}({stable_form(value.value)})"
    return f"{stable_form(kind)}({','.join(_members(value))})"


def _members(value: Any) -> list[str]:
    parts: Any
    if isinstance(value, set | frozenset):
        return sorted(map(stable_form, value))
    if isinstance(value, Mapping):
        return sorted(map(stable_form, value.items()))
    if isinstance(value, PartitionSpec):
        parts = (value.partitions, value.unreduced, value.reduced)
    elif isinstance(value, tuple | list):
        parts = value
    elif isinstance(value, jax.tree_util.PyTreeDef):
        parts = (value.num_leaves, value.node_data(), *value.children())
    elif isinstance(value, Mesh):
        ids = [device.id for device in value.devices.flat]
        parts = (value.axis_names, value.devices.shape, ids, str(value.axis_types))
    elif dataclasses.is_dataclass(value):
        parts = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    else:
        raise CacheError(f"a {type(value).__name__} has no form that is stable between processes")
    return [stable_form(part) for part in parts]


_dtype_name = functools.cache(str)  # NumPy works it out anew each time.


@functools.lru_cache(maxsize=256)  # Hundreds of leaves share a few shardings.
def _placement(sharding: Any, layout: Any) -> str:
    where: object
    # A device that is only compiled for names no memory, and its programs use the device's own.
    memory = sharding and (sharding.memory_kind or "device")
    if isinstance(sharding, NamedSharding):
        where = (sharding.mesh, sharding.spec, memory)
    elif sharding is None:
        where = None
    elif sharding.num_devices == 1:
        where = (*(device.id for device in sharding.device_set), memory)
    else:
        raise CacheError(f"a {type(sharding).__name__} is not supported; use a NamedSharding")
    return f"{stable_form(where)}/{layout!r}"


@functools.cache
def hash_source(path: Path) -> str:
    """Once a process: what runs is the code that was imported, whatever is edited later."""
    files = sorted(path.rglob("[!.]*.py")) if path.is_dir() else [path]
    if not files:
        raise CacheError(f"source folder {path} holds no .py file")
    files += sorted(path.rglob("[!.]*.json"))  # Tables that the code reads.
    digest = hashlib.sha256()
    for file in files:
        try:
            content = hashlib.sha256(file.read_bytes()).hexdigest()
        except OSError as error:
            raise CacheError(f"source {file} cannot be read: {error.strerror}") from None
        digest.update(f"{file.relative_to(path).as_posix()}:{content}\n".encode())
    return digest.hexdigest()
