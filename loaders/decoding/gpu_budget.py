"""Divides a GPU's free memory between a model's weights, its drafts and its context."""

from dataclasses import replace
from typing import Any

from qpack.format_spec.store import Store
from qpack.loaders.engine.forecast import USUAL_CONTEXT, Forecast
from qpack.loaders.gpu import discovery
from qpack.loaders.gpu.runtime.device import Device
from qpack.loaders.lora.adapter import Adapter
from qpack.loaders.lora.reading import read_adapter
from qpack.loaders.models.mtp import MtpConfig
from .drafts.draft_files import DraftFiles, find_draft_files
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
    arch = discovery.arch_to_plan_for(gpu, None)

    def forecast_of(model: ModelFile, mtp: MtpConfig | None, lora: Adapter | None) -> Forecast:
        with Store(model.header.path, model.source) as store:
            forecast = Forecast.of(store, arch, options["dtype"], mtp, lora)
        return replace(forecast, is_chat=is_chat)

    drafts = find_draft_files(file, options.get("draft", "auto")) or DraftFiles()
    lora = options.get("lora")
    adapter = None if lora is None else read_adapter(lora, file.hparams, file.source)
    forecast = forecast_of(file, drafts.mtp, adapter)
    if drafts.model is not None:
        forecast = replace(forecast, draft_model=forecast_of(drafts.model, None, None))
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
