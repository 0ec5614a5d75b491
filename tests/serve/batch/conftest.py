import json
import logging
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from serve.cli import app
from tests.serve.batch.support import fake_loading
from tests.serve.harness import VOCAB_SIZE
from tests.support.batch_jobs import write_lines
from tests.support.checkpoints import EOS_ID, write_tokenizer

_WIDTH = 64


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A Llama of one layer. Not by `write_tiny`, whose imports take longer than these tests."""
    folder = tmp_path_factory.mktemp("model")
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": _WIDTH, "intermediate_size": _WIDTH}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 512}
    config = {"model_type": "llama", "eos_token_id": EOS_ID, **sizes, **counts}
    (folder / "config.json").write_text(json.dumps(config))
    matrices = [f"self_attn.{n}_proj" for n in "qkvo"]
    matrices += [f"mlp.{n}_proj" for n in ("gate", "up", "down")]
    shapes = {f"model.layers.0.{name}": (_WIDTH, _WIDTH) for name in matrices}
    shapes |= {f"model.layers.0.{n}_layernorm": (_WIDTH,) for n in ("input", "post_attention")}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCAB_SIZE, _WIDTH))
    shapes |= {"model.norm": (_WIDTH,)}
    rng = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": rng.standard_normal(shape, np.float32) / (4 if len(shape) > 1 else 1)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    write_tokenizer(folder, VOCAB_SIZE)
    return folder


@pytest.fixture
def files(tmp_path):
    names = {"input": "in.jsonl", "output": "out.jsonl", "job": "out.jsonl.job.json"}
    return SimpleNamespace(**{role: tmp_path / name for role, name in names.items()})


@pytest.fixture
def batch(model, files, monkeypatch, capsys, caplog):
    """Runs the command in this process, on a fake runner. `lines` replaces the input first."""

    def run(*flags, lines=None, model=model, source=None, output=None, **runner):
        source, loaded = source or files.input, []
        if lines is not None:
            write_lines(source, lines)
        fake_loading(monkeypatch.setattr, loaded, **runner)
        arguments = ["batch", model, "-i", source, "-o", output or files.output, *flags]
        monkeypatch.setattr(sys, "argv", ["jaxinfer", *map(str, arguments)])
        capsys.readouterr()
        caplog.clear()
        with caplog.at_level(logging.WARNING), pytest.raises(SystemExit) as caught:
            app.run()
        out, err = capsys.readouterr()
        assert not out
        return SimpleNamespace(
            status=caught.value.code or 0,
            err=err,
            log=caplog.text,
            runner=loaded[0] if loaded else None,
        )

    return run
