"""From messages with pictures and clips to a prompt, beside the publishers' own ways."""

import asyncio
import base64
import io
import json
import threading
import time
from functools import partial
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers import image as mistral_image
from mistral_common.tokens.tokenizers.base import SpecialTokens
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from PIL import Image
from transformers.utils.chat_template_utils import render_jinja_template

from jaxinfer import SamplingParams
from jaxinfer.errors import ContextLengthError, RequestError
from jaxinfer.media import limits
from jaxinfer.media.clips import Clip
from jaxinfer.media.pictures import Picture
from jaxinfer.models.processing import PixtralProcessing, RadioProcessing, SmolProcessing
from jaxinfer.service import Caller
from jaxinfer.service.prepare import media_checks
from jaxinfer.text.tokenizers.tokenizer import load_tokenizer
from tests.support import chat
from tests.support.fetched import fetched
from tests.support.seeing import (
    END,
    PAD,
    START,
    VIDEO_PAD,
    clip,
    data_url,
    mp4,
    picture,
    png,
    processor,
    reply,
    says,
    serve,
    tokenizer,
)

# As Nemotron's vision models have it: pictures first and then clips, unless the text has its own.
LABELLING = """
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}
{%- if m.content is string %}{{ m.content }}{% elif m.role != 'user' %}{{ m.content | string }}
{%- else %}
{%- set text = m.content | selectattr('type', 'eq', 'text') | map(attribute='text') | join %}
{%- for p in m.content if p.type == 'image' and '<image>' not in text %}
{{- '<image ' ~ loop.index ~ '>' if loop.length > 1 }}{{ '<image>\n' }}{% endfor %}
{%- for p in m.content if p.type == 'video' and '<video>' not in text %}{{ '<video>\n' }}
{%- endfor %}{{ text }}{% endif %}
{%- for c in m.tool_calls %}{{ c.function.name }}{% endfor %}{{ '<|im_end|>' }}{% endfor %}"""
RADIO = RadioProcessing(least_patches=4, frame_patches=4)
TRUNCATED = {"type": "image", "image": png()[:-200]}


def pixtral():
    return processor(PixtralProcessing(), patch=14, frames=1)


def prompt_of(service, messages, **more):
    return service.prepare(messages=messages, **more).jobs[0].prompt


def text_of(service, messages):
    return service.detokenize(prompt_of(service, messages).ids)


def published(source, messages, **variables):
    """What transformers renders, given the parts as its processors give them."""
    bare = json.loads(json.dumps(messages).replace('_url", "', '", "'))
    variables |= {"add_generation_prompt": True, **chat.NAMED_TOKENS}
    return render_jinja_template([bare], chat_template=source, **variables)[0][0]


def grids(prompt):
    return [(one.segment.rows, one.segment.columns, one.segment.frames) for one in prompt.segments]


def places(prompt):
    return [at for one in prompt.segments for run in one.segment.runs for at in run]


def places_of(service, prompt, *tokens):
    ids = set(service.tokenizer.marker_ids(tokens).values())
    return [at for at, id_ in enumerate(prompt.ids) if id_ in ids]


def after_calls(*results):
    """The results answer calls of their own, which were made in the opposite order."""
    ids = [f"abcdefgh{number}" for number in range(len(results))]
    calls = [
        {"id": id_, "type": "function", "function": {"name": "look", "arguments": {}}}
        for id_ in ids[::-1]
    ]
    told = [says(*r, role="tool", tool_call_id=id_) for id_, r in zip(ids, results, strict=True)]
    return [says("Look."), {"role": "assistant", "content": "", "tool_calls": calls}, *told]


@pytest.fixture(scope="module")
def qwen():
    with serve(state_bytes=64, snapshots=4) as service:
        yield service


@pytest.fixture
def decoded(monkeypatch):
    widths, check = [], Picture.check
    monkeypatch.setattr(Picture, "check", lambda self: (widths.append(self.width), check(self))[0])
    return widths


def test_qwens_template_gets_parts_and_its_markers_are_expanded(qwen):
    messages = [says(clip(), " Is ", "this", picture(), "\nit?"), *after_calls([picture(32, 96)])]
    params = SamplingParams(chat_template_kwargs={"add_vision_id": True})
    prompt = prompt_of(qwen, messages, params=params)
    pairs = "".join(f"<{time} seconds>{START}{VIDEO_PAD * 4}{END}" for time in (0.2, 1.2))
    first, second, rest = published(chat.source("Qwen3.8"), messages, add_vision_id=True).split(PAD)
    want = (first + PAD * 2 + second + PAD * 3 + rest).replace(START + VIDEO_PAD + END, pairs)
    assert "Video 1: <0.2" in want
    assert list(prompt.ids) == qwen.tokenizer.encode_bare(want) == qwen.tokenize(messages, params)
    assert grids(prompt) == [(4, 4, 2), (4, 4, 2), (2, 4, 1), (6, 2, 1)]
    assert places(prompt) == places_of(qwen, prompt, PAD, VIDEO_PAD)


