import jax.numpy as jnp
import pytest

import pallas_kernels as ops
from jaxinfer.engine.host_pace import HostPace
from jaxinfer.runtime.bursts import Mailbox
from jaxinfer.weights.mesh import downloaded
from tests.support.checkpoints import write_tiny
from tests.support.meshes import serving
from tests.support.packed import fewer_programs
from tests.support.serving import answers, ask, ids

pytestmark = pytest.mark.devices


def test_each_rank_posts_a_bursts_steps_to_a_ring_of_its_own(tmp_path, monkeypatch):
    """A CPU cannot post, so each rank leaves its ring's address in an unused column."""

    def post(values, count, envelope, _):
        return values.ravel()[:count].at[-2].set(jnp.int32(envelope[0]))

    fewer_programs(monkeypatch, 2**30, (1,))
    monkeypatch.setattr(ops, "can_post", lambda _: True)
    monkeypatch.setattr(ops, "post", post)
    monkeypatch.setattr(HostPace, "keeps_up", True)
    asked, read = [], Mailbox.read
    monkeypatch.setattr(Mailbox, "read", lambda *args: asked.append(args) or read(*args))
    with serving(write_tiny(tmp_path, "qwen3"), "tp=2") as service:
        runner, requests = service.runner, [ask(service, 2, 21, token_ids=ids(9, 0))]
        singly = answers(service, requests)
        monkeypatch.setattr(HostPace, "keeps_up", False)
        assert answers(service, requests) == singly and asked

        entries, table = runner._mailbox.entries, runner.plan.catalog.setup.control
        controls, records = downloaded(runner._state.control), downloaded(runner._state.records)
    assert entries[0][:2] != entries[1][:2]
    for rank, row in entries.items():  # The device has counted the steps as the host has.
        assert table.view(controls[rank], "mailbox")[rank].tolist() == row
        assert records[rank][1, -2] == row[0]
