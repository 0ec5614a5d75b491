"""What a web page can get from the server: Origin, Host and CORS."""

import pytest

from jaxinfer.errors import OptionError
from serve.access import Access
from serve.metrics import Metrics
from serve.origins import Origins
from tests.serve.http.support import HELLO, ROUTES, Server, body_for, read

COMPLETIONS, CHAT, RESPONSES, MESSAGES = ROUTES
PAGE, OTHER = "https://page.example", "https://other.example"
EVERY_ROUTE = {route: body_for(route) for route in ROUTES} | {
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
    **dict.fromkeys(("/v1/models", "/v1/models/fake", "/health", "/metrics")),
}


def preflight(server, origin):
    connection = server.send("/health")
    connection.getresponse().read()
    asked = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization,content-type,x-stainless-lang",
        "access-control-request-private-network": "true",
    }
    connection.request("OPTIONS", CHAT, headers={"origin": origin} | asked)
    return read(connection.getresponse())


def test_by_default_no_route_answers_a_page(start):
    service = start().service
    server = Server(service, metrics=Metrics(service))
    try:
        for headers, flag in (
            ({"origin": PAGE, "content-type": "text/plain"}, "--allowed-origin"),
            ({"origin": "null"}, "--allowed-origin"),
            ({"origin": "http://localhost:3000"}, "--allowed-origin"),
            ({"host": f"page.example:{server.port}"}, "--allowed-host"),
        ):
            for route, body in EVERY_ROUTE.items():
                reply = server.ask(route, body, headers)
                assert (reply.status, reply.json["error"]["type"]) == (403, "permission_error")
                assert flag in reply.json["error"]["message"]
                assert "access-control-allow-origin" not in reply.headers
        assert preflight(server, PAGE).status == 403
        assert service.stats()["jobs"] == 0
        assert {server.ask(route, body).status for route, body in EVERY_ROUTE.items()} == {200}
    finally:
        server.close()


def test_a_probe_may_send_no_host(shared):
    connection = shared.connect()
    connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
    assert connection.recv(12) == b"HTTP/1.1 200"


def test_an_allowed_origin_gets_cors_on_every_kind_of_reply(start, monkeypatch):
    origins = Origins.parse(["HTTPS://Page.example:443/"], [], "127.0.0.1")
    server = start(listening={"access": Access(("k",), origins=origins)})
    allowed = preflight(server, PAGE)
    assert (allowed.status, allowed.headers["access-control-allow-origin"]) == (200, PAGE)
    assert "x-stainless-lang" in allowed.headers["access-control-allow-headers"]
    assert "POST" in allowed.headers["access-control-allow-methods"]

    def status(route, body, key="k"):
        reply = server.ask(route, body, {"origin": PAGE, "x-api-key": key})
        assert reply.headers["access-control-allow-origin"] == PAGE
        assert reply.headers["vary"] == "Origin"
        return reply.status

    assert status(CHAT, body_for(CHAT)) == status(CHAT, body_for(CHAT, stream=True)) == 200
    assert (status(CHAT, {}), status(CHAT, {}, "wrong"), status("/other", None)) == (400, 401, 404)
    monkeypatch.setattr(server.service, "prepare", None)
    assert status(CHAT, body_for(CHAT)) == 500
    assert preflight(server, OTHER).status == 403
    assert server.ask(CHAT, body_for(CHAT), {"origin": OTHER, "x-api-key": "k"}).status == 403


@pytest.mark.parametrize(
    ("host", "arrived_at", "has_keys", "listed", "served"),
    [
        *(
            (host, "127.0.0.1", False, [], True)
            for host in ("LocalHost:80", "localhost.", "a.localhost", "[::1]:1", "0.0.0.0:1")
        ),
        ("host.docker.internal:8000", "127.0.0.1", False, [], True),
        ("bound.example", "127.0.0.1", False, [], True),
        *(
            (host, "127.0.0.1", False, [], False)
            for host in ("localhost.page.example", "127.0.0.1.page.example", "a@localhost", "[")
        ),
        ("page.example", "::1", False, [], False),
        ("page.example", "::ffff:127.0.0.1", False, [], False),
        ("proxy.example", "127.0.0.1", True, [], True),
        ("service-name:8000", "192.0.2.1", False, [], True),
        ("proxy.example:443", "127.0.0.1", False, ["Proxy.example:8000"], True),
        ("page.example", "192.0.2.1", True, ["proxy.example"], False),
        ("192.0.2.1:8000", "192.0.2.1", True, ["proxy.example"], True),
        ("page.example", "127.0.0.1", False, ["*"], True),
    ],
)
def test_which_hosts_are_served(host, arrived_at, has_keys, listed, served):
    origins = Origins.parse([], listed, "bound.example")
    assert (origins.host_refusal(host, arrived_at, has_keys) is None) == served


@pytest.mark.parametrize(
    ("has_keys", "origins", "hosts", "served"),
    [
        (False, [], [], False),  # As a rebinding page calls a server that listens on 0.0.0.0.
        (False, [], ["*"], False),
        (False, [], ["page.example"], True),
        (True, [], [], True),
        (False, ["*"], [], True),
    ],
)
def test_a_page_under_the_servers_own_name(has_keys, origins, hosts, served):
    allowed = Origins.parse(origins, hosts, "0.0.0.0")
    assert (allowed.origin_refusal(PAGE, "page.example", has_keys) is None) == served


def test_an_entry_that_could_never_match_is_refused():
    for origin in ("", "null", "page.example", f"{PAGE}/chat", "https://*.example", f"{PAGE},a"):
        with pytest.raises(OptionError, match="--allowed-origin"):
            Origins.parse([origin], [], "localhost")
    for host in ("", PAGE, "*.example", "a,b"):
        with pytest.raises(OptionError, match="--allowed-host"):
            Origins.parse([], [host], "localhost")
