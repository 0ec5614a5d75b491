import contextlib

import pytest

from tests.serve.http.support import Server, fake_service, released


@pytest.fixture
def start():
    """Starts a server. `listening` goes to `serving`, and other keywords to `fake_service`."""
    with contextlib.ExitStack() as stack:

        def start(listening=None, **model):
            service = stack.enter_context(contextlib.closing(fake_service(**model)))
            return stack.enter_context(contextlib.closing(Server(service, **(listening or {}))))

        yield start


@pytest.fixture
def server(start):
    return start()


@pytest.fixture
def qwen(start):
    return start(text=released("Qwen3"))


@pytest.fixture(scope="module")
def shared():
    """One server for a file's tests that leave it as it was."""
    with (
        contextlib.closing(fake_service()) as service,
        contextlib.closing(Server(service)) as server,
    ):
        yield server
