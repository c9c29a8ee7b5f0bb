"""`Runner`: a loaded model that turns token ids into more of them, with no tokenizer."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Unpack

import numpy as np

from qpack.format_spec.base.errors import (
    DeviceError,
    FallbackWarning,
    QpackError,
    notify,
    option,
    warn,
)
from qpack.format_spec.base.paths import StrPath
from qpack.loaders.core.model import Model
from qpack.loaders.core.multiplier import float_name
from qpack.loaders.engine.caches import Sequence
from qpack.loaders.engine.engine import Engine, Feed
from qpack.loaders.engine.output_layer import OutputLayer, output_tensors
from qpack.loaders.engine.processors import backend_for
from qpack.loaders.engine.tensors import Tensors
from qpack.loaders.gpu import discovery
from qpack.loaders.gpu.runtime.install import list_cards
from qpack.loaders.load import LoadOptions, for_side_file
from qpack.loaders.lora.adapter import Adapter
from qpack.loaders.lora.reading import read_adapter
from qpack.loaders.models.unsupported_keys import warn_of_ignored_keys
from qpack.loaders.operators.base import Floats
from .drafts.draft_files import DraftFiles, find_draft_files
from .drafts.draft_model import DraftModel
from .drafts.drafter import Drafter
from .drafts.mtp_drafter import MtpDrafter
from .drafts.speculator import Speculator
from .drafts.timing import GuessTimes
from .model_file import ModelFile
from .prefix_cache import PrefixCache
from .request import Request
from .scheduling.scheduler import Scheduler
from .scheduling.token_stream import TokenStream

# The share of the memory for kept sequences that goes to a draft model's.
_DRAFT_CACHE_SHARE = 0.25


class Runner:
    """Any thread may use it. `options` are those of `qpack.load`.

    `dtype` is that of its activations, and `draft` and `lora` are `LLM`'s. `Scheduler` explains
    the rest.
    """

    def __init__(
        self,
        file: ModelFile,
        device: object,
        context: int,
        keep_cache: bool = False,
        dtype: object = None,
        parallel: int = 1,
        cache_bytes: int = 0,
        draft: StrPath = "none",
        lora: StrPath | None = None,
        **options: Unpack[LoadOptions],
    ) -> None:
        device = resolve_device(device)
        asked = None if dtype in (None, "auto") else float_name(dtype)
        if device == "cpu" and asked not in (None, "float32"):
            ignored = option("dtype", asked)
            notify(f"{ignored} changes nothing on the CPU, where qpack computes in float32")
        warn_of_ignored_keys(file.hparams)
        self._file = file
        self._device = device
        self._options: LoadOptions = {**options, "source": file.source}
        adapter = None if lora is None else read_adapter(lora, file.hparams, file.source)
        drafts = find_draft_files(file, draft)
        has_draft_model = drafts is not None and drafts.model is not None
        draft_cache_bytes = int(cache_bytes * _DRAFT_CACHE_SHARE) if has_draft_model else 0
        with ExitStack() as opened:
            self.engine = self._load(context, asked, drafts or DraftFiles(), adapter)
            opened.enter_context(self.engine)
            open_model: Callable[[Sequence], Drafter] | None = None
            if self.engine.mtp is not None:
                open_model = partial(MtpDrafter, self.engine.mtp, GuessTimes())
            elif drafts is not None and drafts.model is not None:
                engine = self._load_draft_model(drafts.model, context, asked)
                cache = PrefixCache(engine, draft_cache_bytes) if keep_cache else None
                model = DraftModel(engine, file.config.vocabulary, cache)
                open_model = opened.enter_context(closing(model)).open
            self._opened = opened.pop_all()
        self.weights: Model = self.engine.weights
        self.dtype = self.engine.dtype
        # A GPU captures its graph in the second step of a size.
        warm_ups = 1 if self.weights.report.arch is None else 2
        speculator = None if drafts is None else Speculator(open_model, warm_ups)
        cache_bytes -= draft_cache_bytes
        self._scheduler = Scheduler(self.engine, speculator, parallel, keep_cache, cache_bytes)

    @property
    def replays_graph(self) -> bool:
        return self.engine.backend.has_graph

    def generate(self, request: Request) -> TokenStream:
        return self._scheduler.submit(request)

    def hidden_states(self, ids: list[int], wanted: int) -> Floats:
        """What the output layer takes, for the last `wanted` tokens of a new text."""
        engine = self.engine
        return self._scheduler.between_steps(
            lambda: engine.hidden_states([Feed(engine.new_sequence(), ids, wanted)])
        )

    def logits(self, hidden: Floats) -> Floats:
        """Raises unless they are finite."""
        logits = self._scheduler.between_steps(lambda: self.engine.output_layer.logits(hidden))
        return self._finite(logits)

    def logits_by_step(self, ids: list[int]) -> Iterator[Floats]:
        """Those of a new text, a few tokens at a time, while replies go on."""
        return map(self._finite, self._scheduler.logits_by_step(ids))

    def _finite(self, logits: Floats) -> Floats:
        if not np.isfinite(logits).all():
            raise self.engine.not_finite()
        return logits

    def load_output_layer(self, cleanup: ExitStack) -> Callable[[Floats], Floats]:
        """A function like `logits` that outlasts `close`, with only its tensors and no adapter."""
        config = self._file.config
        options: LoadOptions = {**self._options, "progress": None}
        names = output_tensors(config)
        weights, tensors = Tensors.load(
            self._file.header, names, config.norm_epsilon, self._device, **options
        )
        cleanup.callback(weights.close)
        backend = backend_for(weights, self.dtype, (), self.engine.context)
        cleanup.callback(backend.close)
        return OutputLayer(config, tensors, backend).logits

    def close(self) -> None:
        self._scheduler.close(self._opened.close)

    def _load(
        self, context: int, dtype: str | None, drafts: DraftFiles, lora: Adapter | None
    ) -> Engine:
        """If the load fails with an MTP layer and works without, that layer was the cause."""
        file = self._file
        load = partial(
            Engine,
            file.header,
            file.config,
            context,
            self._device,
            dtype,
            lora=lora,
            **self._options,
        )
        problem = drafts.mtp_problem
        if drafts.mtp is not None:
            try:
                return load(mtp=drafts.mtp)
            except QpackError as error:
                problem = str(error)
        engine = load()
        if problem is not None:
            notify(f"drafting without the model's MTP layer: {problem}", logging.WARNING)
        return engine

    def _load_draft_model(self, file: ModelFile, context: int, dtype: str | None) -> Engine:
        options = for_side_file(self._options, file.source)
        context = min(context, file.config.context)
        return Engine(file.header, file.config, context, self._device, dtype, **options)


def resolve_device(device: object) -> str:
    """Turns "auto" into a device. It warns only if the machine has a GPU that cannot be used."""
    if str(device) != "auto":
        return str(device)
    try:
        discovery.ready_gpu()
    except DeviceError as error:
        if list_cards():
            warn(f"using the CPU, since {error}", FallbackWarning)
        return "cpu"
    return "cuda"
