"""Checked reads of a model's settings, from config.json or from GGUF metadata."""

import math
from collections.abc import Mapping
from typing import Any


class Refused(Exception):
    """A fault in the settings. Whoever catches it adds the file's name."""


def count(
    values: Mapping[str, Any], key: str, *, if_null: int | None = None, least: int = 1
) -> int:
    value = if_null if values.get(key) is None else values[key]
    if type(value) is not int or value < least:
        raise Refused(f"{key} must be an integer of at least {least}, not {value!r}")
    return value


def positive(values: Mapping[str, Any], key: str) -> float:
    value: Any = values.get(key)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise Refused(f"{key} must be a positive number, not {value!r}")
    return float(value)


def flag(values: Mapping[str, Any], key: str) -> bool:
    value = values.get(key)
    if value not in (None, True, False):
        raise Refused(f"{key} must be true or false, not {value!r}")
    return bool(value)
