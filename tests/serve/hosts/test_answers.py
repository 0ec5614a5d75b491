"""Where a mesh's devices lie changes no bit of an answer."""

import contextlib
import signal

import pytest

from jaxinfer.service import Service
from serve.grpc.client import Client
from tests.serve.harness import choices, seeded
from tests.support import batch_jobs
from tests.support.checkpoints import write_tiny
from tests.support.families import NAMES, write_family
from tests.support.hosts import crowd, ranks, running, serving
from tests.support.packed import fewer_programs
from tests.support.picture_requests import image, user
from tests.support.serving import ids
from tests.support.towers import write_with_tower

pytestmark = pytest.mark.slow
THOROUGH = pytest.mark.thorough

SIZES = ("--max-batch", 2, "--max-context", 256)
PLAIN = (*SIZES, "--spec", "off")
ALONE = ("--max-batch", 1, "--max-context", 256, "--spec", "off")


def solo(model, *flags, devices):
    with serving(model, *flags, environments=ranks(1, devices)) as server:
        return server.answers(crowd(), together=False)


@pytest.mark.optimised
@pytest.mark.quick_unless_thorough
def test_load_swapping_and_drafts_equal_one_process(hybrid):
    want = solo(hybrid, "--mesh", "tp=2", *ALONE, devices=2)
    flags = ("--mesh", "tp=2", *SIZES, "--k", 3, "--kv-cache-bytes", "112KiB")
    with serving(hybrid, *flags) as server:
        assert server.answers(crowd()) == want
        assert server.metric("vllm:num_preemptions_total") > 0
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


@THOROUGH
@pytest.mark.optimised
def test_a_replica_on_another_process_equals_one_device(hybrid):
    want = solo(hybrid, *ALONE, devices=1)
    with serving(hybrid, "--mesh", "dp=2", *PLAIN, "--kv-cache-bytes", "96KiB") as server:
        assert server.answers(crowd() * 2) == want * 2
        assert server.metric("vllm:num_preemptions_total") > 0


_BURSTS = """
import pallas_kernels as ops
from jaxinfer.engine.host_pace import HostPace
from jaxinfer.runtime.bursts import Mailbox
sizing._CPU = dataclasses.replace(sizing._CPU, short_step_bytes=2**30)
ops.can_post, ops.post = lambda _: True, lambda values, count, *_: values.ravel()[:count]
HostPace.keeps_up, Mailbox.read = False, lambda *_: print("polled", flush=True)
"""


@THOROUGH
def test_bursts_with_a_mailbox_in_each_process_equal_one_process(hybrid, tmp_path):
    """A CPU cannot post, so each step is cut from the burst's result."""
    flags = ("--mesh", "tp=2", *ALONE, "--cache-dir", tmp_path)
    want = solo(hybrid, *flags, devices=2)
    with serving(hybrid, *flags, setup=_BURSTS) as server:
        assert server.answers(crowd(), together=False) == want
        assert "polled" in server.processes[0].said


@THOROUGH
def test_pictures_reach_every_process(tmp_path):
    write_with_tower(tmp_path, "qwen3_5")
    replies, messages = [], user("Is", image(80, 48), "red?")
    for environments in (ranks(1, 2), ranks(2, 1)):
        with (
            serving(tmp_path, "--mesh", "tp=2", *ALONE, environments=environments) as server,
            Client(server.grpc) as client,
        ):
            replies.append(choices(client.generate(None, seeded(8, logprobs=3), messages=messages)))
    assert replies[0][0]["logprobs"] == replies[1][0]["logprobs"]


@THOROUGH
def test_steps_are_timed_through_both_processes_with_a_cache_each(hybrid, tmp_path):
    own = {index: ("--cache-dir", tmp_path / str(index)) for index in range(2)}
    flags = ("--mesh", "tp=2", "--max-batch", 1, "--max-context", 256, "--spec", "ngram")
    with running("compile", hybrid, *flags, own=own) as processes:
        assert [process.wait(900) for process in processes] == [0, 0]
    with serving(hybrid, *flags, own=own) as server:
        assert server.metric("jaxinfer:compiles_total") == 0
        want = server.answers(crowd(1))
    own[1] = ("--cache-dir", tmp_path / "cold")
    with serving(hybrid, *flags, own=own) as server:
        assert server.metric("jaxinfer:compiles_total") > 0
        assert server.answers(crowd(1)) == want


@THOROUGH
def test_quantising_while_loading_equals_one_process(tmp_path):
    model = write_family(tmp_path, "qwen3_5_moe", dtype="bfloat16", kernels=True)
    flags, asked = (
        ("--mesh", "tp=2", "--quant", "nvfp4", *ALONE),
        [(ids(70, 0), seeded(8, logprobs=3))],
    )
    with serving(model, *flags, environments=ranks(1, 2)) as server:
        want = server.answers(asked)
    with serving(model, *flags) as server:
        assert "nvfp4" in server.processes[1].said
        assert server.answers(asked) == want


@THOROUGH
@pytest.mark.parametrize("name", ["llama", *NAMES])
def test_float32_agrees_with_one_device(name, tmp_path, monkeypatch):
    fewer_programs(monkeypatch, prefill=(1,))
    model = write_family(tmp_path, name) if name in NAMES else write_tiny(tmp_path, name)
    prompt = [token % 256 for token in ids(70, 0)]
    params = seeded(4, logprobs=20, prompt_logprobs=20)
    options = {"dtype": "float32", "max_batch": 1, "max_context": 256, "spec": "off"}
    with contextlib.closing(Service.open(model, options, progress=False)) as service:
        (want,) = service.complete([service.prepare(token_ids=prompt, params=params)])
    with serving(model, "--mesh", "tp=2", "--dtype", "float32", *ALONE) as server:
        ((tokens, logprobs, scores),) = server.answers([(prompt, params)])
    assert tokens == list(want.token_ids)
    theirs = [*want.prompt_logprobs[1:], *want.logprobs]
    for got, expected in zip([*scores[1:], *logprobs], theirs, strict=True):
        assert got.logprob == pytest.approx(expected.logprob, abs=1e-4)
        top = [[value for _, value in one.top] for one in (got, expected)]
        assert top[0] == pytest.approx(top[1], abs=1e-4)


@THOROUGH
@pytest.mark.optimised
@pytest.mark.parametrize(("count", "devices"), [(1, 2), (2, 1)])
def test_a_batch_job_is_killed_and_resumed(hybrid, tmp_path, count, devices):
    flags = ("--mesh", "tp=2", *PLAIN)
    batch_jobs.kill_and_resume(hybrid, tmp_path, flags, ranks=lambda: ranks(count, devices))


@THOROUGH
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_all_stops_a_batch_job_cleanly(hybrid, tmp_path, number):
    source = batch_jobs.write_lines(tmp_path / "in.jsonl", batch_jobs.mixed_lines(2000))
    output = tmp_path / "out.jsonl"
    with running("batch", hybrid, "-i", source, "-o", output, "--mesh", "tp=2", *ALONE) as both:
        batch_jobs.wait_for_lines(output, 3, both)
        for process in both:
            process.send_signal(number)
        assert [process.wait(30) for process in both] == [128 + number] * 2
        assert f"stopped with {len(batch_jobs.read_records(output))} of 2,000" in both[0].said
        assert "error" not in both[0].said + both[1].said
