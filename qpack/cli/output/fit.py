"""What `qpack check` says about memory."""

from qpack.format_spec.base.sizes import format_size
from qpack.format_spec.gguf.dimensions import context_length
from qpack.loaders.core.report import Report
from qpack.loaders.engine.fit import CpuFit, CpuPlan, GpuFit, GpuPlan
from .display import counted


def fit_lines(plan: CpuPlan | GpuPlan, report: Report) -> list[str]:
    """Whether the model fits, and what else would work. There are none without a limit."""
    if plan.whole.fits is None:
        return []
    needs = describe_needs(plan)
    if plan.whole.fits:
        return [f"FITS: {needs}"]
    lines = [f"DOES NOT FIT: {needs}"]
    if isinstance(plan, CpuPlan):
        if plan.runs_if_too_big:
            lines.append("  it would run, slowly, reading weights from the disk at every token")
        return lines
    if plan.offloaded is None:
        return [*lines, "  offloading would not help: the run does not fit even without weights"]
    how = f"it would run with {report._homes}"
    if plan.offloaded.context:
        how += f", and a context of {plan.offloaded.context:,}"
    if plan.counts_offloading:
        return [f"FITS WITH OFFLOADING: {how}", f"  whole, {needs}"]
    return [*lines, f"  {how}; --offload counts that as fitting"]


def describe_needs(plan: CpuPlan | GpuPlan) -> str:
    """What the whole model needs, with nothing offloaded."""
    fit = plan.whole
    needed = format_size(fit.total_bytes)
    limit = format_size(fit.memory_bytes or 0)
    text = f"it needs {needed}, which {'fits' if fit.fits else 'does not fit'} in {limit}"
    if fit.largest_context is None:
        return text
    if fit.largest_context == 0:
        return text if plan.runs_if_too_big else f"{text}; no context would fit"
    text += f"; a context of up to {counted(fit.largest_context, 'token')} would fit"
    longest = context_length(plan.forecast.planner.manifest)
    if longest is not None and fit.largest_context > longest:
        return f"{text} (the model takes {longest:,})"
    return text


def memory_facts(fit: CpuFit | GpuFit) -> dict[str, str | None]:
    cache = None
    working = None
    if fit.context:
        cache = f"{format_size(fit.cache_bytes)} for {counted(fit.context, 'token')}"
        working = format_size(fit.working_bytes)
    if isinstance(fit, CpuFit):
        mapped = format_size(fit.mapped_bytes)
        return {
            "weights": f"{format_size(fit.weight_bytes)}, of which {mapped} mapped from the file",
            "KV cache": cache,
            "activations": working,
            "Python and the tokenizer": format_size(fit.process_bytes),
            "the whole": f"{format_size(fit.total_bytes)} of RAM",
        }
    peak = format_size(fit.peak_gpu_bytes)
    return {
        "weights": f"{format_size(fit.gpu_bytes)}, and {peak} while loading",
        "KV cache": cache,
        "scratch and activations": working,
        "CUDA's context and a reserve": format_size(fit.cuda_bytes),
        "the whole": format_size(fit.total_gpu_bytes),
    }