@pytest.mark.parametrize("special", [True, False])
def test_a_typed_placeholder_stays_text_and_takes_no_picture(special):
    typed = f"{START}{PAD}{END} <image> <video> ~0^"
    for template, vision, pad, count in (
        ("Qwen3.8", processor(), PAD, 2),
        (LABELLING, processor(RADIO), "<image>", 3 + 2),
    ):
        with serve(tokenizer(template, special), vision) as service:
            clips = [clip()] * (template == LABELLING)
            prompt = prompt_of(service, [says(typed, picture(64, 32), *clips), says(typed)])
            assert service.detokenize(prompt.ids).count(typed) == 2
            assert len(prompt.media) == 1 + len(clips)
            assert places(prompt) == places_of(service, prompt, pad)
            assert len(places(prompt)) == sum(r * c // 4 for r, c, _ in grids(prompt)) >= count - 1


def test_rows_follow_a_template_that_puts_pictures_before_clips():
    with serve(tokenizer(LABELLING), processor(RADIO)) as service:
        messages = [says("Hi", clip(2), picture(96, 32), picture(32, 32))]
        prompt = prompt_of(service, messages)
        assert grids(prompt) == [(2, 6, 1), (2, 2, 1), (2, 2, 2)]
        assert service.detokenize(prompt.ids) == (
            "<|im_start|>user\n<image 1><img><image><image><image></img>\n"
            "<image 2><img><image></img>\n"
            "Frame 1 sampled at 0.00 seconds and frame 2 sampled at 0.50 seconds: "
            "<img><image></img>\nHi<|im_end|>"
        )


def test_rows_follow_a_template_that_reorders_messages():
    backwards = LABELLING.replace("in messages", "in messages | reverse")
    with serve(tokenizer(backwards), processor(RADIO)) as service:
        prompt = prompt_of(service, [says(picture(96, 32)), says(picture(32, 96))])
        assert grids(prompt) == [(6, 2, 1), (2, 6, 1)]


@pytest.mark.parametrize("name", ["Mistral-Medium-3.5", "Ministral-3-Reasoning"])
def test_mistrals_templates_put_a_lone_picture_first(name):
    with serve(tokenizer(name), pixtral()) as service:
        messages = [says("What is it?", picture(56, 56))]
        prompt = prompt_of(service, messages)
        rows = "[IMG][IMG][IMG_BREAK][IMG][IMG][IMG_END]"
        want = published(chat.source(name), messages).replace("[IMG]", rows)
        assert service.detokenize(prompt.ids) == want
        assert f"{rows}What" in want
        assert [len(run) for run in prompt.media[0].segments[0].runs] == [2, 2]


def test_a_results_picture_moves_to_a_user_if_the_template_has_no_place_for_it():
    messages = after_calls(["Here:", picture(28, 28)], ["None."])
    later = [*messages, {"role": "assistant", "content": "A dot."}, says("Sure?")]
    for template, vision, moved in (
        ("Mistral-Medium-3.5", pixtral(), "Here:[IMG][IMG_END][/TOOL_RESULTS]"),
        ("Ministral-3-Reasoning", pixtral(), "attachment.<|im_end|>[INST][IMG][IMG_END][/INST]"),
        (LABELLING, processor(RADIO), "None.<|im_end|><|im_start|>user\n<img><image></img>"),
    ):
        with serve(tokenizer(template), vision) as service:
            for sent in (messages, later, [*messages, says("Sure?")]):
                text = text_of(service, sent)
                assert moved.removesuffix("[/INST]") in text
                assert "Here:" in text
                assert "None." in text
            assert text_of(service, later).startswith(text_of(service, messages))


@pytest.mark.parametrize(
    ("template", "message", "cause"),
    [
        ("Qwen3.8", says(picture(), role="system"), "System message cannot contain images"),
        (LABELLING, says(picture(), role="assistant"), "leave out a picture, .* role 'assistant'"),
        (LABELLING.replace("{{ text }}", ""), says("Hi", picture()), r"text 'Hi\[image\]'"),
        (LABELLING + "<image>", says(picture()), "writes '<image>' 2 times, for 1"),
    ],
    ids=["system", "assistant", "text", "stray"],
)
def test_what_cannot_reach_the_prompt_is_refused(template, message, cause):
    vision = processor(None if template == "Qwen3.8" else RADIO)
    with serve(tokenizer(template), vision) as service, pytest.raises(RequestError, match=cause):
        service.prepare(messages=[message, says("Well?")])


def test_a_template_that_reads_only_parts_gets_text_in_parts():
    source = fetched("trl/chat_templates/smolvlm.jinja").read_text()
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "<image>")]
    messages = [{"role": role, "content": text} for role, text in turns]
    want = published(source, [says(text, role=role) for role, text in turns])
    assert chat.prompt_text(tokenizer(source), messages) == want


