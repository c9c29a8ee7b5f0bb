"""Loads a model for `qpack generate`, `qpack chat` and `qpack eval`."""

import logging
import time
from typing import Any, Self

from qpack.format_spec.base.errors import DeviceError
from qpack.loaders.cpu.threads import thread_count
from qpack.loaders.models.tokenizer.templates import fit_template
from qpack.loaders.sources import locate
from .devices import resolve_device
from .output.display import tell


class LoadedModel:
    """A loaded model and tokenizer. Exiting frees the weights and explains out-of-memory errors.

    `options` are arguments of `from_pretrained`. `advice` says how to need less memory.
    """

    def __init__(
        self, file: str, options: dict[str, Any], advice: str, chat_template: str | None = None
    ) -> None:
        # torch takes seconds to import, which `qpack --help` should not wait for.
        import torch

        from qpack.hf import from_pretrained
        from qpack.loaders.torch.modules import check_torch_reaches

        # transformers' advice on optional kernels would interrupt the generated text.
        logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
        path, source = locate(file, options.get("source"))
        self._is_auto, self._advice = options["device"] == "auto", advice
        self.device = resolve_device(options["device"], check_torch_reaches)
        if self.device == "cpu":
            # With the same number, torch's operators and qpack's kernels share their threads.
            torch.set_num_threads(thread_count(options["threads"]))
        started = time.perf_counter()
        options = options | {"device": self.device, "source": source}
        self.model, self.tokenizer = from_pretrained(path, **options)
        self.load_seconds = time.perf_counter() - started
        if chat_template is not None:
            fitted = fit_template(chat_template, self.tokenizer, self.model.config)
            self.tokenizer.chat_template = fitted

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
