"""The Python API reads the paths in its messages."""

import io
import re

import numpy as np
import pytest
from PIL import Image

from jaxinfer import LLM, RequestError, SamplingParams
from jaxinfer.service import Service
from jaxinfer.text.chat.messages import sample_call
from tests.support.seeing import clip, mp4, picture, png, reply, says, serve

GREEDY = SamplingParams(max_tokens=6, temperature=0)


@pytest.fixture
def llm(monkeypatch, tmp_path):
    (tmp_path / "a b.png").write_bytes(png())
    (tmp_path / "c.mp4").write_bytes(mp4())
    monkeypatch.chdir(tmp_path)
    with serve() as service:
        monkeypatch.setattr(Service, "open", lambda *_: service)
        yield LLM("m")


def test_every_source_gives_the_same_reply(llm, tmp_path):
    path, image = tmp_path / "a b.png", Image.open(io.BytesIO(png()))
    parts = [{"type": "image", "image": x} for x in (path, png(), image, np.asarray(image))]
    parts += [{"type": "image", key: "a b.png"} for key in ("image", "path", "url")]
    parts += [{"type": "image_url", "image_url": {"url": path.as_uri()}}]
    chats = [[says(part, {"type": "video", "video": "c.mp4"}, "Hi")] for part in parts]
    want = reply(llm._service, [says(picture(), clip(), "Hi")])
    assert [done.token_ids for done in llm.chat(chats, GREEDY)] == [want.token_ids] * len(parts)
    assert [t for delta in llm.stream(chats[0], GREEDY) for t in delta.token_ids] == want.token_ids
    assert llm.tokenize(chats[0]) == want.prompt_token_ids
    assert "<|vision_start|><|image_pad|><|image_pad|><|vision_end|><0.2" in llm.render(chats[0])
    assert chats[0][0]["content"][0]["image"] is path


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("none.png", "cannot read none.png: No such file"),
        (".", "not a plain file"),
        ("https://example.com/a.png", "is a link"),
        ("large.png", "large.png has 33,554,433 bytes; the limit is 32 MiB"),
    ],
)
def test_what_cannot_be_read_is_refused_and_a_tools_gets_a_note(llm, name, cause):
    with open("large.png", "wb") as file:
        file.truncate(2**25 + 1)
    with pytest.raises(RequestError, match=rf"messages\[0\].content\[1\].*{cause}"):
        llm.chat([says("Hi", {"type": "image", "image": name})])
    result = says({"type": "image", "image": name}, role="tool", tool_call_id="abcdefghi")
    assert re.search(rf"\[image omitted: .*{cause}", llm.render([*sample_call()[:2], result]))


def test_a_setting_beside_a_path_is_refused(llm):
    with pytest.raises(RequestError, match="has min_pixels"):
        llm.chat([says({"type": "image", "image": "a b.png", "min_pixels": 4096})])
