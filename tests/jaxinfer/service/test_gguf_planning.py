"""Planning a GGUF model, and what start-up says about it."""

import re

import pytest
from tokenizers.pre_tokenizers import ByteLevel

from jaxinfer import CheckpointError
from jaxinfer.service import Service, plan_model, planning
from tests.support.fake_runner import FakeRunner
from tests.support.gguf_files import write_gguf

SMALL = {"max_batch": 1, "max_context": 64}


def test_the_origin_makes_the_same_plan_from_another_directory(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "models" / "tiny-Q8_0.gguf", parts=2)
    (tmp_path / "recipe.toml").write_text('version = 1\nmodel = "models:Q8_0"')
    monkeypatch.chdir(path.parent)
    plans = [plan_model(model, SMALL) for model in (path.name, ".", "../recipe.toml")]
    monkeypatch.chdir(tmp_path.parent)
    for planned in plans:
        assert planned.origin["model"] == str(path) and planned.tokenizer is None
        again = plan_model(planned.origin["model"], planned.origin["options"])
        assert (again.config, again.origin) == (planned.config, planned.origin)


def test_the_tokenizer_and_defaults_come_from_the_file(tmp_path):
    tokens = [*sorted(ByteLevel.alphabet()), "ab"]
    metadata = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * len(tokens),
        "tokenizer.ggml.merges": ["a b"],
        "general.sampling.top_p": 0.95,
    }
    planned = plan_model(write_gguf(tmp_path / "tiny.gguf", metadata=metadata), SMALL)
    assert (planned.tokenizer.vocab_size, planned.defaults.top_p) == (257, 0.95)
    with pytest.raises(CheckpointError, match=r"bad\.gguf: top_p"):
        plan_model(write_gguf(tmp_path / "bad.gguf", metadata={"general.sampling.top_p": 7.0}), {})


@pytest.mark.parametrize(
    ("kind", "quant", "said"),
    [
        ("Q4_K", None, "Q4_K tensors are expanded as they load: "),
        ("Q4_K", "q8_0", "Q4_K tensors are expanded .* a second time, to q8_0"),
        ("F16", "q8_0", None),
    ],
)
def test_start_up_says_what_expanding_costs(tmp_path, monkeypatch, capsys, kind, quant, said):
    monkeypatch.setattr(planning, "load", lambda *_: FakeRunner())
    path = write_gguf(tmp_path / "tiny.gguf", types=[kind])
    service = Service.open(path, {**SMALL, "quant": quant})
    cost = service.info()["weight_bytes"]
    service.close()
    _, *notices = capsys.readouterr().err.splitlines()
    assert len(notices) == bool(said)
    if said:
        match = re.search(rf"{said}.*{cost:,} bytes on the device, against ([\d,]+)", notices[0])
        assert int(match[1].replace(",", "")) == pytest.approx(path.stat().st_size, rel=0.01)
