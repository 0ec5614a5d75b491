"""A small hub on the loopback interface, which can fall short in the ways that mirrors do."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

REPO, COMMIT = "owner/tiny", "c0ffee".ljust(40, "0")


class Hub(ThreadingHTTPServer):
    commit, revisions, token = COMMIT, ("main", "v1"), None
    by_commit = True  # Whether a URL may name the commit in place of a branch.
    info = tree = None  # A status with which that listing fails. 200 is a web page.
    missing = None  # A bare status for a file that is not there, in place of the hub's own reply.
    ranges = "honoured"  # Or "ignored", "refused", or "unsized": ignored, and no reply has a size.
    busy = 0  # This many requests get a 503 first.

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.fetched, self.requests, self.ranged_bytes = {}, set(), [], 0
        self.spans = []  # The first byte and the length of each range that was asked for.

    def offer(self, folder):
        self.files = {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*.*")}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(self.path)
        revisions = (*hub.revisions, *[hub.commit] * hub.by_commit)
        match path.removeprefix("/api/models").split("/")[1:]:
            case _ if hub.busy:
                hub.busy -= 1
                self.reply(503, **{"Retry-After": "0"})
            case ["storage", *name]:
                self.reply_with_range(hub.files["/".join(name)])
            case _ if hub.token not in (None, self.headers["Authorization"]):
                self.reply(401, error="RepoNotFound")
            case ["owner", "gated", *_]:
                self.reply(403, error="GatedRepo")
            case ["owner", name, *_] if name != "tiny":
                self.reply(404, error="RepoNotFound")
            case [_, _, "tree" | "paths-info", *_] if hub.tree:
                self.reply(hub.tree, b"<html>")
            case [_, _] | [_, _, "revision", _] if hub.info:
                self.reply(hub.info, b"<html>")
            case [_, _, _, revision, *_] if revision not in revisions:
                self.reply(404, error="RevisionNotFound")
            case [_, _] | [_, _, "revision", _]:
                siblings = [{"rfilename": name} for name in hub.files]
                self.reply(200, {"id": REPO, "sha": hub.commit, "siblings": siblings})
            case [_, _, "tree", *_]:
                sizes = {name: len(data) for name, data in hub.files.items()}
                tree = [{"type": "file", "path": n, "size": sizes[n], "oid": "0"} for n in sizes]
                self.reply(200, tree)
            case [_, _, "resolve", _, *parts] if (name := "/".join(parts)) in hub.files:
                if self.headers["Range"]:  # The real hub sends large files from another host.
                    self.reply(302, Location=f"/storage/{name}")
                else:
                    if self.command == "GET":
                        hub.fetched.add(name)
                    self.reply(200, hub.files[name], **{"X-Repo-Commit": hub.commit})
            case _ if hub.missing:
                self.reply(hub.missing)
            case _:
                self.reply(404, error="EntryNotFound", **{"X-Repo-Commit": hub.commit})

    do_HEAD = do_POST = do_GET

    def reply_with_range(self, data):
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        part = data[first : last + 1]
        self.server.ranged_bytes += len(part)
        self.server.spans.append((first, len(part)))
        if self.server.ranges in ("ignored", "unsized"):
            self.reply(200, data)
        elif self.server.ranges == "refused" or not part:
            self.reply(416)
        else:
            span = f"bytes {first}-{first + len(part) - 1}/{len(data)}"
            self.reply(206, part, **{"Content-Range": span})

    def reply(self, status, body=b"", error="", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"X-Error-Code": error, **headers}.items():
            self.send_header(name, value)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        if self.server.ranges != "unsized" or self.command == "HEAD":
            self.send_header("Content-Length", str(len(body)))
        with suppress(ConnectionError):  # A client that wants a header hangs up once it has it.
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def serving_hub(cache, monkeypatch):
    """Points the hub's library at a new `Hub`, and at `cache`."""
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        try:
            yield server
        finally:
            server.shutdown()
