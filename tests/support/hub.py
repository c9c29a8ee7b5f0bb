"""A Hub on this machine, for the real huggingface_hub to download from."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

_TREE = re.compile(r"/api/models/([^/]+/[^/]+)/tree/([^/]+)/?()")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.gated, self.requests, self.downloads = {}, set(), [], []

    def publish(self, repo, files, revision="main"):
        self.repos.setdefault(repo, {})[revision] = files

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        if not (match := _TREE.fullmatch(path) or _FILE.fullmatch(path)):
            return self._answer(404)
        repo, revision, file = map(unquote, match.groups())
        if repo not in hub.repos:
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        if (files := hub.repos[repo].get(revision)) is None:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        ids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if not file:
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": ids[n]} for n in ids]
            return self._answer(200, body=json.dumps(tree).encode())
        if repo in hub.gated:
            return self._answer(403, {"X-Error-Code": "GatedRepo"})
        if self.command == "GET":
            hub.downloads.append(file)
        commit = hashlib.sha1(repr(ids).encode()).hexdigest()
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": f'"{ids[file]}"'}, files[file])

    do_HEAD = do_GET

    def _answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def local_hub(monkeypatch, home):
    """This process, and those that it starts, reach this Hub alone, with an empty cache."""
    hub = Hub()
    threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
    environment = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": home,
        "HF_HUB_CACHE": home / "hub",
        "HF_HUB_OFFLINE": 0,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1,
        "HF_HUB_DISABLE_TELEMETRY": 1,
        "no_proxy": "127.0.0.1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    # huggingface_hub read the environment when it was imported.
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    try:
        yield hub
    finally:
        hub.stop()
