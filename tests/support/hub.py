"""A Hub on this machine, for the real huggingface_hub to download from."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

_INFO = re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?()")
_TREE = re.compile(r"/api/models/([^/]+/[^/]+)/tree/([^/]+)()")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
# Smaller files are in git itself, and are listed with git's id and no SHA-256.
_LFS_BYTES = 100


class Hub(ThreadingHTTPServer):
    """`trouble(method, file)` may give a status or other bytes. A listing's file is ""."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.gated = set()
        self.requests = []
        self.downloads = []
        self.trouble = lambda *_: None
        self.stopping = threading.Event()
        # What listings give in place of each SHA-256, if anything.
        self.listed_sha256 = None

    def publish(self, repo, files, revision="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.repos.setdefault(repo, {}).update(dict.fromkeys([revision, commit], (commit, files)))
        return commit

    def stop(self):
        self.stopping.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may hang up."""


def _listed(name, data, sha256):
    if len(data) < _LFS_BYTES:
        git_id = hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()
        return {"rfilename": name, "size": len(data), "blobId": git_id}
    if sha256 is None:
        sha256 = hashlib.sha256(data).hexdigest()
    lfs = {"sha256": sha256, "size": len(data), "pointerSize": 130}
    return {"rfilename": name, "size": len(data), "blobId": "0" * 40, "lfs": lfs}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        hub.requests.append(path)
        if not (match := _INFO.fullmatch(path) or _TREE.fullmatch(path) or _FILE.fullmatch(path)):
            return self._answer(404)
        repo, revision, file = map(unquote, match.groups("main"))
        if repo not in hub.repos:
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        if revision not in hub.repos[repo]:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.repos[repo][revision]
        if isinstance(trouble := hub.trouble(self.command, file), int):
            return self._answer(trouble)
        if match.re is _TREE:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": "0" * 40}
                for name, data in files.items()
            ]
            return self._answer(200, body=json.dumps(tree).encode())
        if not file:
            siblings = [_listed(name, data, hub.listed_sha256) for name, data in files.items()]
            info = {"id": repo, "sha": commit, "siblings": siblings}
            return self._answer(200, body=json.dumps(info).encode())
        if repo in hub.gated:
            return self._answer(403, {"X-Error-Code": "GatedRepo"})
        if wanted := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
            return self._answer(206, body=files[file][: int(wanted[1]) + 1])
        if self.command == "GET":
            hub.downloads.append(file)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(files[file]).hexdigest()}"'}
        return self._answer(200, headers, trouble or files[file])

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
        "OLLAMA_MODELS": home / "ollama",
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
