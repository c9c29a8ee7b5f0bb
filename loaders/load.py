"""Load a file onto a GPU or the CPU: plan each tensor, pick the backend, and return a Model."""

import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, TypedDict, TypeVar

import msgspec

from qpack.format_spec.base.errors import (
    DeviceError,
    FallbackWarning,
    QpackWarning,
    UsageError,
    warn,
)
from qpack.format_spec.base.globs import as_globs, first_matches
from qpack.format_spec.base.paths import StrPath
from qpack.format_spec.base.sizes import parse_size
from qpack.format_spec.base.workers import Progress
from qpack.format_spec.gguf.metadata import Metadata
from qpack.format_spec.layouts.targets import parse_arch
from qpack.format_spec.store import Store
from .core.advice import describe_concerns, describe_converting, describe_pinned_dense
from .core.backend import Backend, Binder
from .core.model import Model
from .core.offload import PinningError, bytes_at
from .core.parts import Part, Shard, Slice
from .core.placement import Concern, Cpu, Gpu, Home, Placement, without_tables
from .core.plan import ACTIVATIONS, Planner
from .core.report import make_report
from .core.weight import Weight
from .cpu.backend import CpuBackend
from .cpu.binder import CpuBinder
from .cpu.compiler import KernelError
from .cpu.engine import find_engine
from .cpu.free_memory import available_memory, require_memory
from .cpu.threads import thread_count
from .gpu import discovery
from .sources import locate

_Loaded = TypeVar("_Loaded")


def load(
    path: StrPath,
    device: object = "cuda",
    *,
    source: StrPath | None = None,
    on_mismatch: str = "raw",
    arch: str | None = None,
    only: str | Iterable[str] | None = None,
    shards: Mapping[str, Shard] | None = None,
    threads: int | None = None,
    activations: str = "exact",
    gpu_memory: int | str | None = None,
    allow_nonfinite: bool = False,
    progress: Progress | None = None,
    tables_in_file: bool = True,
) -> Model:
    """Load an artifact (a .qpack file) or a GGUF onto `device`: "cuda", "cuda:1", "cpu" or "auto".

    `source` is the GGUF of a weightless artifact, if the two are not in one folder. `path` and
    `source` can be on the Hugging Face Hub, as org/repo:Q4_K_M or hf://org/repo/file.

    If the GPU cannot run the artifact's layout, `on_mismatch` says what to do: use "raw" blocks
    with a warning, "repack" them, or raise an "error". `arch`, such as "sm_70", loads as if on that
    older GPU. `only` is a glob of the tensors to load, or a list of globs, and `shards` maps globs
    to the `Shard` to load of each tensor that matches.

    The CPU uses `threads` threads: by default, the physical cores that the process may use. Its
    `activations` are "exact", or rounded to "int8" as in llama.cpp, which is faster.

    `gpu_memory`, in bytes or like "10GiB", is the most that weights may take on a GPU, with the
    expert cache. The rest stay in pinned host memory, and give the same results. It has no
    effect on a GPU that shares the host's memory.

    A scale that is infinite or NaN is an error, or with `allow_nonfinite` a warning. `progress` is
    called with the bytes done and the total bytes.

    A table of which a token needs only a few rows, `per_layer_token_embd`, stays in the file, and
    `rows` reads and checks those. With `tables_in_file=False` it is loaded like any other tensor.
    """
    choose = partial(_choose_parts, only=only, shards=shards)
    load_on = partial(
        _load,
        path,
        choose_parts=choose,
        source=source,
        on_mismatch=on_mismatch,
        arch=arch,
        threads=threads,
        activations=activations,
        gpu_memory=gpu_memory,
        allow_nonfinite=allow_nonfinite,
        progress=progress,
        tables_in_file=tables_in_file,
    )
    return with_cpu_fallback(load_on, device)


def with_cpu_fallback(load_on: Callable[[object], _Loaded], device: object) -> _Loaded:
    """Call `load_on(device)`. If "auto" takes a GPU that fails to offload, warn and use the CPU."""
    try:
        return load_on(device)
    except PinningError as error:
        if str(device) != "auto":
            raise
        warn(f"using the CPU, since {error}", FallbackWarning)
    return load_on("cpu")


class LoadOptions(TypedDict, total=False):
    """The arguments of `load` that say how to load, and not which tensors."""

    source: StrPath | None
    on_mismatch: str
    arch: str | None
    threads: int | None
    activations: str
    gpu_memory: int | str | None
    allow_nonfinite: bool
    progress: Progress | None


def for_side_file(options: LoadOptions, source: StrPath | None = None) -> LoadOptions:
    """A model's options, for a small file that runs beside it, which is never offloaded."""
    return {**options, "source": source, "gpu_memory": None, "progress": None}


def load_slices(
    path: StrPath, device: object, slices: Iterable[Slice], **options: Any
) -> tuple[Model, dict[Slice, Weight]]:
    """Load any number of slices of each tensor, at once. `options` are those of `load`."""
    parts: dict[Slice, Part] = {}

    def choose(store: Store) -> list[Part]:
        by_tensor: dict[str, list[Part]] = {name: [] for name in store.tensors}
        for wanted in dict.fromkeys(slices):
            part = Part.of(store.tensor(wanted.tensor), wanted.shard)
            earlier = by_tensor[wanted.tensor]
            alias = f"{wanted.tensor}#{len(earlier)}" if earlier else None
            parts[wanted] = replace(part, alias=alias)
            earlier.append(parts[wanted])
        return [part for tensor_parts in by_tensor.values() for part in tensor_parts]

    model = _load(path, device, choose, **options)
    return model, {wanted: model[part.tensor.name] for wanted, part in parts.items()}


