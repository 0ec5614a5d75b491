import sys

import pytest

from benchmarks import server_overhead as server_overhead
from benchmarks import soak
from tests.serve.harness import ROOT

SERVER = f"""
from jaxinfer.service import Service
from serve.cli.main import main
from tests.serve.harness import fake_service
shape = dict(slots={soak.SLOTS}, context={soak.CONTEXT}, pages=10, state_bytes=1, snapshots=4)
Service.open = lambda *_, **__: fake_service(**shape, step_delay=0.003)  # So that replies overlap.
main()
"""


@pytest.mark.slow
def test_a_small_soak_finds_no_fault(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    # So short a run says little of memory, and this runner keeps a record of every call.
    settings = soak.Settings(requests=100, warm_up=0, clients=24, cases=24, growth_mib=64)
    command = [sys.executable, "-c", SERVER, "serve", "m"]
    figures, faults = soak.soak(command, tmp_path / "log", settings)
    assert not faults
    assert figures["given up in time"] and figures["prompt tokens from the cache"]


def test_a_protocol_is_judged_by_its_median_share(capsys):
    rates = {"in process": [100, 200, 100], "gRPC": [96, 192, 50], "HTTP": [89, 178, 100]}
    assert not server_overhead.report(rates)
    *_, grpc, http = capsys.readouterr().out.splitlines()
    assert "96.0%" in grpc and "meets 95%" in grpc and "89.0%" in http and "MISSES 95%" in http


@pytest.mark.slow
def test_server_overhead_measures_all_three(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(server_overhead, "_FAKE_VOCABULARY", 1000)
    server_overhead.main(["--fake-step-ms=5", "--streams=2", "--output-tokens=8", "--rounds=1"])
    rates = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[-2:]]
    assert all(0 < rate < 2 / 0.005 for rate in rates)
