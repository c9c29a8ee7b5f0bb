"""`qpack check`."""

import math
import sys
from collections.abc import Sequence
from fractions import Fraction

import click
import msgspec

from qpack.converter.verify import damaged_chunks
from qpack.format_spec.base.errors import DamageError, MissingSourceError, warn
from qpack.format_spec.base.sizes import format_size, parse_size
from qpack.format_spec.layouts.targets import DEFAULT_ARCH, parse_arch
from qpack.format_spec.store import Store
from qpack.loaders.core.placement import Placement, without_tables
from qpack.loaders.core.report import Report, make_report
from qpack.loaders.engine.fit import CpuPlan, GpuPlan, plan_for_cpu, plan_for_gpu
from qpack.loaders.gpu.cards import card_named
from qpack.loaders.gpu.discovery import resolve_arch
from qpack.loaders.models.compatibility import can_run
from qpack.loaders.sources import locate
from .failures import EXIT_NO
from .options import PATH, json_option, source_option
from .output.display import counted, format_support, print_facts, print_json, say
from .output.fit import describe_needs, fit_lines, memory_facts
from .output.progress import showing_progress


class CheckResult(msgspec.Struct, frozen=True):
    """`failures` describes each unmet limit, and a load that would fail."""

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
    help="What to check for: a card such as 4090, an architecture such as sm_70, native, or "
    f"cpu.  [default: the one an artifact was packed for, or {DEFAULT_ARCH}]",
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
    help="Include the KV cache and the activations for this many tokens in the memory needed.",
)
@click.option(
    "--memory",
    metavar="SIZE",
    help="Exit with 1 if the model would need more VRAM (or RAM) than this, such as 24GiB.  "
    "[default: that of a card named in --arch]",
)
@click.option(
    "--offload",
    is_flag=True,
    help="Count the model as fitting if it runs with some weights in host memory.",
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
    offload: bool,
    source: str | None,
    as_json: bool,
) -> None:
    """Show whether a model would run on a GPU or a CPU, how, and the memory it needs.

    MODEL is a GGUF or a .qpack artifact. Nothing is loaded, so this works without a GPU.
    """
    if card := card_named(arch or ""):
        arch = card.arch
    elif arch and arch != "cpu" and not arch.startswith(("sm_", "native")):
        raise click.UsageError(
            f"{arch!r} is not a GPU architecture, or a card that qpack knows; write it like sm_80 "
            "and give --memory, or like 4090, or write cpu"
        )
    limit = card.memory if card else None
    if memory is not None:
        limit = parse_size(memory)
    if offload and arch == "cpu":
        raise click.UsageError("--offload is for a GPU, not for --arch cpu")
    if offload and limit is None:
        raise click.UsageError("--offload needs --memory, or a card's name in --arch")
    has_limits = strict or min_packed is not None or limit is not None
    with Store(*locate(model, source)) as store:
        plan: CpuPlan | GpuPlan
        if arch == "cpu":
            plan = plan_for_cpu(store, context, limit)
        else:
            arch = resolve_arch(arch or store.manifest.target.arch or DEFAULT_ARCH)
            plan = plan_for_gpu(store, parse_arch(arch), context, limit, offload)
        source_found, obstacle = _try_files(store, thoroughly=has_limits)
        runs, why_not = can_run(store, in_transformers=True)
    placements = plan.forecast.placements
    device = "cpu" if arch == "cpu" else "cuda"
    report = make_report(model, device, plan.forecast.planner, placements)
    by_path = _quantized_bytes_by_path(placements)
    other_failures = [f"a load would fail here: {obstacle}"] if obstacle else []
    if min_packed is not None and 100 * by_path["packed"] < min_packed * sum(by_path.values()):
        other_failures.append(f"less than {float(min_packed):g}% of the quantized bytes run packed")
    failures = list(other_failures)
    if plan.fit.fits is False:
        failures.append(describe_needs(plan))
    fallbacks = [tensor.name for tensor in report.tensors if tensor.fallback]
    result = CheckResult(
        ok=not (failures or fallbacks),
        failures=failures,
        fallbacks=fallbacks,
        source_found=source_found,
        quantized_bytes=by_path,
        servable=runs,
        why_not_servable=why_not,
    )
    if as_json:
        fields: dict[str, object] = {}
        for part in (result, plan.fit, report):
            fields |= msgspec.to_builtins(part)
        del fields["seconds"]
        print_json(fields)
    else:
        _print_check(result, other_failures, plan, report)
    if (has_limits and failures) or (strict and fallbacks):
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


def _quantized_bytes_by_path(placements: Sequence[Placement]) -> dict[str, int]:
    """The GGUF bytes of quantized tensors on each path.

    A "replayed" tensor is packed as it is loaded, by replaying a weightless artifact's transforms.
    """
    found = dict.fromkeys(["packed", "raw", "expanded", "unsupported"], 0)
    for placement in without_tables(placements):
        if placement.tensor.type.block_weights != 1:
            path = {"replayed": "packed", "dense": "expanded"}.get(placement.path, placement.path)
            found[path] += placement.tensor.nbytes
    return found


def _print_check(
    result: CheckResult, other_failures: list[str], plan: CpuPlan | GpuPlan, report: Report
) -> None:
    """`other_failures` are those other than a lack of memory."""
    by_path = result.quantized_bytes
    if result.fallbacks:
        headline = f"FALLBACK: {counted(len(result.fallbacks), 'tensor')};"
    else:
        headline = "PARTLY RAW:" if by_path["raw"] else "OK:"
    for failure in other_failures:
        say(f"FAILED: {failure}")
    for line in fit_lines(plan, report):
        say(line)
    shares = _describe_shares(by_path)
    say(f"  {shares}" if result.failures else f"{headline} {shares}")
    say()
    support = format_support(result.servable, result.why_not_servable)
    in_file = f"{format_size(report.file_bytes)}, read by rows" if report.file_bytes else None
    others = {"tables left in the file": in_file, "runs in transformers": support}
    print_facts(memory_facts(plan.fit) | others)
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
    if part in (0, whole):
        return f"{part // whole:.0%}"
    return f"{min(max(part / whole, 0.001), 0.999):.1%}"
