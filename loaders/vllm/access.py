"""Who may use the server: the API key on every route but /health, and a local Host on loopback.

vLLM's own check of the key covers a few prefixes, and leaves out routes that generate.
"""

import ipaddress
import socket
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.routing import get_route_path
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm import envs
from vllm.entrypoints.launchers import app as launcher
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware
from vllm.entrypoints.serve.middleware.register import init_entrypoints_middleware

from qpack.format_spec.base.errors import UsageError

# Nobody can register a name under these in the public DNS.
_LOCAL_DOMAINS = (".localhost", ".local", ".internal")


def guard_routes() -> None:
    """Put `Guard` into each app that vLLM builds in this process from now on."""
    launcher.init_entrypoints_middleware = _add_middleware


def require_guarded_frontend(args: Any) -> None:
    """Refuse the arguments of `vllm serve` with which requests would pass `Guard` by."""
    if _api_keys(args) and args.grpc:
        raise UsageError("vLLM's gRPC server would not ask for the API key; leave out --grpc")
    if envs.VLLM_USE_RUST_FRONTEND:
        raise UsageError(
            "qpack cannot guard the routes of vLLM's Rust frontend; unset VLLM_USE_RUST_FRONTEND"
        )


class Guard:
    """ASGI middleware. `loopback_name` is the --host of a server that listens only on loopback."""

    def __init__(self, app: ASGIApp, keys: list[str], loopback_name: str | None) -> None:
        self._app = app
        self._authentication = AuthenticationMiddleware(app, keys) if keys else None
        self._loopback_name = loopback_name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(scope)
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        # A web page can point its own name at loopback, but its Host is still that name.
        if self._loopback_name and not _is_local(headers.get("host", ""), self._loopback_name):
            message = "this server listens on loopback, so a request's Host must be local"
            return JSONResponse({"error": message}, status_code=403)
        if not self._authentication or get_route_path(scope) == "/health":
            return None
        if not self._authentication.verify_token(headers):
            return JSONResponse({"error": "Unauthorized"}, status_code=401)
        return None


def _add_middleware(args: Any, app: Any, *others: Any) -> None:
    # Added first, it runs last. So CORS preflights, which carry no key, are answered before it.
    loopback_name = args.host if _listens_on_loopback(args) else None
    app.add_middleware(Guard, keys=_api_keys(args), loopback_name=loopback_name)
    init_entrypoints_middleware(args, app, *others)


def _api_keys(args: Any) -> list[str]:
    if not args.api_key:
        return [envs.VLLM_API_KEY] if envs.VLLM_API_KEY else []
    if not all(args.api_key):
        raise UsageError("--api-key is empty, which vLLM would take for no key at all")
    return list(args.api_key)


def _listens_on_loopback(args: Any) -> bool:
    if args.uds or not args.host:
        return False
    addresses = [address[0] for *_, address in socket.getaddrinfo(args.host, None)]
    return all(ipaddress.ip_address(address).is_loopback for address in addresses)


def _is_local(host: str, own_name: str) -> bool:
    """Whether a Host header names this machine or a private network."""
    try:
        name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        if name in ("", "localhost", own_name.lower(), socket.gethostname().lower()):
            return True
        return name.endswith(_LOCAL_DOMAINS) or ipaddress.ip_address(name).is_private
    except ValueError:
        return False
