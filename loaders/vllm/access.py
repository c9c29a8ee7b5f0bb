"""Puts the built-in server's guard in front of vLLM's routes.

vLLM's own check of the key covers a few prefixes, and leaves out routes that generate.
"""

from typing import Any

from vllm import envs
from vllm.entrypoints.launchers import app as launcher
from vllm.entrypoints.serve.middleware.register import init_entrypoints_middleware

from qpack.format_spec.base.errors import UsageError
from qpack.loaders.server.api_keys import api_keys
from qpack.loaders.server.guard import Guard
from qpack.loaders.server.listening import is_loopback


def guard_routes() -> None:
    """Put `Guard` into each app that vLLM builds in this process from now on."""
    launcher.init_entrypoints_middleware = _add_middleware


def require_guarded_frontend(args: Any) -> None:
    """Refuse the arguments of `vllm serve` with which requests would pass `Guard` by."""
    if api_keys(args.api_key) and args.grpc:
        raise UsageError("vLLM's gRPC server would not ask for the API key; leave out --grpc")
    if envs.VLLM_USE_RUST_FRONTEND:
        raise UsageError(
            "qpack cannot guard the routes of vLLM's Rust frontend; unset VLLM_USE_RUST_FRONTEND"
        )


def _add_middleware(args: Any, app: Any, *others: Any) -> None:
    # Added first, it runs last. So CORS preflights, which carry no key, are answered before it.
    loopback_name = args.host if not args.uds and is_loopback(args.host) else None
    app.add_middleware(Guard, keys=api_keys(args.api_key), loopback_name=loopback_name)
    init_entrypoints_middleware(args, app, *others)
