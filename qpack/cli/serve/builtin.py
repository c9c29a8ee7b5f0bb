"""`qpack serve` with the built-in server."""

import os
import signal
import socket
from importlib import import_module

from qpack.cli.loading import Loader
from qpack.cli.output.display import tell
from qpack.format_spec.base.errors import UsageError, warn
from qpack.format_spec.base.workers import in_background
from qpack.loaders.decoding.generation_settings import defaults_of
from qpack.loaders.models.generation_keys import SamplingOptions, sampling_in_file
from qpack.loaders.models.tokenizer.rendering import prepare_to_render
from qpack.loaders.server.api_keys import api_keys
from qpack.loaders.server.listening import is_loopback, listen
from qpack.loaders.server.requirements import require_server
from qpack.loaders.server.served_model import ServedModel
from qpack.loaders.vllm.options import model_names
from .settings import Settings

DEFAULT_PARALLEL = 8
DEFAULT_CACHE_MEMORY = "1GiB"


def serve_builtin(settings: Settings, engine: str) -> None:
    """`engine` says that this one was taken, and why."""
    if settings.vllm_option:
        raise UsageError(f"the built-in server has no option {settings.vllm_option}")
    keys = api_keys(settings.given_keys)
    require_server("qpack serve")
    parallel = settings.parallel or DEFAULT_PARALLEL
    loader = Loader(_llm_options(settings, parallel), keep_cache=True)
    prepare_to_render()
    file = loader.open(settings.model, settings.chat_template, is_chat=False)
    # As in OpenAI's API, a request samples unless it says otherwise.
    sampling = sampling_in_file(file.header).over(SamplingOptions(do_sample=True))
    defaults = defaults_of(file.modelfile, sampling)
    context = file.choose_context(settings.context)
    with (
        listen(settings.host, settings.port) as listener,
        in_background(lambda: import_module("qpack.loaders.server.server")) as importing,
        loader.loaded(file, context, "lower --context", settings.context is None) as llm,
    ):
        model = ServedModel(llm, model_names(settings.model, file.header.path), defaults)
        loopback_name = settings.host if is_loopback(settings.host) else None
        if not (loopback_name or keys):
            warn("whoever can reach this address may use the model; --api-key asks for a key")
        tell(f"engine  {engine}")
        loader.tell_device(llm)
        tell(f"context {llm.context:,} tokens, for each of {parallel} replies at once")
        # Closing the model would wait for a step, which may be long, and nothing needs saving.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        tell(f"serving {model.names[-1]} at {_url_of(listener)}")
        importing.result().Server(model, parallel, keys, loopback_name).run([listener])


def _llm_options(settings: Settings, parallel: int) -> dict[str, object]:
    return {
        "parallel": parallel,
        "cache_memory": settings.cache_memory or DEFAULT_CACHE_MEMORY,
        "draft": settings.draft,
        "lora": settings.lora,
        "device": settings.device,
        "threads": settings.threads,
        "activations": settings.activations,
        "gpu_memory": settings.gpu_memory,
        "dtype": settings.dtype,
        "tokenizer": settings.tokenizer,
        "source": settings.source,
    }


def _url_of(listener: socket.socket) -> str:
    address, port, *_ = listener.getsockname()
    host = f"[{address}]" if listener.family == socket.AF_INET6 else address
    return f"http://{host}:{port}/v1"
