"""Checked reads of a model's settings, from config.json or from GGUF metadata."""

import math
from collections.abc import Mapping
from typing import Any

Values = Mapping[str, Any]


class Refused(Exception):
    """A fault in the settings. Whoever catches it adds the file's name."""


def count(values: Values, key: str, *, if_null: int | None = None, least: int = 1) -> int:
    value = if_null if values.get(key) is None else values[key]
    if type(value) is not int or value < least:
        raise Refused(f"{key} must be an integer of at least {least}, not {value!r}")
    return value


def positive(values: Values, key: str) -> float:
    value: Any = values.get(key)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise Refused(f"{key} must be a positive number, not {value!r}")
    return float(value)


def flag(values: Values, key: str) -> bool:
    value = values.get(key)
    if value not in (None, True, False):
        raise Refused(f"{key} must be true or false, not {value!r}")
    return bool(value)


def list_of(values: Values, key: str) -> list[Any]:
    if not isinstance(values.get(key) or [], list):
        raise Refused(f"{key} must be a list, not {values[key]!r}")
    return values.get(key) or []


def require(values: Values, key: str, *allowed: object) -> None:
    """Refuses a setting that the layers have no counterpart for. It may be absent or null."""
    if values.get(key) not in (None, *allowed):
        raise Refused(f"{key} {values[key]!r} is not supported; only {allowed[0]!r} is")
