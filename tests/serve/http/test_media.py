"""Pictures and clips from the real clients. The fake's reply depends on every token and pixel."""

import base64
import json
import threading
import tracemalloc
from contextlib import closing

import anthropic
import openai
import pytest

from jaxinfer.media import limits
from jaxinfer.media.pictures import Picture
from jaxinfer.service.generate import held_files
from serve.api import large_bodies, wire
from serve.api.errors import ApiError
from serve.http import exchange
from tests.serve.http.support import Server, read, refusal
from tests.support.seeing import clip, data_url, mp4, padded, picture, png, reply, says, serve

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
MIB = 2**20
GREEDY = {"model": "m", "extra_body": {"temperature": 0}}
CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
DAMAGED = png(seed=5)[:-200]


@pytest.fixture(scope="module")
def server():
    with serve() as service, closing(Server(service)) as made:
        yield made


def part_for(route, data):
    """`data` is a file, or a link."""
    url = data if isinstance(data, str) else data_url(data)
    if route == CHAT:
        return {"type": "image_url", "image_url": {"url": url, "detail": "high"}}
    if route == RESPONSES:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    if isinstance(data, str):
        return {"type": "image", "source": {"type": "url", "url": url}}
    encoded = base64.b64encode(data).decode()
    source = {"type": "base64", "media_type": "image/png", "data": encoded}
    return {"type": "image", "source": source, "cache_control": {"type": "ephemeral"}}


def history(route, asked, seen):
    """The user sends one picture, and a tool gives another."""
    text = "input_text" if route == RESPONSES else "text"
    question = says(part_for(route, asked), {"type": text, "text": "Like this?"})
    result = [{"type": text, "text": "Seen:"}, part_for(route, seen)]
    if route == CHAT:
        call = {"role": "assistant", "tool_calls": [CALL]}
        return [question, call, says(*result, role="tool", tool_call_id="c")]
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": "c", **CALL["function"]}
        return [question, call, {"type": "function_call_output", "call_id": "c", "output": result}]
    call = says({"type": "tool_use", "id": "c", "name": "look", "input": {}}, role="assistant")
    return [question, call, says({"type": "tool_result", "tool_use_id": "c", "content": result})]


