"""Pictures in a job's lines, and in files beside its input."""

import functools

import pytest

from jaxinfer.media import limits
from serve.batch.media import NamedFiles
from tests.serve.batch.support import openai_line
from tests.support.batch_jobs import read_records
from tests.support.seeing import TOWER, data_url, png, says
from tests.support.towers import write_qwen

SETTINGS = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    write_qwen(folder := tmp_path_factory.mktemp("seeing"))
    return folder


@pytest.fixture
def run(batch, seeing, files):
    (files.input.parent / "pictures").mkdir()
    (files.input.parent / "pictures/a.png").write_bytes(png())
    return functools.partial(batch, model=seeing, tower=TOWER)


def line(name, part):
    return {"custom_id": name, "messages": [says(part, "What?")], **SETTINGS}


def answers(files):
    def answer(record):
        if record["error"]:
            return record["error"]["message"]
        body = record["response"]["body"]
        return body["choices"][0]["message"] if "choices" in body else body["usage"]

    return {record["custom_id"]: answer(record) for record in read_records(files.output)}


def test_a_path_is_relative_to_the_input_and_gives_what_a_data_url_does(run, files):
    path = files.input.parent / "pictures/a.png"
    part = {"type": "input_image", "image_url": "pictures/a.png"}
    lines = [
        line("data", {"type": "image_url", "image_url": {"url": data_url(png())}}),
        line("other", {"type": "image_url", "image_url": {"url": data_url(png(seed=1))}}),
        line("relative", {"type": "image_url", "image_url": {"url": "pictures/a.png"}}),
        line("bare", {"type": "image", "image": "pictures/a.png"}),
        line("url", {"type": "image", "url": path.as_uri()}),
        line("link", {"type": "image", "url": "https://example.com/a.png"}),
        line("sized", {"type": "image", "image": "pictures/a.png", "max_pixels": 4096}),
        line("odd", {"type": "image", "url": "file://[\0"}),
        openai_line("response", "/v1/responses", input=[says(part)], max_output_tokens=1),
    ]
    assert run(lines=lines).status == 0
    got = answers(files)
    assert got["data"] == got["relative"] == got["bare"] == got["url"] != got["other"]
    assert "has max_pixels" in got["sized"]
    assert "is a link" in got["link"]
    assert "not a data URL" in got["odd"]
    assert got["response"]["input_tokens"] > 32


def test_a_file_counts_as_part_of_its_line(run, files):
    folder = files.input.parent / "pictures"
    lines = [line(name, {"type": "image", "path": f"pictures/{name}.png"}) for name in "ab"]
    assert run(lines=lines).status == 0
    assert "cannot read" in answers(files)["b"]
    (folder / "b.png").write_bytes(png())
    assert len(run().runner.arguments("start")) == 1
    assert answers(files)["a"] == answers(files)["b"]
    assert run().runner is None
    assert "change in the vision tower or its options" in run("--max-image-tokens", 8).err
    (folder / "a.png").write_bytes(png(seed=1))
    changed = run()
    assert changed.status == 1
    assert "request 1, which line" in changed.err


@pytest.mark.parametrize("route", ["messages", "input"])
def test_a_tools_file_that_cannot_be_read_or_has_no_room_gets_a_note(route, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TOTAL_BYTES", len(png()))
    (tmp_path / "a.png").write_bytes(png())
    with open(tmp_path / "large.png", "wb") as file:
        file.truncate(limits.MAX_PICTURE_BYTES + 1)
    parts = [{"type": "image", "image": f"{name}.png"} for name in ("a", "a", "none", "large")]
    key, item = ("content", {"role": "tool"}) if route == "messages" else ("output", {})
    body = {route: [item | {key: parts}]}
    old, new, missing, large = NamedFiles(body, tmp_path).inlined(body, ["image"])[route][0][key]
    assert new["image"] == data_url(png(), "")
    assert "room for only the newest" in old["text"]
    assert "No such file" in missing["text"]
    assert "the limit is 32 MiB" in large["text"]
