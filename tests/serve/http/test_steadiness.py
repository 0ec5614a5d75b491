"""Hang-ups, slow and silent clients, a full queue, failures, access and shutdown."""

import http.client
import logging
import socket
import ssl
import subprocess
import threading
from unittest import mock

import anthropic
import openai
import pytest

from jaxinfer.errors import OptionError
from serve import slow_clients
from serve.access import Access
from serve.http import exchange
from serve.http import server as http_server
from serve.metrics import Metrics
from tests.serve.harness import wait_until, write_certificate
from tests.serve.http.support import HELLO, ROUTES, Server, body_for, read

COMPLETIONS, CHAT, RESPONSES, MESSAGES = ROUTES
LONG = {"length": 1500, "ignore_eos": True}
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"


def wanted(server):
    """How many choices run or wait, and still have a reader."""
    return len(server.service._admission.places)


def response_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return read(response)


def closed(connection):
    try:
        return connection.recv(1) == b""
    except ConnectionError:
        return True


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields", "choices"),
    [
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 2}, 4),
        (CHAT, {"n": 2}, 2),
        (RESPONSES, {}, 1),
        (MESSAGES, {}, 1),
    ],
)
def test_a_hang_up_stops_running_and_queued_work(start, route, fields, choices, stream):
    server, body = start(slots=choices), body_for(route, **LONG, **fields, stream=stream)
    runner = server.service.runner
    with server.held(after=3) as reached:
        running = server.send(route, body)
        assert reached.wait(30)
        queued = server.send(route, body)
        wait_until(lambda: wanted(server) == 2 * choices)
        queued.close()
        wait_until(lambda: wanted(server) == choices)
        running.close()
        wait_until(lambda: wanted(server) == 0)
        steps = len(runner.arguments("decode"))
    wait_until(lambda: not server.service._admission.unanswered)
    wait_until(lambda: server.service.stats()["pages_in_use"] == 0)
    assert len(runner.arguments("decode")) <= steps + 3
    assert len(runner.arguments("start")) <= choices


def big_stream(server):
    """Asks for far more bytes than the sockets between us can hold."""
    connection = socket.socket()
    connection.settimeout(30)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", server.port))
    body = b'{"prompt": "a", "max_tokens": 400, "logprobs": 5, "ignore_eos": true, "stream": true}'
    connection.sendall(HEAD + b"Content-Length: %d\r\n\r\n" % len(body) + body)
    return connection


@pytest.fixture
def stalled(monkeypatch):
    """Shrinks the server's buffers, and is set once one of them is full."""
    full, kind = threading.Event(), http_server._Connection
    made, paused = kind.connection_made, kind.pause_writing

    def shrink(self, transport):
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
        transport.set_write_buffer_limits(1024)
        made(self, transport)

    monkeypatch.setattr(kind, "connection_made", shrink)
    monkeypatch.setattr(kind, "pause_writing", lambda self: (paused(self), full.set()))
    return full


def test_a_reader_that_stalls_delays_nobody_and_loses_nothing(start, stalled):
    server = start(slots=1)
    with big_stream(server) as slow:
        assert stalled.wait(30)
        assert server.ask(CHAT, body_for(CHAT)).status == 200  # It needed the only slot.
        events = response_on(slow).events
    assert sum(len(event["choices"][0]["logprobs"]["tokens"]) for event in events) == 400


def test_a_reader_that_never_resumes_is_dropped(start, stalled, monkeypatch):
    monkeypatch.setattr(slow_clients, "UNREAD_SECONDS", 0)
    server = start()
    dropped, kind = threading.Event(), http_server._Connection
    lost = kind.connection_lost
    monkeypatch.setattr(kind, "connection_lost", lambda *given: (lost(*given), dropped.set()))
    with big_stream(server) as slow:
        assert dropped.wait(30)
        assert stalled.is_set()
        with pytest.raises((http.client.HTTPException, ConnectionError)):
            response_on(slow)


def test_stopping_amid_a_large_unread_reply_logs_nothing(server, stalled, caplog):
    padding = {"padding": "a" * 4 * exchange._WRITE_BYTES}
    body = body_for(RESPONSES, metadata=padding)
    server.send(RESPONSES, body)
    assert stalled.wait(30)
    server.close()
    assert not caplog.records


