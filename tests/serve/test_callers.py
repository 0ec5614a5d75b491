"""Callers with different keys or salts share nothing, on every route of both ports."""

import contextlib
import itertools

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from jaxinfer.errors import InternalError
from serve.access import Access, client_key, keys_from_environment
from serve.grpc.client import Client, ServerError
from tests.serve import harness
from tests.serve.harness import seeded
from tests.serve.http import support
from tests.serve.http.support import ROUTES, body_for

KEYS = ("alice", "bob")
_fresh = itertools.count()


@pytest.fixture(scope="module")
def ports():
    with (
        contextlib.closing(support.fake_service()) as service,
        contextlib.closing(support.Server(service, access=Access(KEYS))) as http,
        contextlib.closing(harness.Server(service, access=Access(KEYS))) as rpc,
    ):
        yield http, rpc


def cached_tokens(ports, route, text, key, salt=None):
    http, rpc = ports
    if route == "grpc":
        with Client(rpc.address, api_key=key) as client:
            *_, last = client.generate(text, seeded(1, cache_salt=salt))
        return last.usage.cached_tokens
    (field,) = ROUTES[route][0]
    source = text if field == "prompt" else [{"role": "user", "content": text}]
    body = body_for(route, 1, **{field: source}, cache_salt=salt)
    usage = http.ask(route, body, {"x-api-key": key}).json["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


def new_text():
    return f"{next(_fresh)}" + " a secret?" * 50


@pytest.mark.parametrize("route", [*ROUTES, "grpc"])
def test_a_prompt_is_cached_for_its_own_key_and_salt(ports, route):
    text, callers = new_text(), list(itertools.product(KEYS, (None, "a", "b")))
    assert not any(cached_tokens(ports, route, text, *caller) for caller in callers)
    assert all(cached_tokens(ports, route, text, *caller) for caller in callers)


def test_a_key_has_one_cache_on_both_ports(ports):
    text = new_text()
    assert not cached_tokens(ports, "grpc", text, "bob")
    assert cached_tokens(ports, "/v1/completions", text, "bob")


def test_grpc_refuses_a_web_page(ports):
    with grpc.insecure_channel(ports[1].address) as channel, pytest.raises(grpc.RpcError) as caught:
        check = health_pb2_grpc.HealthStub(channel).Check
        check(health_pb2.HealthCheckRequest(), metadata=[("origin", "https://page.example")])
    assert caught.value.code() == grpc.StatusCode.PERMISSION_DENIED


def test_the_variable_holds_several_keys_and_a_comma_is_part_of_one(monkeypatch):
    monkeypatch.setenv("JAXINFER_API_KEY", "a,b;c d\ne\n")
    assert keys_from_environment() == ("a,b;c", "d", "e")
    assert (client_key(None), client_key("f"), client_key("")) == ("a,b;c", "f", None)


def test_a_fault_in_one_request_is_not_blamed_on_its_caller(ports, monkeypatch):
    def fail(*_, **__):
        raise InternalError("nobody's fault")

    http, rpc = ports
    monkeypatch.setattr(http.service, "prepare", fail)
    monkeypatch.setattr(http.service, "preparer", fail)
    for route in ROUTES:
        reply = http.ask(route, body_for(route), {"x-api-key": "bob"})
        assert (reply.status, reply.json["error"]["message"]) == (500, "nobody's fault")
    with Client(rpc.address, api_key="bob") as client, pytest.raises(ServerError, match="INTERNAL"):
        next(client.generate("hi"))
