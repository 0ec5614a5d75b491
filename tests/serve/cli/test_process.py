"""Ctrl-C, and output that cannot be written, as a process meets them."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.serve.harness import ROOT

GENERATE = ("generate", "m", "--prompt", "hi", "--max-tokens", "4")
FAKE = """
from jaxinfer.service import Service
from tests.serve.harness import fake_service
Service.open = lambda *_: fake_service(step_delay=0.02)
"""
SLOW_IMPORT = """
import sys, time
class Slow:
    def find_spec(self, name, *_):
        if name == "typer":
            print("ready", flush=True)
            time.sleep(60)
sys.meta_path.insert(0, Slow())
"""
# Like a compile, hashing is one long call that lets go of the GIL and heeds no signal.
SLOW_COMPILE = """
import hashlib
from concurrent.futures import ThreadPoolExecutor
from jaxinfer.service import Service
__package__ = "compile_cache"
def work(*_):
    print("ready", flush=True)
    hashlib.pbkdf2_hmac("sha256", b"a", b"b", 2**30)
"""


@contextlib.contextmanager
def running(setup, *arguments, **keywords):
    # Tests that run as a background job would pass on an ignored SIGINT.
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"{setup}\nfrom serve.cli.main import main\nmain()"
    )
    keywords = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | keywords
    command = [sys.executable, "-c", code, *arguments]
    with subprocess.Popen(command, cwd=ROOT, text=True, **keywords) as process:
        try:
            yield process
        finally:
            process.kill()


def test_ctrl_c_during_the_imports_is_silent():
    with running(SLOW_IMPORT, "--help") as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=20) == ("", "")
        assert process.returncode == -signal.SIGINT


@pytest.mark.parametrize(
    "opener",
    ["work", "lambda *_: ThreadPoolExecutor().submit(work).result()"],
    ids=["main thread", "other thread"],
)
def test_ctrl_c_names_the_wait_and_a_second_ends_it(opener):
    with running(f"{SLOW_COMPILE}Service.open = {opener}", *GENERATE) as process:
        assert process.stdout.readline() == "ready\n"
        time.sleep(0.3)  # Lets it enter the call.
        process.send_signal(signal.SIGINT)
        assert process.stderr.readline().startswith("Waiting for a compile to finish")
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=5) == ("", "")
        assert process.returncode in (130, -signal.SIGINT)  # A shell shows both as 130.


def test_a_chat_outlives_any_number_of_replies_cut_short():
    setup = f"{FAKE}import sys; sys.stdin.isatty = lambda: True"
    with running(setup, "chat", "m", "--ignore-eos", stdin=subprocess.PIPE) as process:
        for _ in range(3):
            print("hi", file=process.stdin, flush=True)
            time.sleep(0.3)
            assert process.stdout.read(20)
            process.send_signal(signal.SIGINT)
            shown = ""
            while not shown.endswith("\n> "):
                shown += process.stdout.read(1) or pytest.fail("the chat ended")
        assert process.communicate(timeout=20)[1] == ""
        assert process.returncode == 0


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("arguments", [GENERATE, (*GENERATE, "--json"), ("--version",)])
def test_a_full_disk_gets_one_line(arguments):
    with open("/dev/full", "w") as full, running(FAKE, *arguments, stdout=full) as process:
        message = "error: cannot write to standard output: No space left on device\n"
        assert (process.communicate(timeout=30)[1], process.returncode) == (message, 1)


@pytest.mark.parametrize("arguments", [GENERATE, (*GENERATE, "--json")])
def test_a_closed_pipe_is_silent(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, running(FAKE, *arguments, stdout=pipe) as process:
        assert (process.communicate(timeout=30)[1], process.returncode) == ("", 1)
