"""Loads a model for `qpack generate`, `qpack chat` and `qpack eval`."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from qpack.format_spec.base.errors import DeviceError
from qpack.format_spec.store import Store
from qpack.loaders.core.dtypes import ITEM_BYTES
from qpack.loaders.cpu.threads import thread_count
from qpack.loaders.gpu import discovery
from qpack.loaders.gpu.runtime.device import Device
from qpack.loaders.models.forecast import Forecast
from qpack.loaders.models.tokenizer.templates import fit_template
from qpack.loaders.models.tokenizer.wrapped import WrappedTokenizer
from .devices import resolve_device
from .output.display import tell


class LoadedModel:
    """A loaded model and tokenizer. Exiting frees the weights and explains out-of-memory errors.

    `options` are arguments of `from_pretrained`. `advice` says how to need less memory. Given the
    OpenedModel, `tokens` says what context is needed, and weights are offloaded to leave room for
    it. `largest_context` is then the most that the GPU has room for, and None on the CPU.
    """

    def __init__(
        self,
        file: str,
        options: dict[str, Any],
        advice: str,
        tokens: Callable[[Any], int],
        chat_template: str | None = None,
        is_chat: bool = False,
    ) -> None:
        # torch takes seconds to import, which `qpack --help` should not wait for.
        import torch

        from qpack.loaders.hf.pretrained import OpenedModel
        from qpack.loaders.torch.modules import check_torch_reaches

        # transformers' advice on optional kernels would interrupt the generated text.
        logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
        options, started = dict(options), time.perf_counter()
        opened = OpenedModel(file, options.pop("source", None), options.pop("tokenizer"))
        self.tokenizer = opened.tokenizer
        if chat_template is not None:
            self.tokenizer.chat_template = fit_template(
                chat_template, WrappedTokenizer(self.tokenizer), vars(opened.config)
            )
        self._is_auto, self._advice = options["device"] == "auto", advice
        self.device = options["device"] = resolve_device(options["device"], check_torch_reaches)
        self.context = tokens(opened)
        self.largest_context: int | None = None
        if gpu := discovery.find_device(self.device):
            check_torch_reaches(gpu.label)
            options["gpu_memory"], self.largest_context = self._fit(opened, gpu, options, is_chat)
        else:
            # With the same number, torch's operators and qpack's kernels share their threads.
            torch.set_num_threads(thread_count(options["threads"]))
        self.model = opened.load(**options)
        self.load_seconds = time.perf_counter() - started
        if (report := self.model.qpack.report).host_bytes:
            tell(f"memory  {report._homes}")

    def _fit(
        self, opened: Any, gpu: Device, options: dict[str, Any], is_chat: bool
    ) -> tuple[int | None, int]:
        """The cap on weights, and the largest context that then fits."""
        import torch

        from qpack.loaders.hf.pretrained import default_dtype

        dtype = options["dtype"] or str(default_dtype(opened.header, gpu, None))
        with Store(opened.header.path, opened.source) as store:
            arch, item = (
                discovery.arch_to_plan_for(gpu, None),
                ITEM_BYTES[dtype.removeprefix("torch.")],
            )
            forecast = replace(Forecast.of(store, arch, item), is_chat=is_chat)
        # An earlier model's memory may be idle in torch's allocator.
        torch.cuda.empty_cache()
        with gpu.active():
            free, limit = gpu.free_bytes(), options["gpu_memory"]
        if limit is None and forecast.total_bytes(self.context) > free:
            limit = max(forecast.room_for_weights(free, self.context), 0)
        return limit, max(forecast.capped(limit).largest_context(free), self.context)

    def tell_device(self) -> None:
        """Say which device `--device auto` took."""
        if self._is_auto:
            tell(f"device  {self.model.qpack.report._where}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        import torch

        self.model.qpack.close()
        # torch has no exception class for running out of memory on the CPU.
        is_refused = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
        if is_refused or isinstance(error, torch.OutOfMemoryError | MemoryError):
            raise DeviceError(
                f"not enough memory for the KV cache and the activations; {self._advice} or take "
                f"a smaller model. {error}"
            ) from None
