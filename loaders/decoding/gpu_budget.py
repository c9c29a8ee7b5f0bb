"""Divides a GPU's free memory between a model's weights and its context."""

from dataclasses import replace
from typing import Any

from qpack.format_spec.store import Store
from qpack.loaders.engine.forecast import USUAL_CONTEXT, Forecast
from qpack.loaders.gpu import discovery
from qpack.loaders.gpu.runtime.device import Device
from .model_file import ModelFile


def fit_on_gpu(
    file: ModelFile,
    gpu: Device,
    options: dict[str, Any],
    context: int,
    may_shorten: bool,
    is_chat: bool,
) -> tuple[int | None, int]:
    """The cap on weights, and the context that then fits."""
    with Store(file.header.path, file.source) as store:
        forecast = Forecast.of(store, discovery.arch_to_plan_for(gpu, None), options["dtype"])
    forecast = replace(forecast, is_chat=is_chat)
    with gpu.active():
        free = gpu.free_bytes()
    least = min(context, USUAL_CONTEXT) if may_shorten else context
    limit = options["gpu_memory"]
    if gpu.shares_host_memory:
        limit = None
    elif limit is None and forecast.total_bytes(least) > free:
        limit = max(forecast.room_for_weights(free, least), 0)
    largest = max(forecast.capped(limit).largest_context(free), least)
    return limit, min(context, largest)
