"""`qpack check`."""

import math
import sys
from fractions import Fraction

import click
import msgspec

from qpack.converter.verify import damaged_chunks
from qpack.format_spec.base.errors import DamageError, MissingSourceError, UsageError, warn
from qpack.format_spec.base.sizes import format_size, parse_size
from qpack.format_spec.gguf.dimensions import cache_bytes_a_token, context_length
from qpack.format_spec.layouts.targets import DEFAULT_ARCH, parse_arch
from qpack.format_spec.store import Store
from qpack.loaders.core.parts import Part
from qpack.loaders.core.placement import Gpu
from qpack.loaders.core.plan import Planner
from qpack.loaders.core.report import Report, make_report
from qpack.loaders.gpu.discovery import resolve_arch
from qpack.loaders.gpu.forecast import GpuMemory, quantized_bytes_by_path
from qpack.loaders.models.verdict import cached_values, runs_in_transformers
from qpack.loaders.sources import locate
from .failures import EXIT_NO
from .options import PATH, json_option, source_option
from .output.display import counted, format_support, print_facts, print_json, say
from .output.progress import showing_progress

_CACHE_ITEM_BYTES = 2


class Fit(msgspec.Struct, frozen=True):
    """The VRAM that a model needs. `fits` and `largest_context` are None without --memory."""

    gpu_bytes: int
    peak_gpu_bytes: int
    context: int | None
    cache_bytes: int
    total_gpu_bytes: int
    memory_bytes: int | None
    fits: bool | None
    largest_context: int | None


class Verdict(msgspec.Struct, frozen=True):
    """The outcome. `failures` describes each unmet limit, and a load that would fail."""

    ok: bool
    failures: list[str]
    fallbacks: list[str]
    source_found: bool
    quantized_bytes: dict[str, int]
    servable: bool | None
    why_not_servable: str


def _parse_percent(_: click.Context, __: click.Parameter, text: str | None) -> Fraction | None:
    if text is None:
        return None
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent <= 100:
        raise click.BadParameter(f"{text!r} is not a percentage from 0 to 100")
    return Fraction(str(percent))


@click.command()
@click.argument("model", type=PATH)
@click.option(
    "--arch",
    help="The GPU architecture to check for, such as sm_70, or native for the local GPU.  "
    f"[default: the one an artifact was packed for, or {DEFAULT_ARCH}]",
)
@click.option(
    "--strict",
    is_flag=True,
    help="Exit with 1 if any tensor would fall back: the GPU cannot run its packed "
    "layout, or its type has no kernel.",
)
@click.option(
    "--min-packed",
    metavar="PERCENT",
    callback=_parse_percent,
    help="Exit with 1 if a smaller share of the quantized bytes would run in a packed layout.",
)
@click.option(
    "--context",
    type=click.IntRange(1, 1 << 48),
    metavar="TOKENS",
    help="Include a KV cache of this many tokens in the VRAM needed.",
)
@click.option(
    "--memory",
    metavar="SIZE",
    help="Exit with 1 if the model would need more VRAM than this, such as 24GiB.",
)
@source_option
@json_option
def check(
    model: str,
    arch: str | None,
    strict: bool,
    min_packed: Fraction | None,
    context: int | None,
    memory: str | None,
    source: str | None,
    as_json: bool,
) -> None:
    """Show how a model would load on a GPU, and the VRAM it needs.

    MODEL is a GGUF or a .qpack artifact. Nothing is loaded, so this works without a GPU.
    """
    limit = None if memory is None else parse_size(memory)
    is_gate = strict or min_packed is not None or limit is not None
    with Store(*locate(model, source)) as store:
        arch = resolve_arch(arch or store.manifest.target.arch or DEFAULT_ARCH)
        gpu = Gpu(parse_arch(arch))
        planner = Planner(store.manifest, gpu, path=store.path, source=store.given_source)
        placements = [planner.place(Part.of(tensor)) for tensor in store.manifest.tensors]
        fit = _fit(store, GpuMemory.of(placements), context, limit)
        source_found, obstacle = _try_files(store, thoroughly=is_gate)
        servable = runs_in_transformers(store)
    report = make_report(model, "cuda", planner, placements)
    by_path, longest = quantized_bytes_by_path(placements), context_length(store.manifest)
    failures = [f"a load would fail here: {obstacle}"] if obstacle else []
    if min_packed is not None and 100 * by_path["packed"] < min_packed * sum(by_path.values()):
        failures.append(f"less than {float(min_packed):g}% of the quantized bytes run packed")
    if fit.fits is False:
        failures.append(f"it {_describe_fit(fit, longest)}")
    fallbacks = [tensor.name for tensor in report.tensors if tensor.fallback]
    ok = not (failures or fallbacks)
    verdict = Verdict(ok, failures, fallbacks, source_found, by_path, *servable)
    if as_json:
        found = {
            k: v for part in (verdict, fit, report) for k, v in msgspec.to_builtins(part).items()
        }
        del found["seconds"]
        print_json(found)
    else:
        _print_check(verdict, fit, report, longest)
    if (is_gate and failures) or (strict and fallbacks):
        sys.exit(EXIT_NO)