def streamed(server, route, turns):
    """The prompt's length as the client is told it, and the reasoning that the reply opens with."""
    if route == CHAT:
        settings = {"max_tokens": 6, "stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = server.openai.chat.completions.create(messages=turns, **settings, **GREEDY)
        texts = (chunk.choices[0].delta.to_dict().get("reasoning", "") for chunk in chunks)
        return last.usage.prompt_tokens, "".join(texts)
    if route == RESPONSES:
        events = server.openai.responses.create(
            input=turns, max_output_tokens=6, stream=True, **GREEDY
        )
        done = list(events)[-1].response
        return done.usage.input_tokens, done.output[0].content[0].text
    with server.anthropic.messages.stream(messages=turns, max_tokens=6, **GREEDY) as stream:
        first = next(iter(stream)).message.usage.input_tokens
        return first, stream.get_final_message().content[0].thinking


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_pictures_reach_the_model_from_users_and_tools(server, route):
    replies = set()
    damaged = png(seed=len(route))[:-200]  # Unknown to the server until it decodes it.
    for seen in (png(32, 96), png(32, 96, seed=1), damaged, "https://example.com/a.png"):
        got = streamed(server, route, history(route, png(), seen))
        want = reply(server.service, history(CHAT, png(), seen))
        assert got == (len(want.prompt_token_ids), want.reasoning)
        replies.add(got[1])
    assert len(replies) == 4


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize(
    ("sent", "cause"),
    [(DAMAGED, "damaged"), ("https://example.com/a.png", "is a link"), ("/a.png", "no files")],
    ids=["damaged", "link", "path"],
)
def test_a_users_bad_picture_is_refused_before_the_stream_begins(server, route, sent, cause):
    turns = [says("Be brief.", role="system"), *history(route, sent, png())]
    place = "input" if route == RESPONSES else "messages"
    refused = anthropic.BadRequestError if route == MESSAGES else openai.BadRequestError
    with pytest.raises(refused, match=rf"{place}\[1\].content\[0\] .*{cause}"):
        streamed(server, route, turns)


def test_file_ids_are_refused(server):
    stored = {"type": "image", "source": {"type": "file", "file_id": "f"}}
    assert "file_id" in refusal(server, MESSAGES, {"messages": [says(stored)], "max_tokens": 1})
    stored = {"type": "input_image", "file_id": "f", "detail": "auto"}
    assert "file_id" in refusal(server, RESPONSES, {"input": [says(stored)]})


def test_a_parts_own_settings_are_refused(server):
    cases = [(r, part_for(r, png()) | {"max_pixels": 4096}) for r in (CHAT, RESPONSES, MESSAGES)]
    nested = {"type": "image_url", "image_url": {"url": data_url(png()), "max_pixels": 4096}}
    for route, part in [*cases, (CHAT, nested)]:
        body = {"input" if route == RESPONSES else "messages": [says(part)], "max_tokens": 1}
        assert "has max_pixels" in refusal(server, route, body)


def test_clips_and_the_counting_routes(server):
    messages = [says(clip(), "What?")]
    want = reply(server.service, messages)
    assert streamed(server, CHAT, messages) == (len(want.prompt_token_ids), want.reasoning)
    turn = says({"type": "input_video", "video_url": data_url(mp4())}, "What?")
    assert streamed(server, RESPONSES, [turn])[1] == want.reasoning

    turns = history(CHAT, png(), png(96, 96))
    counted = server.ask("/tokenize", {"messages": turns})
    assert counted.json["tokens"] == reply(server.service, turns).prompt_token_ids
    assert counted.headers["x-jaxinfer-ignored"] == "messages[].content[].image_url.detail"
    turns = history(MESSAGES, png(), png(96, 96))
    count = server.anthropic.messages.count_tokens(model="m", messages=turns).input_tokens
    assert count == counted.json["count"]


def test_a_model_that_sees_is_not_told_that_it_reads_only_text(server):
    turns = history(MESSAGES, png(), png())
    turns[-1]["content"][0] |= {"is_error": True}
    turns[-1]["content"][0]["content"].append({"type": "document", "source": {"type": "url"}})
    prompts = server.prompts()
    server.anthropic.messages.create(model="m", messages=turns, max_tokens=1)
    server.service.runner.script = None
    assert "Error: Seen:<|vision_start|>" in prompts[0]
    assert "<|vision_end|>[document omitted: this model cannot read it]" in prompts[0]


def test_only_files_may_pass_the_usual_limit_of_a_body(server, start, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_BODY_BYTES", 10_000)
    large = padded(png(), 30_000)
    for route in (CHAT, RESPONSES, MESSAGES):
        got = streamed(server, route, history(route, large, large))
        assert got[1] == reply(server.service, history(CHAT, png(), png())).reasoning
    document = {"type": "document", "source": {"type": "text", "data": "a b " * 9000}}
    for target, route, body in (
        (server, CHAT, {"messages": [says(picture(), "x" * 10_000)]}),
        (server, MESSAGES, {"messages": [says(document)], "max_tokens": 1}),
        (server, "/v1/completions", {"prompt": "a", "url": data_url(large)}),
        (start(), CHAT, {"messages": [says("x" * 10_000)]}),
    ):
        assert target.ask(route, body).status == 413
    monkeypatch.setattr(limits, "MAX_CLIP_BYTES", 20_000)
    assert "holds a file" in server.ask(CHAT, {"messages": history(CHAT, large, large)}).text


def test_a_model_that_reads_only_text_has_the_same_room_for_a_tools_files(monkeypatch):
    monkeypatch.setattr(exchange, "MAX_BODY_BYTES", 10_000)
    with serve(vision="vision is off") as service, closing(Server(service)) as blind:
        for route in (CHAT, RESPONSES, MESSAGES):
            small, large = (
                streamed(blind, route, [says("Look."), *history(route, png(), seen)[1:]])
                for seen in (png(8, 8), padded(png(), 30_000))
            )
            assert small == large


def test_a_large_body_is_parsed_as_a_small_one_is():
    run = "QUJD/+" * 1000
    value = {
        "a": [{"url": run, "data": f"{run}\né{run}"}, {"image": "short", "video": {"url": run}}],
        "text": json.dumps({"url": run}),
        "b": {"data": f'{run}"{run}', "url": f"{run}\\"},
    }
    for text in (json.dumps(value), json.dumps(value, indent=1).replace("/", "\\/")):
        assert large_bodies.parse(bytearray(text.encode()), 32_000) == wire.parse(text.encode())
    for broken in (f'[NaN, {{"url": "{run}"}}]', f'{{"url": "{run}\\x"}}', f'{{"url": "{run}'):
        with pytest.raises(ApiError):
            large_bodies.parse(bytearray(broken.encode()), 32_000)


def test_waiting_requests_hold_their_files_once_and_within_a_bound(server, monkeypatch):
    monkeypatch.setattr(held_files, "MAX_HELD_FILE_BYTES", 20 * MIB)
    turn = says(part_for(CHAT, padded(png(), 13 * MIB)))
    body = json.dumps({"messages": [turn], "max_tokens": 4}).encode()
    tracemalloc.start()
    try:
        with server.held() as reached:
            first = server.send(CHAT, body)
            assert reached.wait(30)
            held, _ = tracemalloc.get_traced_memory()
            assert server.ask(CHAT, body).status == 429
    finally:
        tracemalloc.stop()
    assert 13 * MIB < held < 18 * MIB
    assert read(first.getresponse()).status == server.ask(CHAT, body).status == 200


def test_a_body_counts_while_its_pictures_wait_to_be_checked(server, monkeypatch):
    begun, release = threading.Event(), threading.Event()
    monkeypatch.setattr(held_files, "MAX_HELD_FILE_BYTES", 3 * MIB)
    monkeypatch.setattr(Picture, "check", lambda _: begun.set() or release.wait(10))
    body = json.dumps({"messages": [says(picture(seed=77))], "max_tokens": 4}).encode()
    first = server.send(CHAT, body := body.ljust(2 * MIB))
    assert begun.wait(30)
    assert server.ask(CHAT, body).status == 429
    release.set()
    assert read(first.getresponse()).status == 200
