"""Puts a CPU on the path that it takes when expanded weights would not fit."""

import dataclasses

import pytest

from jaxinfer.planning import sizing


def stay_packed(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(sizing, "_CPU", dataclasses.replace(sizing._CPU, expands=False))


def fewer_programs(monkeypatch, short_step_bytes_on_a_cpu=0, prefill=(1, 4)):
    """Two prefill sizes are enough to compare, and each one is another program to compile."""
    cpu = dataclasses.replace(sizing._CPU, short_step_bytes=short_step_bytes_on_a_cpu)
    for name, defaults in (("_CPU", cpu), ("_ACCELERATOR", sizing._ACCELERATOR)):
        beside = min(defaults.prefill_rows_beside_decode, prefill[-1])
        fewer = {"prefill_buckets": prefill, "prefill_rows_beside_decode": beside}
        monkeypatch.setattr(sizing, name, dataclasses.replace(defaults, **fewer))