def _try_files(store: Store, thoroughly: bool) -> tuple[bool, str]:
    """Whether the source GGUF was found, and what would stop a load.

    Only the weights tell a GGUF from a fine-tune of it, so `thoroughly` reads those too.
    """
    try:
        store.open_sources()
    except MissingSourceError as error:
        if store.given_source:
            raise
        warn(f"a load would fail here: {error}")
        return False, "its GGUF is missing"
    try:
        for check_bytes in store.surrounding_checks():
            check_bytes()
    except DamageError as error:
        return True, str(error)
    if not (thoroughly and store.kind == "weightless"):
        return True, ""
    with showing_progress("Checking the source") as progress:
        return True, next(iter(damaged_chunks(store, progress)), "")


def _fit(store: Store, needs: GpuMemory, context: int | None, limit: int | None) -> Fit:
    manifest, values = store.manifest, cached_values(store)
    try:
        each = cache_bytes_a_token(manifest) if values is None else _CACHE_ITEM_BYTES * values
    except UsageError:
        if context:
            raise
        each = 0
    if context and context > (longest := context_length(manifest) or context):
        warn(f"the model's context length is {counted(longest, 'token')}, not {context:,}")
    cache = each * (context or 0)
    total = needs.with_cache(cache)
    return Fit(
        gpu_bytes=needs.weights,
        peak_gpu_bytes=needs.while_loading,
        context=context,
        cache_bytes=cache,
        total_gpu_bytes=total,
        memory_bytes=limit,
        fits=None if limit is None else total <= limit,
        largest_context=needs.largest_context(limit, each) if each and limit is not None else None,
    )


def _print_check(verdict: Verdict, fit: Fit, report: Report, longest: int | None) -> None:
    by_path = verdict.quantized_bytes
    if verdict.failures:
        headline = "FAILED:"
    elif verdict.fallbacks:
        headline = f"FALLBACK: {counted(len(verdict.fallbacks), 'tensor')};"
    else:
        headline = "PARTLY RAW:" if by_path["raw"] else "OK:"
    say(f"{headline} {_describe_shares(by_path)}")
    for failure in verdict.failures:
        say(f"  {failure}")
    weights, peak = format_size(fit.gpu_bytes), format_size(fit.peak_gpu_bytes)
    cache = fit.context and f"{format_size(fit.cache_bytes)} for {counted(fit.context, 'token')}"
    whole = _describe_fit(fit, longest) if fit.fits else cache and format_size(fit.total_gpu_bytes)
    say()
    print_facts(
        {
            "GPU memory": f"{weights}, and {peak} while loading",
            "KV cache": cache,
            "the whole": whole,
            "runs in transformers": format_support(verdict.servable, verdict.why_not_servable),
        }
    )
    for line in ["", *str(report).splitlines(), *report.warnings]:
        say(line)


def _describe_shares(by_path: dict[str, int]) -> str:
    if not (total := sum(by_path.values())):
        return "no tensor is quantized"
    shares = [
        f"{_percent(nbytes, total)} {path}"
        for path, nbytes in by_path.items()
        if nbytes or path != "unsupported"
    ]
    return f"the quantized bytes run {', '.join(shares)}"


def _percent(part: int, whole: int) -> str:
    """Format a percentage, never rounding a partial share to 0% or 100%."""
    return (
        f"{part // whole:.0%}"
        if part in (0, whole)
        else f"{min(max(part / whole, 0.001), 0.999):.1%}"
    )


def _describe_fit(fit: Fit, longest: int | None) -> str:
    assert fit.memory_bytes is not None
    needed, limit = format_size(fit.total_gpu_bytes), format_size(fit.memory_bytes)
    text = f"needs {needed}, which {'fits' if fit.fits else 'does not fit'} in {limit}"
    if not fit.largest_context:
        return text if fit.largest_context is None else f"{text}; no context would fit"
    text += f"; a context of up to {counted(fit.largest_context, 'token')} would fit"
    is_beyond = longest is not None and fit.largest_context > longest
    return f"{text} (the model takes {longest:,})" if is_beyond else text
