"""Loads a model for `qpack generate`, `qpack chat` and `qpack eval`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from qpack.loaders.decoding.llm import LLM
from qpack.loaders.decoding.memory_errors import explaining_memory_errors
from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.decoding.runner import resolve_device
from qpack.loaders.gpu import discovery
from qpack.loaders.load import with_cpu_fallback
from .output.display import tell
from .output.progress import showing_wait


class Loader:
    """`options` are a command's, as arguments of `LLM`. `seconds` is the time spent loading."""

    def __init__(self, options: dict[str, Any], keep_cache: bool = False) -> None:
        self._options = options
        self._keeps_cache = keep_cache
        self.seconds = 0.0

    @cached_property
    def device(self) -> str:
        return resolve_device(self._options["device"])

    def open(self, name: str, chat_template: str | None, is_chat: bool) -> ModelFile:
        source = self._options["source"]
        with self._timing():
            return ModelFile(name, source, self._options["tokenizer"], chat_template, is_chat)

    @contextmanager
    def loaded(
        self, file: ModelFile, context: int, advice: str, may_shorten: bool = False
    ) -> Iterator[LLM]:
        """`advice` says how to need less memory.

        On a GPU, weights are offloaded to leave room for the `context`. If it `may_shorten`, that
        gives way first.
        """
        load_on = partial(self._load, file, context, may_shorten)
        with self._timing():
            llm = with_cpu_fallback(load_on, self._options["device"])
        with llm, explaining_memory_errors(advice):
            if llm.report.host_bytes:
                tell(f"memory  {llm.report._homes}")
            yield llm

    def _load(self, file: ModelFile, context: int, may_shorten: bool, device: str) -> LLM:
        if device == "auto":
            device = self.device
        # A command that has no --draft does not generate, so it needs no MTP layer.
        options: dict[str, Any] = {"draft": "none", **self._options, "device": device}
        with showing_wait(f"Loading {file.header.path}") as progress:
            if gpu := discovery.find_device(device):
                from qpack.loaders.decoding.gpu_budget import fit_on_gpu

                options["gpu_memory"], context = fit_on_gpu(
                    file, gpu, options, context, may_shorten, self._keeps_cache
                )
            return LLM(
                file, context=context, keep_cache=self._keeps_cache, progress=progress, **options
            )

    def tell_device(self, llm: LLM) -> None:
        """Say which device `--device auto` took."""
        if self._options["device"] == "auto":
            tell(f"device  {llm.report._where}")

    @contextmanager
    def _timing(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started