def test_headers_that_never_come(server, monkeypatch):
    reused = server.connect()
    reused.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
    assert response_on(reused).status == 200
    monkeypatch.setattr(http_server, "HEADER_SECONDS", 0.05)
    silent = server.connect()
    reused.sendall(HEAD)
    assert closed(silent)
    assert closed(reused)


def test_a_body_that_never_comes(server, monkeypatch):
    monkeypatch.setattr(slow_clients, "UPLOAD_SECONDS", 0.05)
    connection = server.connect()
    connection.sendall(HEAD + b"Content-Length: 100\r\n\r\n{")
    assert response_on(connection).status == 408
    assert closed(connection)


def test_a_large_body_is_refused_before_it_ends(server, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_BODY_BYTES", 1000)
    declared, chunked = server.connect(), server.connect()
    declared.sendall(HEAD + b"Content-Length: 1001\r\n\r\n")
    chunked.sendall(HEAD + b"Transfer-Encoding: chunked\r\n\r\n3e9\r\n" + b" " * 1001)
    assert response_on(declared).status == response_on(chunked).status == 413
    with pytest.raises(anthropic.APIStatusError) as caught:
        server.anthropic.messages.create(model="fake", messages=HELLO * 9999, max_tokens=1)
    assert caught.value.body["error"]["type"] == "request_too_large"


def test_other_requests_are_served_during_a_slow_parse(server, monkeypatch):
    parsing, release, parse = threading.Event(), threading.Event(), exchange.wire.parse

    def slow(data):
        if len(data) > 10**6:
            parsing.set()
            assert release.wait(30)
        return parse(data)

    monkeypatch.setattr(exchange.wire, "parse", slow)
    large = server.send(CHAT, body_for(CHAT, user="a" * 10**6))
    assert parsing.wait(30)
    assert server.ask(CHAT, body_for(CHAT, stream=True)).status == 200
    release.set()
    assert large.getresponse().status == 200


def test_a_full_queue_is_a_429_before_any_event(start):
    server = start(slots=1)
    server.service.max_queue, engine = 1, server.service._engine
    with server.held() as reached:
        server.send(CHAT, body_for(CHAT, **LONG))
        assert reached.wait(30)
        with mock.patch.object(engine, "submit_all", wraps=engine.submit_all) as submit:
            half_fits = server.ask(
                COMPLETIONS, body_for(COMPLETIONS, prompt=["a", "b"], stream=True)
            )
        assert (half_fits.status, wanted(server), submit.call_count) == (429, 1, 0)
        assert server.ask(COMPLETIONS, body_for(COMPLETIONS, prompt=["a"] * 3)).status == 400
        server.send(CHAT, body_for(CHAT))
        wait_until(lambda: wanted(server) == 2)
        for route in ROUTES:
            for stream in (False, True):
                reply = server.ask(route, body_for(route, stream=stream))
                assert (reply.status, reply.headers["retry-after"]) == (429, "1")
                assert reply.json["error"]["type"] == "rate_limit_error"


STREAMS = {
    CHAT: lambda s: s.openai.chat.completions.create(**body_for(CHAT, 99), stream=True, seed=1),
    RESPONSES: lambda s: s.openai.responses.create(**body_for(RESPONSES, 99), stream=True),
    MESSAGES: lambda s: s.anthropic.messages.create(**body_for(MESSAGES, 99), stream=True),
}


@pytest.mark.parametrize("route", STREAMS)
def test_a_device_failure_in_mid_stream_reaches_the_client(server, route):
    def fail(method, _):
        if method == "decode" and len(server.service.runner.arguments("decode")) > 4:
            raise RuntimeError("the device is gone")

    server.says("a long reply, of more than five tokens")
    server.service.runner.on_call = fail
    stream = STREAMS[route](server)
    next(stream)
    with pytest.raises((openai.APIError, anthropic.APIError), match="the device is gone"):
        list(stream)
    wait_until(lambda: server.ask("/health").status == 503)
    assert server.ask(route, body_for(route)).status == 503


def test_a_bug_is_a_500_and_the_log_holds_no_prompt(server, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    secret = [{"role": "user", "content": "swordfish"}]
    assert server.ask(CHAT, body_for(CHAT, messages=secret)).status == 200
    monkeypatch.setattr(server.service, "prepare", lambda **asked: {}[str(asked)])
    reply = server.ask(MESSAGES, body_for(MESSAGES, messages=secret))
    assert (reply.status, reply.json["error"]["type"]) == (500, "api_error")
    assert "KeyError" in caplog.text
    assert "swordfish" not in caplog.text + reply.text


def test_an_offer_of_http2_is_ignored_in_silence(server, caplog):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": ""}
    assert server.ask(CHAT, body_for(CHAT), offer).status == 200
    assert not caplog.records


def test_the_key_guards_all_but_health(start):
    service = start().service
    server = Server(service, access=Access(api_keys=("k",)), metrics=Metrics(service))
    try:
        assert server.ask("/health").status == 200
        for path in ("/metrics", "/v1/models", "/other"):
            assert server.ask(path).status == 401
        for client, package in ((server.openai, openai), (server.anthropic, anthropic)):
            with pytest.raises(package.AuthenticationError):
                client.models.list()
            assert client.with_options(api_key="k").models.list().data
        for route in ROUTES:
            assert (
                server.ask(route, body_for(route)).json["error"]["type"] == "authentication_error"
            )
        reply = server.ask("/metrics", headers={"authorization": "Bearer k"})
        assert reply.headers["content-type"].startswith("text/plain")
        assert "# TYPE" in reply.text
    finally:
        server.close()


def test_tls(start, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    server = start(listening={"access": Access(tls_cert=cert, tls_key=key)})
    http_client = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=cert))
    url = f"https://{server.address}/v1"
    with openai.OpenAI(base_url=url, api_key="unused", http_client=http_client) as client:
        assert list(client.chat.completions.create(**body_for(CHAT), stream=True))
    with pytest.raises((http.client.HTTPException, ConnectionError)):
        server.ask("/health")
    with pytest.raises(OptionError, match="PEM certificate"):
        start(listening={"access": Access(tls_cert=key, tls_key=key)})


def test_unfinished_tls_handshakes_make_way(start, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(slow_clients, "MAX_WAITS", 3)
    cert, key = write_certificate(tmp_path)
    server = start(listening={"access": Access(tls_cert=cert, tls_key=key)})
    oldest, *_ = (server.connect() for _ in range(3))
    context = ssl.create_default_context(cafile=cert)
    with context.wrap_socket(server.connect(), server_hostname="127.0.0.1") as secure:
        secure.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert response_on(secure).status == 200
    oldest.settimeout(10)
    assert closed(oldest)
    server.close()
    assert not caplog.records


def test_draining_refuses_only_new_generation(start):
    draining = threading.Event()
    server = start(listening={"draining": draining.is_set})
    with server.held() as reached:
        begun = server.send(CHAT, body_for(CHAT, ignore_eos=True))
        assert reached.wait(30)
        draining.set()
        assert server.ask("/health").status == 503
        assert {server.ask(route, body_for(route)).status for route in ROUTES} == {503}
        assert server.ask("/tokenize", {"prompt": "a"}).status == 200
    assert begun.getresponse().status == 200


def test_exit_lets_requests_finish_within_the_grace(start):
    server = start(listening={"grace": 60})
    idle = server.connect()
    with server.held(after=2):
        response = server.send(CHAT, body_for(CHAT, 20, ignore_eos=True, stream=True)).getresponse()
        server.stop()
        assert closed(idle)
    assert read(response).events[-1]["choices"][0]["finish_reason"] == "length"


def test_exit_tells_those_that_outlast_the_grace(server, caplog):
    with server.held(after=2):
        streamed = server.send(MESSAGES, body_for(MESSAGES, **LONG, stream=True)).getresponse()
        whole = server.send(CHAT, body_for(CHAT, **LONG))
        wait_until(lambda: wanted(server) == 2)
        server.stop()
        assert read(streamed).events[-1]["error"]["type"] == "overloaded_error"
        assert whole.getresponse().status == 503
        assert wanted(server) == 0
    server.close()
    assert not caplog.records
