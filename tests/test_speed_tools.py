import contextlib
import dataclasses
import functools
import itertools
import json
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import random_gguf, start_up
from benchmarks.matmul_tiles import search
from benchmarks.matmul_tiles.__main__ import record
from benchmarks.table import __main__ as table
from benchmarks.table import ours, report
from benchmarks.table.rows import CARD, OTHER_ROWS, ROWS, Model, Row, many
from jaxinfer.checkpoints import open_checkpoint
from jaxinfer.startup.planning import plan_model, tokenizer_of
from pallas_kernels import HOPPER
from pallas_kernels.matmul import tiles
from pallas_kernels.matmul.tiles import Product
from tests.serve.harness import fake_service

GATED = Product(((("q4_k", 12288),),) * 2, 4096, True, 8)


def tune_with(monkeypatch, value):
    """On a chain whose rows all hold `value(tiles)`."""

    def microseconds(_, programs):  # An unfused product of two splits and four stages is fastest.
        options = [program.args[0] for program in programs]
        return [9 + 2 * t.fused - (t.splits == 2) - (t.stages == 4) for t in options]

    def compile(_, product, tiles):
        return functools.partial(lambda t: np.full((product.rows, 4), value(t)), tiles)

    fake = {"__init__": lambda *_: None, "compile": compile, "microseconds": microseconds}
    monkeypatch.setattr(search, "Chain", type("Chain", (), fake))
    monkeypatch.setattr(search, "GPU", HOPPER)
    return search.tune(GATED, False, contextlib.nullcontext())


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda t: t.depth, "other bits"),
        (lambda t: t.rows, "other bits"),
        (lambda t: np.nan, "finite"),
    ],
    ids=["pipeline", "rows", "nan"],
)
def test_the_tuner_stops_at_tiles_that_break_exactness(monkeypatch, value, message):
    with pytest.raises(AssertionError, match=message):
        tune_with(monkeypatch, value)


def test_what_the_tuner_writes_is_what_the_kernel_then_chooses(tmp_path, monkeypatch):
    result = tune_with(monkeypatch, lambda t: t.splits + 10 * t.fused)
    path = tmp_path / "tiles.json"
    record(path, "another card", GATED.name, {"splits": 3})
    record(path, result.card, "a shape that no longer needs an entry", {"splits": 3})
    record(path, result.card, "a shape that no longer needs an entry", {})
    record(path, result.card, GATED.name, result.entry)
    written = json.loads(path.read_text())
    assert [list(entries) for entries in written.values()] == [[GATED.name]] * 2
    monkeypatch.setattr(tiles, "measured", lambda: written)
    for rows in (8, 32):
        chosen = tiles.choose(dataclasses.replace(GATED, rows=rows), HOPPER)
        assert chosen == result.times[f"{rows} rows"][2]
        assert (chosen.fused, chosen.splits, chosen.stages) == (False, 2, 4)


def test_a_random_files_tokenizer_fills_the_vocabulary_and_merges(tmp_path):
    model = random_gguf.Model("qwen3", 1, 256, 256, 2, 1, 128, 2048)
    random_gguf.write(tmp_path / "m.gguf", model, "Q8_0", tokenizer=True)
    tokenizer = tokenizer_of(open_checkpoint(str(tmp_path / "m.gguf")))
    assert tokenizer.vocab_size == 2048 and len(tokenizer.encode("abc")) == 1


@pytest.mark.parametrize("experts", [0, 8])
def test_a_random_files_head_drafts_by_default(tmp_path, experts):
    model = random_gguf.Model("qwen35" + "moe" * bool(experts), 4, 256, 256, 2, 1, 256, 512, 16)
    model = dataclasses.replace(model, experts=experts, mtp=True)
    random_gguf.write(tmp_path / "m.gguf", model, "Q4_K_M")
    planned = plan_model(tmp_path / "m.gguf", {})
    assert planned.plan.info()["spec"] == "mtp" and planned.config.layers == 4


def test_memory_counts_a_commands_own_processes():
    hold = [sys.executable, "-c", "x = b'x' * (200 << 20); print(flush=True); input()"]
    command = ["sh", "-c", '"$@"; true', "sh", *hold]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        held = start_up.held_bytes(run.pid)
        run.communicate(b"\n")
    assert 200 << 20 < held < 250 << 20 and not start_up.held_bytes(run.pid)


def test_a_start_that_fails_gives_no_time(tmp_path):
    with pytest.raises(SystemExit, match="there is no file"):
        start_up.main([str(tmp_path / "absent.gguf")])
    with pytest.raises(SystemExit, match="there is no file"):
        start_up.seconds_to_serve(str(tmp_path / "absent.gguf"))


def test_the_table_refuses_a_baseline_that_runs_none_of_its_rows(capsys):
    with pytest.raises(SystemExit):
        table.main(["--only", "27b", "--transformers"])
    assert "--transformers runs none" in capsys.readouterr().err


def test_a_stall_counts_only_beside_a_prompt_that_was_read():
    row = Row("stall", Model("m", "m"), "", kind="stall", prompt=4000)
    with contextlib.closing(fake_service(context=4096, pages=128, step_delay=0.01)) as service:
        other = SimpleNamespace(run=lambda *_: time.sleep(0.1))
        assert ours._longest_wait(service, other, row) >= 9
        with pytest.raises(ZeroDivisionError):
            ours._longest_wait(service, SimpleNamespace(run=lambda *_: 1 / 0), row)


@pytest.mark.parametrize("steady", [True, False])
def test_the_table_says_whether_a_batch_changed_a_reply(steady):
    row, requests = many("many", Model("m", "m")), itertools.count()

    def script(*_):
        return None if steady else [3 + next(requests)]

    with contextlib.closing(fake_service(context=256, pages=128, script=script)) as service:
        result = {"value": 1, "exact": ours._same_as_alone(service, row)}
    verdict = "The same" if steady else "NOT the same"
    assert list(report.markdown({row: result}))[-1].strip().startswith(verdict)


@pytest.mark.parametrize(
    ("values", "device", "missed"),
    [
        ({"27b": 156, "32b-stall": 152, "moe-greedy": 400, "moe-top-p": 390}, CARD, 0),
        ({"27b": 154, "32b-stall": 154, "moe-greedy": 400, "moe-top-p": 380}, CARD, 3),
        ({"27b": 160, "27b-defaults": 156, "moe": 700, "moe-defaults": 670}, CARD, 1),
        ({"8b": 490, "8b-defaults": 470, "bolt": 330, "bolt-defaults": 300}, CARD, 2),
        ({"mistral": 340, "mistral-defaults": 335, "t-search-defaults": 1}, CARD, 0),
        ({"27b": 119, "32b-stall": 154}, "NVIDIA H100 PCIe", 0),
    ],
)
def test_the_table_marks_what_is_missed_on_the_card_of_its_targets(values, device, missed):
    rows = {row.key: row for row in ROWS + OTHER_ROWS}
    results = {rows[key]: {"value": value, "device": device} for key, value in values.items()}
    assert "".join(report.markdown(results)).count("MISSED") == missed
