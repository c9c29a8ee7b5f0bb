"""`qpack check`."""

import sys

import click
import msgspec

from ..format_spec.base.errors import MissingSourceError, warn
from ..format_spec.base.sizes import format_size
from ..format_spec.layouts.targets import DEFAULT_ARCH, parse_arch
from ..format_spec.store import Store
from ..loaders.discovery import resolve_arch
from ..loaders.gpu.loading.upload import RingSize
from ..loaders.parts import Part
from ..loaders.plan import Gpu, Planner
from ..loaders.report import make_report
from .display import counted, print_json, say
from .failures import EXIT_NO
from .options import PATH, json_option, source_option


@click.command()
@click.argument("artifact", type=PATH)
@click.option("--arch", help="Such as sm_70, or native.  [default: the artifact's own]")
@click.option("--strict", is_flag=True, help="Exit with 1 if any tensor would fall back.")
@source_option
@json_option
def check(artifact: str, arch: str | None, strict: bool, source: str | None, as_json: bool) -> None:
    """Show what a load would do on an architecture, and the GPU memory that it would need."""
    with Store(artifact, source) as store:
        arch = resolve_arch(arch or store.manifest.target.arch or DEFAULT_ARCH)
        planner = Planner(store.manifest, Gpu(parse_arch(arch)))
        placements = [planner.place(Part.of(tensor)) for tensor in store.manifest.tensors]
        source_found = _find_source(store, must_exist=source is not None)
    report = make_report(artifact, "cuda", planner, placements)
    fallbacks = [tensor.name for tensor in report.tensors if tensor.fallback]
    gpu_bytes = sum(placement.aligned_bytes for placement in placements)
    peak_bytes = gpu_bytes + RingSize.of(placements).device_bytes
    if as_json:
        verdict = {"ok": not fallbacks, "fallbacks": fallbacks, "source_found": source_found}
        memory = {"gpu_bytes": gpu_bytes, "peak_gpu_bytes": peak_bytes}
        plan = {
            key: value for key, value in msgspec.to_builtins(report).items() if key != "seconds"
        }
        print_json(verdict | memory | plan)
    else:
        for line in [*str(report).splitlines(), *report.warnings]:
            say(line)
        say(f"GPU memory: {format_size(gpu_bytes)}, and {format_size(peak_bytes)} while loading")
        say(f"FALLBACK: {counted(len(fallbacks), 'tensor')}" if fallbacks else "OK: no fallback")
    if strict and fallbacks:
        sys.exit(EXIT_NO)


def _find_source(store: Store, must_exist: bool) -> bool:
    try:
        store.open_sources()
    except MissingSourceError as error:
        if must_exist:
            raise
        warn(f"a load would fail here: {error}")
        return False
    return True
