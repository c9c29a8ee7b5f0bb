"""Decides from a forecast whether a model fits in a given memory, and if not, how it could run."""

from dataclasses import dataclass

import msgspec

from qpack.format_spec.base.errors import UsageError, warn
from qpack.format_spec.gguf.dimensions import context_length
from qpack.format_spec.store import Store
from .forecast import (
    CONTEXT_BYTES,
    PROCESS_BYTES,
    RESERVE_BYTES,
    USUAL_CONTEXT,
    CpuForecast,
    Forecast,
)


class GpuFit(msgspec.Struct, frozen=True):
    """The VRAM that a model needs. `fits` and `largest_context` are None without `memory_bytes`."""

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


@dataclass(frozen=True)
class GpuPlan:
    """`forecast` is of the run that a load would choose.

    `offloaded` is None if the whole model fits, or if offloading would not help.
    """

    forecast: Forecast
    whole: GpuFit
    offloaded: GpuFit | None
    counts_offloading: bool

    @property
    def fit(self) -> GpuFit:
        """The one by which the model is judged."""
        return self.offloaded if self.offloaded and self.counts_offloading else self.whole

    @property
    def runs_if_too_big(self) -> bool:
        return self.offloaded is not None


@dataclass(frozen=True)
class CpuPlan:
    forecast: CpuForecast
    whole: CpuFit

    @property
    def fit(self) -> CpuFit:
        return self.whole

    @property
    def runs_if_too_big(self) -> bool:
        """The system can page out the mapped weights, but nothing else."""
        return self.whole.total_bytes - self.whole.mapped_bytes < (self.whole.memory_bytes or 0)


def plan_for_gpu(
    store: Store, arch: int, context: int | None, memory: int | None, counts_offloading: bool
) -> GpuPlan:
    forecast = Forecast.of(store, arch)
    has_cache = _can_size_cache(forecast, context)
    whole = _gpu_fit(forecast, context, memory, has_cache)
    if memory is None or whole.fits:
        return GpuPlan(forecast, whole, None, counts_offloading)
    if context is None and has_cache:
        context = min(USUAL_CONTEXT, context_length(store.manifest) or USUAL_CONTEXT)
    room = forecast.room_for_weights(memory - CONTEXT_BYTES, context or 0)
    if room < 0:
        return GpuPlan(forecast, whole, None, counts_offloading)
    capped = forecast.capped(room)
    return GpuPlan(capped, whole, _gpu_fit(capped, context, memory, has_cache), counts_offloading)


def plan_for_cpu(store: Store, context: int | None, memory: int | None) -> CpuPlan:
    forecast = CpuForecast.within(store, memory)
    has_cache = _can_size_cache(forecast, context)
    total = forecast.total_bytes(context or 0)
    largest_context = None
    if has_cache and memory is not None:
        largest_context = forecast.largest_context(memory)
    fit = CpuFit(
        weight_bytes=forecast.weight_bytes,
        mapped_bytes=forecast.mapped_bytes,
        context=context,
        cache_bytes=forecast.cache_bytes(context or 0),
        working_bytes=forecast.working_bytes(context or 0),
        process_bytes=PROCESS_BYTES,
        total_bytes=total,
        memory_bytes=memory,
        fits=None if memory is None else total <= memory,
        largest_context=largest_context,
    )
    return CpuPlan(forecast, fit)


def _gpu_fit(
    forecast: Forecast, context: int | None, memory: int | None, has_cache: bool
) -> GpuFit:
    total = forecast.total_bytes(context or 0) + CONTEXT_BYTES
    largest_context = None
    if has_cache and memory is not None:
        largest_context = forecast.largest_context(memory - CONTEXT_BYTES)
    return GpuFit(
        gpu_bytes=forecast.weight_bytes,
        peak_gpu_bytes=forecast.weight_bytes + forecast.loading_bytes,
        context=context,
        cache_bytes=forecast.cache_bytes(context or 0),
        working_bytes=forecast.working_bytes(context or 0),
        cuda_bytes=CONTEXT_BYTES + RESERVE_BYTES,
        total_gpu_bytes=total,
        memory_bytes=memory,
        fits=None if memory is None else total <= memory,
        largest_context=largest_context,
    )


def _can_size_cache(forecast: Forecast, context: int | None) -> bool:
    """Whether the header gives the KV cache's size. If a `context` needs it, raise if not."""
    try:
        forecast.cache_bytes(1)
    except UsageError:
        if context:
            raise
        return False
    longest = context_length(forecast.planner.manifest)
    if context and longest and context > longest:
        unit = "token" if longest == 1 else "tokens"
        warn(f"the model's context length is {longest:,} {unit}, not {context:,}")
    return True