@pytest.mark.hub
def test_smolvlm_gets_the_ids_of_its_processor():
    from transformers import AutoProcessor
    from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

    folder = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns="*.json")
    theirs = AutoProcessor.from_pretrained(folder)
    wide, tall = (
        {"type": "image", "image": Image.new("RGB", size)} for size in ((90, 20), (30, 50))
    )
    messages = [says(wide, "What?"), says("A line.", role="assistant"), says("And\n", tall, "\n")]
    want = theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)
    vision = processor(SmolProcessing(takes_clips=True), merge=4, frames=1)
    with serve(load_tokenizer(Path(folder)), vision) as service:
        prompt = prompt_of(service, messages)
        assert list(prompt.ids) == list(want[0])
        assert places(prompt) == places_of(service, prompt, "<image>")
        # The checkpoints' template drops clips, so SmolVLM2's processor has one of its own.
        messages = [says(clip(), "What?", picture())]
        before, after = published(DEFAULT_CHAT_TEMPLATE, messages).split("<video>")
        text = text_of(service, messages)
        assert text.startswith(f"{before}You are provided the following series of two frames")
        assert "\n\nWhat?<fake_token_around_image><row_1_col_1>" in text
        assert text.endswith(after.partition("<image>")[2])


@pytest.mark.parametrize("version", ["v13", "v15"])
def test_tekken_gets_the_ids_of_mistral_common(tmp_path, monkeypatch, version):
    shipped = json.loads((files("mistral_common") / "data" / "tekken_240718.json").read_bytes())
    names = dict.fromkeys(["<unk>", "<s>", "</s>", *(token.value for token in SpecialTokens)])
    tekken = {
        "config": shipped["config"] | {"version": version, "default_vocab_size": 2000},
        "vocab": shipped["vocab"][:1000],
        "special_tokens": [
            {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
        ],
        "image": {"image_patch_size": 14, "max_image_size": 1540, "spatial_merge_size": 2},
    }
    tekken |= {"model_settings_builder": {}} if version == "v15" else {}
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    monkeypatch.setattr(mistral_image, "transform_image", lambda *_: np.zeros(1))  # It needs cv2.
    theirs = MistralTokenizer.from_file(tmp_path / "tekken.json")
    messages = [says("Is [IMG]", "this", picture(56, 84)), says("No", role="assistant")]
    messages += after_calls(["One", picture(28, 56)], [picture(84, 28)])
    with serve(load_tokenizer(tmp_path), pixtral(), state_bytes=64, snapshots=4) as service:
        prompt = prompt_of(service, messages)
        assert places(prompt) == places_of(service, prompt, "[IMG]")
        if version == "v15":  # It sorts the results by their calls.
            assert grids(prompt) == [(6, 4, 1), (2, 6, 1), (4, 2, 1)]
        else:  # It has no place for a picture in a result.
            assert grids(prompt) == [(6, 4, 1), (4, 2, 1), (2, 6, 1)]
            messages, prompt = messages[:1], prompt_of(service, messages[:1])
    request = ChatCompletionRequest.from_openai(messages)
    assert list(prompt.ids) == theirs.encode_chat_completion(request).tokens


def test_every_form_of_a_part_gives_the_same_prompt(qwen):
    data = png()
    text, image = base64.b64encode(data).decode(), Image.open(io.BytesIO(data))
    wrapped = base64.encodebytes(data).decode()
    forms = [
        {"type": "image_url", "image_url": data_url(data, "image/jpeg")},
        {"type": "input_image", "image_url": f"DATA:image/png;charset=x;base64,{wrapped}"},
        {"type": "image", "url": "data:;base64," + text.replace("/", "_").rstrip("=")},
        {"type": "image", "base64": text},
        {"image": data},
        {"type": "image", "image": image},
        {"type": "image", "image": np.asarray(image)},
    ]
    want = prompt_of(qwen, [says(picture())])
    for form in forms:
        got = prompt_of(qwen, [says(form)])
        assert got.ids == want.ids
        np.testing.assert_array_equal(got.media[0].load(), want.media[0].load())
    assert prompt_of(qwen, [says(picture(seed=1))]).media[0].digest != want.media[0].digest


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}, "is a link"),
        ({"type": "image_url", "image_url": {"url": "file:///a.png"}}, "opens no files"),
        ({"type": "video", "video": Path("a.mp4")}, "opens no files"),
        ({"type": "input_image", "file_id": "file-1"}, "has a file_id"),
        ({"type": "image_url", "image_url": {}}, "has no image_url.url"),
        ({"type": "image"}, "holds no picture"),
        ({"type": "image", "image": png(), "url": "a"}, "holds both image and url"),
        ({"type": "image", "url": "data:image/png;base64,a*é"}, "is not valid base64"),
        ({"type": "image", "url": "data:image/svg+xml,<svg/>"}, "not in base64"),
        ({"type": "image", "image": mp4()}, "not a PNG"),
        (picture() | {"max_pixels": 4096}, "has max_pixels, which is not supported"),
        ({"type": "video_url", "video_url": clip()["video_url"] | {"fps": 1}}, "has fps"),
        (TRUNCATED, "the picture is damaged"),
        (picture(402, 2), "at most 200 times"),
    ],
)
def test_a_users_bad_part_is_refused_and_a_tools_gets_a_note(qwen, part, cause):
    with pytest.raises(RequestError, match=rf"^messages\[1\].content\[1\] .*{cause}"):
        qwen.prepare(messages=[says(picture()), says("See", part)])
    prompt = prompt_of(qwen, after_calls(["See", part], [picture()]))
    note = qwen.detokenize(prompt.ids).partition("See\n[")[2].partition("]\n")[0]
    assert note.startswith(("image omitted: ", "video omitted: "))
    assert cause in note
    assert grids(prompt) == [(2, 4, 1)]


