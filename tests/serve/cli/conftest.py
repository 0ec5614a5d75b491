import io
import sys
from types import SimpleNamespace

import pytest

from jaxinfer.service import Service
from serve.cli import app
from tests.serve.harness import fake_service


@pytest.fixture
def jaxinfer(monkeypatch, capsys):
    """Runs the command in this process. An exception that would be a traceback fails the test."""

    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["jaxinfer", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        capsys.readouterr()
        with pytest.raises(SystemExit) as caught:
            app.run()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=caught.value.code or 0, out=out, err=err)

    return run


@pytest.fixture
def fake_model(monkeypatch):
    """Makes any MODEL open as a fake, built with `runner`, and records what was asked for."""
    model = SimpleNamespace(runner={})

    def open_fake(name, options, **keywords):
        model.options, model.keywords = options, keywords
        model.service = fake_service(**model.runner)
        return model.service

    monkeypatch.setattr(Service, "open", open_fake)
    return model
