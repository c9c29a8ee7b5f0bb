"""A request's failure, as a status and a body."""

import logging
import traceback
from http import HTTPStatus

from qpack.format_spec.base.errors import DeviceError, QpackError, UsageError, notify
from qpack.loaders.decoding.text.prompts import PromptTooLongError
from qpack.loaders.models.tokenizer.rendering import TemplateError


class ApiError(Exception):
    """`param` is the request's parameter that is at fault."""

    def __init__(
        self, message: str, param: str | None = None, status: int = HTTPStatus.BAD_REQUEST
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = HTTPStatus(status)

    def body(self) -> dict[str, object]:
        kind = self.status.phrase.replace(" ", "").removesuffix("Error") + "Error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.status.value}
        return {"error": error}


def as_api_error(error: Exception) -> ApiError:
    """It logs a failure that is not the request's own fault."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, PromptTooLongError):
        return ApiError(f"the context length is exceeded: {error}")
    if isinstance(error, RecursionError):
        return ApiError("the request is nested too deeply")
    # A sampler raises the plain kind, when a schema or a bias has left it no token.
    if isinstance(error, UsageError | TemplateError) or type(error) is QpackError:
        return ApiError(str(error))
    if isinstance(error, QpackError | MemoryError):
        message = str(error) or "out of memory"
        notify(f"a request failed: {message}", logging.ERROR)
        if isinstance(error, DeviceError | MemoryError):
            return ApiError(message, status=HTTPStatus.SERVICE_UNAVAILABLE)
        return ApiError(message, status=HTTPStatus.INTERNAL_SERVER_ERROR)
    # Its message could quote the prompt, so only the client gets that.
    notify(f"a request failed with {type(error).__name__}, at:", logging.ERROR)
    for frame in traceback.extract_tb(error.__traceback__):
        notify(f"  {frame.filename}:{frame.lineno} in {frame.name}", logging.ERROR)
    return ApiError(repr(error), status=HTTPStatus.INTERNAL_SERVER_ERROR)
