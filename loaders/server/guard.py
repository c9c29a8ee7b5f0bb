"""Who may use either server: the API key on every route but /health, and a local Host."""

import ipaddress
import os
import secrets
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.routing import get_route_path  # type: ignore[attr-defined]
from starlette.types import ASGIApp, Receive, Scope, Send

# Nobody can register a name under these in the public DNS.
_LOCAL_DOMAINS = (".localhost", ".local", ".internal")


class Guard:
    """ASGI middleware. `loopback_name` is the --host of a server that listens only on loopback."""

    def __init__(self, app: ASGIApp, keys: list[str], loopback_name: str | None) -> None:
        self._app = app
        self._keys = [os.fsencode(key) for key in keys]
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
        if not self._keys or get_route_path(scope) == "/health" or self._has_key(headers):
            return None
        return JSONResponse({"error": "Unauthorized"}, status_code=401)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        # Starlette decodes a header as Latin-1, so these are the bytes that were sent.
        sent = token.encode("latin-1")
        is_known = any(secrets.compare_digest(sent, key) for key in self._keys)
        return scheme.lower() == "bearer" and is_known


def _is_local(host: str, own_name: str) -> bool:
    """Whether a Host header names this machine or a private network."""
    try:
        name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        if name in ("", "localhost", own_name.lower(), socket.gethostname().lower()):
            return True
        return name.endswith(_LOCAL_DOMAINS) or ipaddress.ip_address(name).is_private
    except ValueError:
        return False
