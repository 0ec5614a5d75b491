"""Pictures and clips over gRPC."""

import asyncio
import io
from contextlib import closing

import grpc
import numpy as np
import pytest
from PIL import Image

from jaxinfer import SamplingParams
from jaxinfer.errors import RequestError
from jaxinfer.media import limits
from serve.grpc import inference_pb2 as pb
from serve.grpc.client import AsyncClient, Client, ServerError
from serve.grpc.conversations import messages_to_proto
from tests.serve.harness import Server, choices
from tests.support.seeing import clip, mp4, padded, picture, png, reply, says, serve

MIB = 2**20
GREEDY = SamplingParams(max_tokens=6, temperature=0)
CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": {}}}


@pytest.fixture(scope="module")
def server():
    with serve() as service, closing(Server(service)) as made, Client(made.address) as made.client:
        yield made


def ids(server, messages):
    return choices(server.client.generate(messages=messages, params=GREEDY))[0]["token_ids"]


def tokenize(server, sent, name="Tokenize"):
    """Without our client."""
    with grpc.insecure_channel(server.address) as channel:
        call = channel.stream_unary(f"/jaxinfer.v1.Inference/{name}")
        return pb.TokenizeResponse.FromString(call(iter(sent), timeout=30)).token_ids


def test_a_conversation_gets_the_reply_that_it_gets_in_process(server):
    damaged = {"type": "image", "image": png(seed=3)[:-200]}
    link = {"type": "image_url", "image_url": "https://example.com/a.png"}
    messages = [
        says("Is", "this", picture(), clip(), "it?"),
        {"role": "assistant", "tool_calls": [CALL]},
        says(picture(32, 96), damaged, link, {"type": "file"}, role="tool", tool_call_id="a"),
    ]
    got, want = ids(server, messages), reply(server.service, messages)
    assert got == want.token_ids
    assert server.service.detokenize(want.prompt_token_ids).count(" omitted: ") == 3
    assert server.client.tokenize(messages=messages[:1]) == server.service.tokenize(messages[:1])
    info = server.client.model_info()
    assert (info.takes_images, info.takes_video) == (True, True)


def test_the_client_sends_pixels_and_files(server, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png())
    image, want = Image.open(io.BytesIO(png())), ids(server, [says(picture())])
    assert want != ids(server, [says(picture(seed=1))])
    for source in (png(), image, np.asarray(image), path):
        assert ids(server, [says({"type": "image", "image": source})]) == want
    with pytest.raises(RequestError, match="opens no files"):
        ids(server, [says({"type": "image", "image": str(path)})])
    with pytest.raises(RequestError, match="has max_pixels"):
        ids(server, [says({"type": "image", "image": path, "max_pixels": 4096})])


def test_the_client_sends_a_note_for_a_tools_file_that_it_cannot_read(tmp_path):
    missing = {"type": "image", "image": tmp_path / "none.png"}
    (result,) = messages_to_proto([says(missing, role="tool")])
    assert result.parts[0].text.startswith("[image omitted: cannot read")
    with pytest.raises(RequestError, match="cannot read"):
        messages_to_proto([says(missing)])


def test_placeholders_have_no_logprobs(server):
    params = SamplingParams(max_tokens=0, prompt_logprobs=1)
    (done,) = choices(server.client.generate(messages=[says(picture(), "Hi")], params=params))
    unscored = [one.token_id for one in done["prompt_logprobs"][1:] if one.logprob is None]
    assert server.service.detokenize(unscored) == "<|image_pad|>" * 2


def test_a_request_past_the_limit_of_a_message_goes_in_chunks(server, monkeypatch):
    large = [says(*({"type": "image", "image": padded(png(seed=n), 22 * MIB)} for n in range(3)))]
    small = [says(*(picture(seed=n) for n in range(3)))]
    assert ids(server, large) == ids(server, small)

    async def count():
        async with AsyncClient(server.address) as client:
            return await client.tokenize(messages=large)

    assert asyncio.run(count()) == server.service.tokenize(small)
    monkeypatch.setattr(limits, "MAX_TOTAL_BYTES", MIB)
    with pytest.raises(ServerError, match=r"RESOURCE_EXHAUSTED.*limit of 17825792 bytes"):
        ids(server, large)


def test_only_pictures_and_clips_may_pass_the_usual_limit(server):
    def request(**part):
        message = pb.Message(role="user", parts=[pb.Part(**part)])
        return [pb.TokenizeRequest(messages=[message]).SerializeToString()]

    large = request(image=padded(png(), 17 * MIB))
    assert tokenize(server, large) == server.service.tokenize([says(picture())])
    with pytest.raises(grpc.RpcError, match="16777216 bytes beside its pictures"):
        tokenize(server, request(text="x" * 17 * MIB))


def test_a_model_that_reads_only_text_has_the_same_room_for_a_tools_files():
    seen = says({"type": "image", "image": bytes(17 * MIB)}, role="tool", tool_call_id="a")
    messages = [says("Look."), {"role": "assistant", "tool_calls": [CALL]}, seen]
    whole = pb.TokenizeRequest(messages=messages_to_proto(messages)).SerializeToString()
    with serve(vision="vision is off") as service, closing(Server(service)) as blind:
        want = service.tokenize(messages)
        assert tokenize(blind, [whole]) == want
        with Client(blind.address) as client:  # It sends chunks.
            assert client.tokenize(messages=messages) == want


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (pb.Message(role="user", content="", parts=[pb.Part(text="")]), "both content and parts"),
        (pb.Message(role="user", parts=[pb.Part()]), "none of text, image and video"),
        (pb.Message(role="user", parts=[pb.Part.FromString(b"\x22\x00")]), "field 4 of Part"),
        (pb.Message(role="user", parts=[pb.Part(image=mp4())]), "not a PNG"),
    ],
)
def test_a_malformed_message_is_refused(server, message, cause):
    data = pb.TokenizeRequest(messages=[message]).SerializeToString()
    chunks = [pb.Chunk(data=piece).SerializeToString() for piece in (data[:3], b"", data[3:])]
    with pytest.raises(grpc.RpcError, match=cause):
        tokenize(server, chunks, "TokenizeFromChunks")
    with pytest.raises(grpc.RpcError, match="a Chunk must hold its data and nothing else"):
        tokenize(server, [data], "TokenizeFromChunks")
