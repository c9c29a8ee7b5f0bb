"""The key and the Host check, on the app that vLLM builds. test_server.py asks a running one."""

import re
import socket

import pytest

import qpack
from tests.support.vllm_runs import HAS_VLLM, needs_vllm
from .servers import KEY

pytestmark = [*needs_vllm, pytest.mark.xdist_group("one rank")]
if HAS_VLLM:
    from starlette.testclient import TestClient, WebSocketDenialResponse

WITH_KEY = {"Authorization": f"Bearer {KEY}"}
METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS")


def parsed(*words):
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser()).parse_args(["--host", "127.0.0.1", *words])


def client_for(*words):
    from vllm.entrypoints.launchers.app import build_app

    from qpack.loaders.vllm.access import guard_routes

    guard_routes()
    app = build_app(parsed(*words), ("generate",))
    return TestClient(app, "http://127.0.0.1:8000", raise_server_exceptions=False)


def paths_of(routes):
    """FastAPI keeps an included router as one route, in which its own are nested."""
    for route in routes:
        if hasattr(route, "original_router"):
            yield from paths_of(route.original_router.routes)
        else:
            yield re.sub(r"{.*?}", "x", route.path)


@pytest.mark.parametrize("given_as", ["option", "variable"])
def test_the_key_guards_every_route_but_health(monkeypatch, given_as):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    if given_as == "variable":
        monkeypatch.setenv("VLLM_API_KEY", KEY)
    client = client_for("--api-key", KEY) if given_as == "option" else client_for()
    client.app.add_api_route("/added/later", lambda: "secret")
    paths = set(paths_of(client.app.routes))
    assert paths > {"/invocations", "/tokenize", "/metrics", "/added/later", "/v1/completions"}
    for headers in ({}, {"Authorization": "Bearer another"}):
        answered = {
            path
            for path in paths
            for method in METHODS
            if client.request(method, path, headers=headers).status_code != 401
        }
        assert answered == {"/health"}
    assert client.get("/added/later", headers=WITH_KEY).json() == "secret"


def test_the_key_guards_websockets():
    client = client_for("--api-key", KEY)
    with (
        pytest.raises(WebSocketDenialResponse) as denial,
        client.websocket_connect("ws://127.0.0.1/any"),
    ):
        pass
    assert denial.value.status_code == 401


def test_a_browser_s_preflight_needs_no_key():
    origin = "http://localhost:3000"
    client = client_for("--api-key", KEY, "--allowed-origins", f'["{origin}"]')
    headers = {"Origin": origin, "Access-Control-Request-Method": "GET"}
    answer = client.options("/metrics", headers=headers)
    assert (answer.status_code, answer.text) == (200, "OK")


@pytest.mark.parametrize("address", ["127.0.0.1", "localhost", "::1", "0.0.0.0"])
def test_on_loopback_the_host_must_be_local(address):
    client = client_for("--host", address)
    local = ["localhost:8000", "LOCALHOST.", "127.0.0.1", "[::1]:8000", "host.docker.internal"]
    local += ["app.localhost", "10.0.0.1:8000", socket.gethostname()]
    foreign = [
        "example.com:8000",
        "localhost.example.com",
        "127.0.0.1.example.com",
        "notlocal",
        "[",
    ]
    statuses = {
        host: client.get("/version", headers={"Host": host}).status_code for host in local + foreign
    }
    for_foreign = 200 if address == "0.0.0.0" else 403
    assert statuses == dict.fromkeys(local, 200) | dict.fromkeys(foreign, for_foreign)


@pytest.mark.parametrize(
    ("words", "rust", "cause"),
    [
        (["--api-key", ""], "0", "--api-key is empty"),
        (["--api-key", KEY, "--grpc"], "0", "would not ask for the API key"),
        ([], "1", "Rust frontend"),
    ],
)
def test_what_would_serve_without_the_key_is_refused(monkeypatch, words, rust, cause):
    from qpack.loaders.vllm.access import require_guarded_frontend

    args = parsed(*words)
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", rust)
    with pytest.raises(qpack.QpackError, match=cause):
        require_guarded_frontend(args)
