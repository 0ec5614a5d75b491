import contextlib

import pytest

from serve.grpc.client import Client
from tests.serve.harness import Server, fake_service


@pytest.fixture
def start():
    """Starts a server on loopback. Keywords go to its FakeRunner; `client` is connected to it."""
    with contextlib.ExitStack() as stack:

        def start(grace=0.0, **runner):
            service = stack.enter_context(contextlib.closing(fake_service(**runner)))
            server = stack.enter_context(contextlib.closing(Server(service, grace)))
            server.client = stack.enter_context(Client(server.address))
            return server

        yield start
