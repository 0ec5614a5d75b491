"""`jaxinfer serve` as a process that signals stop."""

import contextlib
import re
import signal
import subprocess
import sys

import pytest

from serve.grpc.client import Client, ServerError
from tests.serve.harness import ROOT, choices, seeded, wait_until

SERVE_A_FAKE = """
from jaxinfer.service import Service
from serve.cli.main import main
from tests.serve.harness import fake_service
Service.open = lambda *_: fake_service(step_delay=0.02)
main()
"""


@pytest.fixture
def server():
    command = [sys.executable, "-c", SERVE_A_FAKE, "serve", "m", "--grpc-port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        try:
            line = process.stdout.readline()
            with Client(re.fullmatch(r"gRPC listening on (127\.0\.0\.1:\d+)\n", line)[1]) as client:
                yield process, client
        finally:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_the_reply_finish_and_exits_cleanly(server, number):
    process, client = server
    deltas = client.generate("hi", seeded(25))
    first = next(deltas)
    process.send_signal(number)
    assert len(choices([first, *deltas])[0]["token_ids"]) == 25
    assert process.communicate(timeout=20) == ("", "")
    assert process.returncode == 0


def test_a_second_signal_does_not_wait(server):
    process, client = server

    def stopping():
        try:
            client.model_info()
        except ServerError:
            return True

    with contextlib.closing(client.generate("hi", seeded(2000))) as deltas:
        next(deltas)
        process.terminate()
        wait_until(stopping)
        process.terminate()
        assert process.wait(20) == -signal.SIGTERM
