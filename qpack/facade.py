"""`qpack.convert`: the converter, plus Hub downloads and detection of the local GPU."""

from collections.abc import Iterable

from .converter import convert as converter
from .converter.packing import Options
from .format_spec.base.errors import UsageError
from .format_spec.base.globs import as_globs
from .format_spec.base.paths import StrPath
from .format_spec.base.sizes import parse_size
from .format_spec.base.workers import Progress
from .format_spec.layouts.targets import DEFAULT_ARCH
from .loaders.gpu.discovery import resolve_arch
from .loaders.sources import locate, ollama


def convert(
    model: StrPath,
    output: StrPath | None = None,
    *,
    arch: str = DEFAULT_ARCH,
    weightless: bool = False,
    compress: bool = False,
    only: str | Iterable[str] | None = None,
    scales: str | None = None,
    budget: int | str | None = None,
    source: StrPath | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> converter.Conversion:
    """Pack the GGUF `model` into the artifact `output`: by default, ./MODEL.qpack.

    `model` can also be an artifact, with `source` for a weightless one's GGUF if that is elsewhere.
    Either can be a folder, Ollama's name:tag, or on the Hugging Face Hub, as org/repo:Q4_K_M.

    `arch` is the GPU to pack for, such as "sm_90", "4090" or "native". `weightless` writes only the
    manifest, so that loads read the weights from the GGUF. `compress` uses zstd. `only` is a glob
    of the tensors to pack, or a list of them. `scales` is "compact" or "wide", and `budget`, such
    as "64MB", limits the VRAM that wide scales may add. `dry_run` writes nothing, and `force`
    replaces the output. `progress` is called with the bytes done and the total bytes.
    """
    if not (progress is None or callable(progress)):
        raise UsageError(f"progress must be a function, not {progress!r}")
    options = Options(
        arch=resolve_arch(str(arch)),
        weightless=weightless,
        compress=compress,
        only=() if only is None else as_globs(only, "only"),
        scales=scales,
        budget=None if budget is None else parse_size(budget),
    )
    path, source = locate(model, source)
    return converter.convert(
        path,
        output,
        options,
        source=source,
        dry_run=dry_run,
        force=force,
        progress=progress,
        name=ollama.file_stem(model, path),
    )
