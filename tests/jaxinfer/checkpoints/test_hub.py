"""Runs the real hub client against a small hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from jaxinfer.checkpoints import open_checkpoint
from jaxinfer.errors import CheckpointError
from tests.support.checkpoints import write_tiny
from tests.support.gguf_files import write_gguf

REPO, COMMIT = "owner/tiny", "c0ffee".ljust(40, "0")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        files = self.server.files
        match unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")[1:]:
            case ["owner", "gated", *_]:
                self.reply(403, error="GatedRepo")
            case ["owner", name, *_] if name != "tiny":
                self.reply(404, error="RepoNotFound")
            case [_, _, _, revision, *_] if revision not in ("main", "v1", COMMIT):
                self.reply(404, error="RevisionNotFound")
            case [_, _, "revision", _]:
                siblings = [{"rfilename": name} for name in files]
                self.reply(200, {"id": REPO, "sha": COMMIT, "siblings": siblings})
            case [_, _, "tree", *_]:
                sizes = {name: len(data) for name, data in files.items()}
                tree = [{"type": "file", "path": n, "size": sizes[n], "oid": "0"} for n in files]
                self.reply(200, tree)
            case [_, _, "resolve", _, *path] if (name := "/".join(path)) in files:
                self.server.fetched.add(name)
                self.reply(200, files[name])
            case _:
                self.reply(404, error="EntryNotFound")

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = write_tiny(tmp_path / "repo", "qwen2", shards=2)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {file.name: file.read_bytes() for file in folder.iterdir()}
    server.fetched = set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_files_needed_are_fetched_and_they_then_serve_offline(hub, monkeypatch, capsys):
    needed = set(hub.files)
    hub.files |= {"consolidated.safetensors": b"", "pytorch_model.bin": b"", "trainer.json": b""}
    assert open_checkpoint(REPO, "v1", weights=False).config.family == "qwen2"
    assert hub.fetched == {name for name in needed if not name.endswith(".safetensors")}

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match=r"safetensors of owner/tiny .* HF_HUB_OFFLINE"):
        open_checkpoint(REPO, "v1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    online = open_checkpoint(REPO, "v1")
    assert hub.fetched == needed

    capsys.readouterr()
    assert open_checkpoint(REPO, "v1") == online
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(REPO, "v1") == online


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    hub.files["config.json"] = b'{"model_type": "mamba"}'
    with pytest.raises(CheckpointError, match="mamba"):
        open_checkpoint(REPO)
    assert not any(name.endswith(".safetensors") for name in hub.fetched)


@pytest.mark.parametrize(
    ("model", "revision", "without", "message"),
    [
        ("owner/typo", None, (), "neither a folder nor a model on the hub"),
        ("owner/gated", None, (), "gated"),
        (REPO, "v2", (), "no revision 'v2'"),
        (REPO, None, ("config.json",), "no config.json"),
        (REPO, None, (".safetensors", ".index.json"), "no model.safetensors"),
    ],
)
def test_hub_faults_are_one_line(hub, model, revision, without, message):
    hub.files = {name: data for name, data in hub.files.items() if not name.endswith(without)}
    with pytest.raises(CheckpointError, match=rf"\A{model} .*{message}.*\Z"):
        open_checkpoint(model, revision)


@pytest.fixture
def gguf_hub(hub, tmp_path):
    root = tmp_path / "gguf"
    write_gguf(root / "Q4_K_M" / "tiny-Q4_K_M.gguf", parts=2)
    write_gguf(root / "tiny.Q8_0.gguf", "qwen3")
    hub.files = {str(f.relative_to(root)): f.read_bytes() for f in root.rglob("*.gguf")}
    hub.files |= {"mmproj-Q8_0.gguf": b"", "tiny-Q4_K_S.gguf": b"", "README.md": b""}
    return hub


def test_a_tag_fetches_only_its_parts_and_they_then_serve_offline(gguf_hub, monkeypatch):
    online = open_checkpoint(f"{REPO}:q4_k_m", "v1")
    assert gguf_hub.fetched == {f"Q4_K_M/tiny-Q4_K_M-0000{n}-of-00002.gguf" for n in (1, 2)}
    assert online.source == f"{REPO}:q4_k_m"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(online.source, "v1") == online
    with pytest.raises(CheckpointError, match=r"HF_HUB_OFFLINE.* no GGUF tagged 'Q8_0'"):
        open_checkpoint(f"{REPO}:Q8_0", "v1")


def test_a_repository_with_one_gguf_model_needs_no_tag(gguf_hub):
    gguf_hub.files = {name: data for name, data in gguf_hub.files.items() if "Q8_0" in name}
    assert open_checkpoint(REPO).config.family == "qwen3"
    assert gguf_hub.fetched == {"tiny.Q8_0.gguf"}


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        (REPO, None, "has 3 GGUF models; .*Q4_K_M-00001.*Q4_K_S.*Q8_0.gguf"),
        (f"{REPO}:Q4_K", None, "no GGUF tagged 'Q4_K'; it has .*Q4_K_M.*Q4_K_S.*Q8_0.gguf"),
        (f"{REPO}:Q4_K_M", None, "lacks .*00002-of-00002.gguf.*"),
        (f"{REPO}:Q8_0", "v2", "no revision 'v2'"),
        ("owner/gated:Q8_0", None, "gated.*"),
    ],
)
def test_a_wrong_tag_is_refused_before_any_download(gguf_hub, model, revision, message):
    del gguf_hub.files["Q4_K_M/tiny-Q4_K_M-00002-of-00002.gguf"]
    with pytest.raises(CheckpointError, match=rf"\A.*{message}\Z"):
        open_checkpoint(model, revision)
    assert not gguf_hub.fetched


@pytest.mark.hub
def test_smollm(smollm):
    checkpoint = open_checkpoint(str(smollm))
    assert checkpoint.config.tied_embeddings and checkpoint.eos_token_ids == {2}
    assert sum(tensor.nbytes for tensor in checkpoint.tensors.values()) == 2 * 134_515_008
