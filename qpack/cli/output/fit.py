"""What `qpack check` says about memory."""

from functools import cached_property

import msgspec

from qpack.format_spec.base.errors import UsageError, warn
from qpack.format_spec.base.sizes import format_size
from qpack.format_spec.gguf.dimensions import context_length
from qpack.loaders.core.report import Report
from qpack.loaders.engine.forecast import (
    CONTEXT_BYTES,
    PROCESS_BYTES,
    RESERVE_BYTES,
    USUAL_CONTEXT,
    CpuForecast,
    Forecast,
)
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

    @property
    def total_bytes(self) -> int:
        return self.total_gpu_bytes


class CpuFit(msgspec.Struct, frozen=True):
    """The RAM that a model needs. Of `weight_bytes`, `mapped_bytes` are pages of the file."""

    weight_bytes: int
    mapped_bytes: int
    context: int | None
    cache_bytes: int
    working_bytes: int
    process_bytes: int
    total_bytes: int
    memory_bytes: int | None
    fits: bool | None
    largest_context: int | None


class GpuFitting:
    """How a model fits in `memory`: whole, or else offloaded, which counts if it `may_offload`."""

    def __init__(
        self, whole: Forecast, context: int | None, memory: int | None, may_offload: bool
    ) -> None:
        self.whole, self._context, self._memory = whole, context, memory
        self._may_offload = may_offload
        self._has_cache = _has_cache(whole, context)
        longest = context_length(whole.planner.manifest) or USUAL_CONTEXT
        self._offloaded_context = context or (min(USUAL_CONTEXT, longest) if self._has_cache else 0)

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
        return _describe_needs(fit, self.whole, runs_otherwise=self.offloaded is not None)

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


class CpuFitting:
    """How a model fits in `memory` bytes of RAM."""

    def __init__(self, run: CpuForecast, context: int | None, memory: int | None) -> None:
        self._run = run
        has_cache = _has_cache(run, context)
        total = run.total_bytes(context or 0)
        self._fit = CpuFit(
            weight_bytes=run.weight_bytes,
            mapped_bytes=run.mapped_bytes,
            context=context,
            cache_bytes=run.cache_bytes(context or 0),
            working_bytes=run.working_bytes(context or 0),
            process_bytes=PROCESS_BYTES,
            total_bytes=total,
            memory_bytes=memory,
            fits=None if memory is None else total <= memory,
            largest_context=run.largest_context(memory)
            if has_cache and memory is not None
            else None,
        )

    def figures(self) -> CpuFit:
        return self._fit

    def answer(self, report: Report) -> list[str]:
        if self._fit.fits is None:
            return []
        if self._fit.fits:
            return [f"FITS: {self.needs()}"]
        lines = [f"DOES NOT FIT: {self.needs()}"]
        if self._runs_by_paging:
            lines.append("  it would run, slowly, reading weights from the disk at every token")
        return lines

    def needs(self) -> str:
        return _describe_needs(self._fit, self._run, runs_otherwise=self._runs_by_paging)

    def facts(self) -> dict[str, object]:
        fit = self._fit
        tokens = fit.context and counted(fit.context, "token")
        mapped = format_size(fit.mapped_bytes)
        return {
            "weights": f"{format_size(fit.weight_bytes)}, of which {mapped} mapped from the file",
            "KV cache": tokens and f"{format_size(fit.cache_bytes)} for {tokens}",
            "activations": tokens and format_size(fit.working_bytes),
            "Python and the tokenizer": format_size(fit.process_bytes),
            "the whole": f"{format_size(fit.total_bytes)} of RAM",
        }

    @property
    def _runs_by_paging(self) -> bool:
        return self._fit.total_bytes - self._fit.mapped_bytes < (self._fit.memory_bytes or 0)


def _has_cache(run: Forecast, context: int | None) -> bool:
    """Whether the header gives the KV cache's size. If a `context` needs it, raise if not."""
    try:
        run.cache_bytes(1)
    except UsageError:
        if context:
            raise
        return False
    longest = context_length(run.planner.manifest)
    if context and longest and context > longest:
        warn(f"the model's context length is {counted(longest, 'token')}, not {context:,}")
    return True


def _describe_needs(fit: Fit | CpuFit, run: Forecast, runs_otherwise: bool) -> str:
    needed, limit = format_size(fit.total_bytes), format_size(fit.memory_bytes or 0)
    text = f"it needs {needed}, which {'fits' if fit.fits else 'does not fit'} in {limit}"
    if fit.largest_context is None:
        return text
    if fit.largest_context == 0:
        return text if runs_otherwise else f"{text}; no context would fit"
    text += f"; a context of up to {counted(fit.largest_context, 'token')} would fit"
    longest = context_length(run.planner.manifest)
    if longest is not None and fit.largest_context > longest:
        return f"{text} (the model takes {longest:,})"
    return text
