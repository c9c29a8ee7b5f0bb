"""The routes, and a request's way from its body to its response."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from http import HTTPStatus

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from . import limits
from .choices import Delta
from .errors import ApiError, as_api_error
from .parameters import ChatParameters, CompletionParameters, read_parameters
from .readers import Inbox, Readers
from .responses import ChatWriter, CompletionWriter, Json, Writer, model_list
from .served_model import ServedModel

_JSON = "application/json"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


def build_app(model: ServedModel, readers: Readers) -> Starlette:
    started = int(time.time())

    def prepare_chat(body: bytes) -> Writer:
        return ChatWriter(model, read_parameters(body, ChatParameters))

    def prepare_completion(body: bytes) -> Writer:
        return CompletionWriter(model, read_parameters(body, CompletionParameters))

    async def models(_: Request) -> Response:
        return _json_response(model_list(model, started))

    async def health(_: Request) -> Response:
        return Response()

    routes = [
        Route("/v1/chat/completions", _Endpoint(prepare_chat, readers), methods=["POST"]),
        Route("/v1/completions", _Endpoint(prepare_completion, readers), methods=["POST"]),
        Route("/v1/models", models),
        Route("/health", health),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"qpack's built-in server has no {request.method} {request.scope['path']}"
    response = _error_response(ApiError(message, status=error.status_code))
    response.headers.update(error.headers or {})
    return response


class _Endpoint:
    """An ASGI app that generates. `prepare` checks a body and tokenizes its prompts."""

    def __init__(self, prepare: Callable[[bytes], Writer], readers: Readers) -> None:
        self._prepare = prepare
        self._readers = readers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._answer(Request(scope, receive), send)
        except ClientDisconnect:
            pass
        except Exception as error:
            await _error_response(as_api_error(error))(scope, receive, send)

    async def _answer(self, request: Request, send: Send) -> None:
        with self._readers.holding_places(1):
            writer = await asyncio.to_thread(self._prepare, await _read_body(request))
        with self._readers.reading(writer.choices, writer.is_streamed) as inbox:
            watcher = asyncio.create_task(_watch_for_disconnect(request, inbox))
            try:
                deltas = _deltas(inbox, len(writer.choices))
                if writer.is_streamed:
                    await _stream(writer, deltas, send)
                else:
                    body = writer.whole([delta async for delta in deltas])
                    await _json_response(body)(request.scope, request.receive, send)
            finally:
                watcher.cancel()


async def _read_body(request: Request) -> bytes:
    # A web page may send other types to any address, without a CORS preflight.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != _JSON:
        raise ApiError(f"the request's Content-Type must be {_JSON}")
    _check_body_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                _check_body_size(len(body))
    except TimeoutError:
        message = f"the body did not arrive within {limits.BODY_SECONDS} seconds"
        raise ApiError(message, status=HTTPStatus.REQUEST_TIMEOUT) from None
    return bytes(body)


def _check_body_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        message = f"the body is over the limit of {limits.BODY_BYTES >> 20} MiB"
        raise ApiError(message, status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


async def _watch_for_disconnect(request: Request, inbox: Inbox) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    inbox.put_nowait(ClientDisconnect())


async def _deltas(inbox: Inbox, unfinished: int) -> AsyncIterator[Delta]:
    while unfinished:
        item = await inbox.get()
        if isinstance(item, Exception):
            raise item
        if item.finish_reason is not None:
            unfinished -= 1
        yield item


async def _stream(writer: Writer, deltas: AsyncIterator[Delta], send: Send) -> None:
    """Once the status is sent, an error is the stream's last event."""
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        async for delta in deltas:
            if events := _events(writer.chunks(delta)):
                await send({"type": "http.response.body", "body": events, "more_body": True})
            # Deltas that have piled up would otherwise all be written before a disconnect is seen.
            await asyncio.sleep(0)
        ending = _events(writer.last_chunks())
    except ClientDisconnect:
        raise
    except Exception as error:
        ending = _events([as_api_error(error).body()])
    await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)


def _json_response(body: Json, status: int = HTTPStatus.OK) -> Response:
    return Response(msgspec.json.encode(body), int(status), media_type=_JSON)


def _error_response(error: ApiError) -> Response:
    return _json_response(error.body(), error.status)