def _load(
    path: StrPath,
    device: object,
    choose_parts: Callable[[Store], list[Part]],
    source: StrPath | None = None,
    on_mismatch: str = "raw",
    arch: str | None = None,
    threads: int | None = None,
    activations: str = "exact",
    gpu_memory: int | str | None = None,
    allow_nonfinite: bool = False,
    progress: Progress | None = None,
    tables_in_file: bool = True,
) -> Model:
    if not (progress is None or callable(progress)):
        raise UsageError(f"progress must be a function, not {progress!r}")
    limit = None if gpu_memory is None else parse_size(gpu_memory)
    if arch not in (None, "native"):
        parse_arch(str(arch))
    if str(activations) not in ACTIVATIONS:
        raise UsageError(f"activations is {activations!r}; it must be 'exact' or 'int8'")
    cpu = Cpu(thread_count(threads), activations)
    gpu = discovery.find_device(device)
    path, source = locate(path, source)
    started = time.perf_counter()
    with ExitStack() as unless_loaded:
        store = unless_loaded.enter_context(Store(path, source, allow_nonfinite))
        parts = choose_parts(store)
        store.open_sources()
        planner = Planner(
            store.manifest,
            cpu,
            on_mismatch,
            path=store.path,
            source=store.given_source,
            gpu_memory=limit,
            tables_in_file=tables_in_file,
        )
        if gpu:
            from . import load_on_gpu

            planner, placements = load_on_gpu.plan_for_gpu(planner, parts, gpu, arch)
        else:
            planner, placements = _plan_for_cpu(planner, parts, cpu)
        for message, category in _warnings(store, planner, placements):
            warn(message, category)
        for check in store.surrounding_checks():
            check()
        metadata = Metadata(store.read_gguf_header(0))
        backend: Backend
        if isinstance(planner.processor, Cpu):
            backend = CpuBackend(store, without_tables(placements), planner.processor, progress)
        else:
            assert gpu is not None
            backend, planner, placements = load_on_gpu.upload(
                store, planner, placements, gpu, progress
            )
        weakref.finalize(backend, store.close)
        unless_loaded.pop_all()
    seconds = time.perf_counter() - started
    report = make_report(os.fsdecode(path), backend.device, planner, placements, seconds)
    return Model(backend, placements, metadata, report)


def _choose_parts(store: Store, only: object, shards: Mapping[str, Shard] | None) -> list[Part]:
    shards = {} if shards is None else shards
    if not isinstance(shards, Mapping):
        raise UsageError(f"shards must map globs to Shards, not be {shards!r}")
    for glob, shard in shards.items():
        if not isinstance(shard, Shard | None):
            raise UsageError(f"shards[{glob!r}] is {shard!r}; it must be a qpack.Shard")

    def matches(globs: object, what: str) -> dict[str, str]:
        return first_matches(as_globs(globs, what), store.tensors, f"{store.path}: {what}")

    wanted = store.tensors if only is None else matches(only, "only")
    cut_by = matches(shards, "shards")
    return [
        Part.of(tensor, shards[cut_by[name]] if name in cut_by else None)
        for name, tensor in store.tensors.items()
        if name in wanted
    ]


def _plan_for_cpu(
    planner: Planner, parts: Sequence[Part], cpu: Cpu
) -> tuple[Planner, list[Placement]]:
    """Plan for the CPU. If no toolchain gives some kernel, all tensors use NumPy."""
    planner = replace(planner, free_ram=available_memory())
    placements = planner.place_all(parts)
    formats = [placement.format for placement in placements if placement.home is not Home.FILE]
    if not formats:
        return planner, placements
    # The engine decodes the rows that it reads of a table with a kernel too.
    tables = [placement for placement in placements if placement.is_table]
    formats += [table.format for table in tables if table.layout or table.dtype]
    try:
        engine = find_engine()
        engine.prepare(formats, cpu.activations)
    except KernelError as error:
        planner = replace(planner, processor=Cpu(cpu.threads, fault=str(error)))
        return planner, planner.place_all(parts)
    try:
        require_memory(bytes_at(Home.MEMORY, placements), f"the weights of {planner.path}")
    except DeviceError as error:
        if all(part.is_whole for part in parts):
            raise DeviceError(f"{error}; {describe_converting(planner)}") from None
        raise
    cpu = msgspec.structs.replace(cpu, instruction_set=engine.instructions.name)
    return replace(planner, processor=cpu), placements


def _warnings(
    store: Store, planner: Planner, placements: Sequence[Placement]
) -> Iterator[tuple[str, type[QpackWarning]]]:
    # Opening a GGUF has already warned about its unknown types.
    unnamed = [
        placement for placement in placements if store.is_artifact or placement.tensor.type.known
    ]
    concerns = describe_concerns(planner, unnamed)
    if unsupported := concerns.pop(Concern.UNSUPPORTED, None):
        yield f"{store.path}: {unsupported}", QpackWarning
    if concerns:
        yield f"{store.path}: {' '.join(concerns.values())}", FallbackWarning
    for message in describe_pinned_dense(planner, placements):
        yield f"{store.path}: {message}", FallbackWarning


def binder_for(processor: Gpu | Cpu, index: int | None) -> Binder:
    """The Binder for a processor. For a GPU, `index` is its CUDA device index."""
    if isinstance(processor, Cpu):
        return CpuBinder(processor)
    from . import load_on_gpu

    return load_on_gpu.binder_for(processor, index)
