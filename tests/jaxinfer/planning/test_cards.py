"""What a start on a real card plans, with JAX and the driver standing in for the card."""

import dataclasses
import os
from types import SimpleNamespace

import jax
import pytest

from jaxinfer.errors import OptionError
from jaxinfer.planning import device, integrated
from jaxinfer.planning.cards import find_card
from jaxinfer.planning.device import find_device, named_device
from jaxinfer.runtime import loading, sharing
from jaxinfer.service import plan_model
from tests.support.checkpoints import write_tiny

GIB = 2**30
FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"


@pytest.fixture
def start_on(monkeypatch):
    """As XLA does, the device takes the fraction that is set as JAX starts, of CUDA's total."""

    def start(name, total, memory_fraction=None, started=False):
        card = find_card(name)

        def local_devices():
            stats = {"bytes_limit": int(total * float(os.environ.get(FRACTION, 0.75)))}
            about = {"platform": "gpu", "device_kind": card.device_kind}
            return [SimpleNamespace(**about, memory_stats=lambda: stats)]

        with monkeypatch.context() as patch:
            patch.setattr(jax, "local_devices", local_devices)
            patch.setattr(device.xla_bridge, "backends_are_initialized", lambda: started)
            patch.setattr(device, "integrated_memory", lambda: total * card.integrated)
            patch.setattr(device, "_started_with", None)
            for variable in device._FRACTION_VARIABLES:
                patch.delenv(variable, raising=False)
            return find_device(memory_fraction)

    return start


@pytest.mark.parametrize(
    ("name", "totals"),
    [  # As CUDA has reported them to owners.
        ("h100", [84929347584, 84978434048, 85049802752]),
        ("b200", [191502876672, 191514411008]),
        ("a100-40gb", [42331013120]),
        ("l40s", [47576711168, 45589 << 20]),
        ("rtxpro6000", [101973950464]),
        ("rtx6000ada", [48622 << 20]),
        ("rtx5090", [33660534784, 33668857856]),
        ("rtx4090", [25250627584, 25756696576]),
        ("rtx3090", [25414860800, 25447170048]),
        ("spark", [128501256192, int(121.69 * GIB)]),
    ],
)
@pytest.mark.parametrize("fraction", [None, 0.6])
def test_a_card_gets_the_budget_of_its_name_whatever_the_driver(start_on, name, totals, fraction):
    for total in totals:
        found = start_on(name, total, fraction)
        assert (found.budget, found.caveat) == (named_device(name, fraction).budget, "")
        assert found.budget <= found.handle.memory_stats()["bytes_limit"]


@pytest.mark.parametrize("total", [24146083840, 48 * GIB], ids=["with ECC", "rebuilt"])
def test_a_card_of_another_size_is_planned_at_its_own(start_on, total):
    assert start_on("rtx4090", total).budget == pytest.approx(0.92 * total)


def test_jax_starts_with_a_share_of_a_spark_that_leaves_the_system_room(start_on):
    found = start_on("spark", 120 * GIB)
    assert found.integrated
    assert found.handle.memory_stats()["bytes_limit"] == pytest.approx(102 * GIB)
    late = start_on("spark", 120 * GIB, started=True)
    assert late.share == 0.75 and "JAX had already started" in late.caveat


@pytest.mark.parametrize(
    ("status", "attribute", "want"), [(0, 1, (True, 5 * GIB)), (100, 1, (False, 0))]
)
def test_the_driver_is_asked_through_its_c_interface(monkeypatch, status, attribute, want):
    def answer(value):
        return lambda result, *_: setattr(result._obj, "value", value)

    cuda = SimpleNamespace(
        cuInit=lambda _: status,
        cuDeviceGet=answer(0),
        cuDeviceGetAttribute=answer(attribute),
        cuDeviceTotalMem_v2=answer(5 * GIB),
    )
    monkeypatch.setattr(integrated.ctypes, "CDLL", lambda _: cuda)
    assert integrated.ask_driver.__wrapped__() == want


def test_a_pool_that_other_programs_leave_no_room_for_is_refused(start_on, monkeypatch):
    assert (
        0 < integrated.available_memory() < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    )
    monkeypatch.setattr(sharing, "available_memory", lambda: 64 * GIB)
    crowded = start_on("spark", 120 * GIB)
    with pytest.raises(OptionError, match=r"room for 56.0 GiB.*memory_fraction=0.46"):
        sharing.check_room(crowded)
    sharing.check_room(start_on("spark", 120 * GIB, 0.46))
    crowded.handle.memory_stats()["pool_bytes"] = 102 * GIB  # An earlier model took the pool.
    sharing.check_room(crowded)


def test_weights_do_not_stay_in_the_page_cache_of_a_shared_memory(tmp_path, monkeypatch):
    folder, dropped = write_tiny(tmp_path, "llama", num_hidden_layers=1), []

    def advise(descriptor, start, count, advice):
        dropped.append((os.fstat(descriptor).st_ino, start, count, advice))

    def shared(fraction):
        return dataclasses.replace(find_device(fraction), integrated=True)

    monkeypatch.setattr("jaxinfer.planning.plan.find_device", shared)
    monkeypatch.setattr(loading, "check_room", lambda _: dropped.append("room"))
    monkeypatch.setattr(loading, "DeviceRunner", lambda *_: None)  # So that no step is compiled.
    monkeypatch.setattr(loading.Executables, "start", lambda *_: None)
    monkeypatch.setattr(os, "posix_fadvise", advise)
    planned = plan_model(folder, {})
    loading.load_runner(planned.plan, planned.asked.checkpoint, planned.cache, False)
    matrices = len(planned.plan.catalog.weights.runs)
    whole = ((folder / "model.safetensors").stat().st_ino, 0, 0, os.POSIX_FADV_DONTNEED)
    assert dropped == [whole, "room", *[whole] * matrices]
