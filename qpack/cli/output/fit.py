"""What `qpack check` says about memory."""

from functools import cached_property

import msgspec

from qpack.format_spec.base.errors import UsageError, warn
from qpack.format_spec.base.sizes import format_size
from qpack.format_spec.gguf.dimensions import context_length
from qpack.loaders.core.report import Report
from qpack.loaders.models.forecast import CONTEXT_BYTES, RESERVE_BYTES, USUAL_CONTEXT, Forecast
from .display import counted


class Fit(msgspec.Struct, frozen=True):
    """The VRAM that a model needs. `fits` and `largest_context` are None without --memory."""

    gpu_bytes: int
    peak_gpu_bytes: int
    context: int | None
    cache_bytes: int
    working_bytes: int
    cuda_bytes: int
    total_gpu_bytes: int
    memory_bytes: int | None
    fits: bool | None
    largest_context: int | None


class Fitting:
    """How a model fits in `memory`: whole, or else offloaded, which counts if it `may_offload`."""

    def __init__(
        self, whole: Forecast, context: int | None, memory: int | None, may_offload: bool
    ) -> None:
        self.whole, self._context, self._memory = whole, context, memory
        self._may_offload, self._longest = may_offload, context_length(whole.planner.manifest)
        self._has_cache = True
        try:
            whole.cache_bytes(1)
        except UsageError:
            if context:
                raise
            self._has_cache = False
        if context and self._longest and context > self._longest:
            warn(
                f"the model's context length is {counted(self._longest, 'token')}, not {context:,}"
            )
        usual = min(USUAL_CONTEXT, self._longest or USUAL_CONTEXT) * self._has_cache
        self._offloaded_context = context or usual

    @cached_property
    def offloaded(self) -> Forecast | None:
        """The run with weights in host memory, if the whole does not fit and that would."""
        if self._memory is None or self._figures(self.whole, self._context).fits:
            return None
        room = self.whole.room_for_weights(self._memory - CONTEXT_BYTES, self._offloaded_context)
        return self.whole.capped(room) if room >= 0 else None

    def figures(self) -> Fit:
        if self._may_offload and self.offloaded:
            return self._figures(self.offloaded, self._offloaded_context or None)
        return self._figures(self.whole, self._context)

    def answer(self, report: Report) -> list[str]:
        if self._memory is None:
            return []
        if not self.offloaded:
            fits = self.figures().fits
            rest = (
                []
                if fits
                else ["  offloading would not help: the run does not fit even without weights"]
            )
            return [f"{'FITS' if fits else 'DOES NOT FIT'}: {self.needs()}", *rest]
        tokens = f", and a context of {self._offloaded_context:,}" * self._has_cache
        how = f"it would run with {report._homes}{tokens}"
        if self._may_offload:
            return [f"FITS WITH OFFLOADING: {how}", f"  whole, {self.needs()}"]
        return [f"DOES NOT FIT: {self.needs()}", f"  {how}; --offload counts that as fitting"]

    def needs(self) -> str:
        """What the whole model needs."""
        fit = self._figures(self.whole, self._context)
        needed, limit = format_size(fit.total_gpu_bytes), format_size(self._memory or 0)
        text = f"it needs {needed}, which {'fits' if fit.fits else 'does not fit'} in {limit}"
        if not fit.largest_context:
            return (
                text
                if fit.largest_context is None or self.offloaded
                else f"{text}; no context would fit"
            )
        text += f"; a context of up to {counted(fit.largest_context, 'token')} would fit"
        is_beyond = self._longest is not None and fit.largest_context > self._longest
        return f"{text} (the model takes {self._longest:,})" if is_beyond else text

    def facts(self) -> dict[str, object]:
        fit = self.figures()
        weights, peak = format_size(fit.gpu_bytes), format_size(fit.peak_gpu_bytes)
        tokens = fit.context and counted(fit.context, "token")
        return {
            "weights": f"{weights}, and {peak} while loading",
            "KV cache": tokens and f"{format_size(fit.cache_bytes)} for {tokens}",
            "scratch and activations": tokens and format_size(fit.working_bytes),
            "CUDA's context and a reserve": format_size(fit.cuda_bytes),
            "the whole": format_size(fit.total_gpu_bytes),
        }

    def _figures(self, run: Forecast, context: int | None) -> Fit:
        memory, total = self._memory, run.total_bytes(context or 0) + CONTEXT_BYTES
        is_sized = memory is not None and self._has_cache
        return Fit(
            gpu_bytes=run.weight_bytes,
            peak_gpu_bytes=run.weight_bytes + run.loading_bytes,
            context=context,
            cache_bytes=run.cache_bytes(context or 0),
            working_bytes=run.working_bytes(context or 0),
            cuda_bytes=CONTEXT_BYTES + RESERVE_BYTES,
            total_gpu_bytes=total,
            memory_bytes=memory,
            fits=None if memory is None else total <= memory,
            largest_context=run.largest_context((memory or 0) - CONTEXT_BYTES)
            if is_sized
            else None,
        )
