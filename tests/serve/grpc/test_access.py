"""The API key, TLS and the bounded queue, as our client and grpcurl meet them."""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from serve.access import Access
from serve.grpc.client import AsyncClient, Client, ServerError
from tests.serve.harness import Server, choices, direct, fake_service, seeded, write_certificate

KEY = "sesame"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    cert, key = write_certificate(tmp_path_factory.mktemp("tls"))
    with (
        contextlib.closing(fake_service()) as service,
        contextlib.closing(Server(service, access=Access((KEY,), cert, key))) as server,
    ):
        server.cert = cert
        yield server


@pytest.mark.parametrize("key", ["", "sesam", "sesame2"])
def test_every_call_but_health_needs_the_key(server, key):
    credentials = grpc.ssl_channel_credentials(server.cert.read_bytes())
    with grpc.secure_channel(server.address, credentials) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert check.status == check.SERVING
    with Client(server.address, api_key=key, ca_cert=server.cert) as client:
        for call in (
            lambda: next(client.generate("hi")),
            lambda: client.tokenize("hi"),
            lambda: client.detokenize([5]),
            client.model_info,
        ):
            with pytest.raises(ServerError) as caught:
                call()
            assert caught.value.code == grpc.StatusCode.UNAUTHENTICATED


def test_the_async_client_takes_the_key_from_the_environment(server, monkeypatch):
    monkeypatch.setenv("JAXINFER_API_KEY", KEY)

    async def ask():
        async with AsyncClient(server.address, ca_cert=server.cert) as client:
            assert await client.detokenize(await client.tokenize("hi")) == "hi"
            assert (await client.model_info()).model == "fake"
            return choices([delta async for delta in client.generate("hi", seeded(5))])

    assert asyncio.run(ask()) == direct(server.service, prompt="hi", params=seeded(5))


@pytest.mark.parametrize("scheme", ["", "grpcs://"], ids=["plain", "untrusted"])
def test_a_tls_port_answers_only_a_client_that_trusts_it(server, scheme):
    with (
        Client(scheme + server.address, api_key=KEY) as client,
        pytest.raises(ServerError) as caught,
    ):
        client.model_info()
    assert caught.value.code == grpc.StatusCode.UNAVAILABLE


def test_a_full_queue_is_resource_exhausted(start):
    server = start(slots=1, step_delay=0.02)
    server.service.max_queue = 1
    with contextlib.closing(server.client.generate("hi", seeded(2000, n=2))) as deltas:
        next(deltas)
        with pytest.raises(ServerError, match="queue") as caught:
            next(server.client.generate("hi", seeded(1)))
    assert caught.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.skipif(
    not shutil.which("grpcurl") and os.environ.get("CI") != "true", reason="needs grpcurl on PATH"
)
def test_grpcurl_needs_only_reflection(server):
    def grpcurl(what, *flags, header=f"authorization: Bearer {KEY}"):
        command = ["grpcurl", "-cacert", server.cert, "-H", header, *flags, server.address, what]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    assert "Unauthenticated" in grpcurl("list", header="x-api-key: wrong").stderr
    services = grpcurl("list", header=f"x-api-key: {KEY}").stdout.split()
    assert {"jaxinfer.v1.Inference", "grpc.health.v1.Health"} <= set(services)
    assert json.loads(grpcurl("grpc.health.v1.Health/Check").stdout) == {"status": "SERVING"}
    assert grpcurl("describe").returncode == 0

    messages = [{"role": "user", "content": "héllo"}]
    sampling = {"temperature": 1, "seed": 1, "max_tokens": 9, "ignore_eos": True}
    request = json.dumps({"messages": messages, "sampling": sampling})
    printed = grpcurl("jaxinfer.v1.Inference/Generate", "-d", request).stdout
    parts = json.loads("[" + printed.replace("}\n{", "},{") + "]")
    (expected,) = direct(server.service, messages=messages, params=seeded(9))
    assert [
        token for part in parts for token in part.get("tokenIds") or part["token_ids"]
    ] == expected["token_ids"]
    assert "".join(part.get("text", "") for part in parts) == expected["text"]