def test_a_model_that_cannot_see_says_why():
    for vision, part, cause, note in (
        ("vision is off", picture(), "no pictures: vision is off", "this model reads only text"),
        (pixtral(), clip(), "takes no clips$", "this model cannot read it"),
    ):
        with serve(tokenizer("Mistral-Medium-3.5"), vision) as service:
            info = service.info()
            assert (info["takes_images"], info["takes_video"]) == (part != picture(), False)
            with pytest.raises(RequestError, match=cause):
                service.prepare(messages=[says(part)])
            assert f" omitted: {note}]" in text_of(service, after_calls([part]))


def test_limits_and_the_context_are_judged_before_anything_is_decoded(qwen, decoded):
    with pytest.raises(RequestError, match="has 1,001 pictures"):
        qwen.prepare(messages=[says(*[{"type": "image"}] * (limits.MAX_PICTURES + 1))])
    with pytest.raises(ContextLengthError) as refusal:
        qwen.prepare(messages=[says(*[picture(640, 640)] * 11)])
    assert refusal.value.tokens > 4400
    assert not decoded


@pytest.mark.parametrize(
    ("limit", "most"),
    [("MAX_PICTURES", 3), ("MAX_TOTAL_PIXELS", 8 * 1024), ("MAX_TOTAL_BYTES", 27_000)],
)
def test_past_a_requests_totals_the_oldest_of_the_tools_files_get_notes(
    qwen, monkeypatch, limit, most
):
    monkeypatch.setattr(limits, limit, most)
    results = [[picture(32, 32)], [picture(32, 64)], [picture(32, 96)], [picture(32, 128)]]
    unopened = [{"type": "image", "image": b"junk"}, *[{"image": "https://example.com/a"}] * 9]
    prompt = prompt_of(qwen, [says(picture(32, 32)), *after_calls(*results, unopened)])
    assert grids(prompt) == [(2, 2, 1), (6, 2, 1), (8, 2, 1)]
    text = qwen.detokenize(prompt.ids)
    assert (text.count("room for only the newest"), text.count("is a link")) == (2, 9)
    with pytest.raises(RequestError, match="the request has"):
        qwen.prepare(messages=[says(*results[-1] * 4)])


