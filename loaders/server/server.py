"""`Server`: the app and its guard, on uvicorn."""

import socket

import uvicorn

from .app import build_app
from .guard import Guard
from .readers import Readers
from .served_model import ServedModel

# For a client that has stopped reading or sending.
_SHUTDOWN_SECONDS = 2


class Server(uvicorn.Server):
    """It runs until SIGINT or SIGTERM, which uvicorn raises again once the requests have ended."""

    def __init__(
        self, model: ServedModel, parallel: int, keys: list[str], loopback_name: str | None
    ) -> None:
        self._readers = Readers(parallel)
        config = uvicorn.Config(
            Guard(build_app(model, self._readers), keys, loopback_name),
            # These are the same on every system, whatever else is installed.
            loop="asyncio",
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._readers.stop()
        await super().shutdown(sockets)