def test_a_ninth_clip_from_a_tool_replaces_the_first(qwen):
    prompt = prompt_of(qwen, after_calls([clip(4)], *[[clip(2)]] * 8))
    assert [len(one.segments) for one in prompt.media] == [1] * 8


def test_only_so_many_of_the_tools_files_are_tried(qwen):
    text = text_of(qwen, after_calls([{"type": "video", "video": b"junk"}] * 20))
    assert text.count("not an MP4") == 2 * limits.MAX_CLIPS


def test_a_picture_is_decoded_once_for_each_salt(decoded):
    with serve() as service:
        first = [says(picture(32), picture(64), picture(32))]
        service.prepare(messages=first)
        service.prepare(messages=[*first, says(picture(96))])
        assert sorted(decoded) == [32, 64, 96]
        service.prepare(messages=first, caller=Caller("other"))
        service.prepare(messages=first, params=SamplingParams(cache_salt="other"))
        assert len(decoded) == 7


@pytest.mark.parametrize("role", ["user", "tool"])
def test_a_clip_that_was_too_slow_once_gets_another_try(role, monkeypatch):
    messages = after_calls([clip()]) if role == "tool" else [says(clip())]
    with serve() as service:
        with monkeypatch.context() as busy:
            busy.setattr(Clip, "check", slow_check)
            if role == "user":
                with pytest.raises(RequestError, match="takes over 0 seconds"):
                    service.prepare(messages=messages)
            else:
                assert "omitted: the clip takes over" in text_of(service, messages)
        if role == "tool":  # Its next turns do not each wait for the same answer.
            assert not prompt_of(service, messages).media
            later = time.monotonic() + media_checks._SLOW_SECONDS
            monkeypatch.setattr(media_checks, "time", SimpleNamespace(monotonic=lambda: later))
        assert len(prompt_of(service, messages).media) == 1


def slow_check(self, check=Clip.check):
    with mock.patch.object(limits, "MAX_DECODING_SECONDS", 0):
        check(self)


def test_the_watchdog_spares_an_engine_that_waits_for_pixels(monkeypatch):
    decode = Clip.decode
    monkeypatch.setattr(Clip, "decode", lambda *args: time.sleep(1.5) or decode(*args))
    with serve() as service:
        service.watch(0.5)
        assert reply(service, [says(clip())]).finish_reason == "length"
        assert service.healthy


def test_deferred_decoding_leaves_threads_for_others(qwen, monkeypatch):
    begun, release, check = threading.Event(), threading.Event(), Picture.check

    def check_slowly(self):
        return (begun.set(), release.wait(30)) if self.height > 32 else check(self)

    monkeypatch.setattr(Picture, "check", check_slowly)
    monkeypatch.setattr(Clip, "check", check_slowly)

    def deferred(messages):
        prepare = partial(qwen.prepare, messages=messages, defer_grammar=True)
        return qwen.prepare_off_loop(prepare, requests_of=lambda request: [request])

    async def run():
        pictures, clips = [picture(32, 64, n) for n in range(9)], [clip(2), clip(3)]
        slow = asyncio.gather(*(deferred([says(*parts)]) for parts in (pictures, clips, clips)))
        await asyncio.to_thread(begun.wait, 30)
        await asyncio.sleep(0.2)
        damaged = {"type": "image", "image": png(seed=7)[:-200]}
        noted = await asyncio.wait_for(deferred(after_calls([damaged])), 20)
        assert "omitted: the picture is damaged" in qwen.detokenize(noted.prompt_token_ids)
        assert not slow.done()
        release.set()
        assert [len(request.jobs[0].prompt.media) for request in await slow] == [9, 2, 2]

    asyncio.run(run())


def test_snapshot_positions_count_the_expansions(qwen):
    """A user's next turn drops the reasoning, so the prompts part between the two pictures."""
    params = SamplingParams(chat_template_kwargs={"preserve_thinking": False})
    for question, result in (("Hi", "So " * 900), ("Hi " * 900, "So")):
        messages = after_calls([result, picture(320, 160)])
        messages[:2] = says(question, picture(320, 320)), messages[1] | {"reasoning": "Hm."}
        job = qwen.prepare(messages=messages, params=params).jobs[0]
        later = [*messages, says("Then", role="assistant"), says("Bye")]
        ids = qwen.tokenize(later, params)
        common = next(at for at, id_ in enumerate(job.prompt.ids) if ids[at] != id_)
        first, second = (one.segment for one in job.prompt.segments)
        assert first.end < common < second.start
        assert abs(job.shared_lengths[-1] - common) <= 4  # The cut may fall inside a marker.
