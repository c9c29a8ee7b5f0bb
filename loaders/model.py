"""Load a model, and hold its weights."""

import os
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import msgspec

from ..format_spec.base.errors import (
    DeviceError,
    FallbackWarning,
    QpackWarning,
    UsageError,
    first_and_more,
    warn,
)
from ..format_spec.base.globs import as_globs, first_matches
from ..format_spec.base.input_file import StrPath
from ..format_spec.gguf.metadata import Metadata
from ..format_spec.layouts.shipped import RAW
from ..format_spec.layouts.targets import parse_arch
from ..format_spec.store import Store
from . import discovery
from .backend import Backend, Selection
from .cpu.backend import CpuBackend
from .cpu.compiler import KernelError
from .cpu.engine import find_engine
from .cpu.threads import thread_count
from .gpu.backend import GpuBackend, RangeExceededError
from .gpu.catalog import MOVE_BYTES
from .gpu.checks.known_answer import known_answers
from .gpu.checks.listing import first_kernels
from .gpu.runtime.device import Device
from .hub import locate
from .parts import Part, Shard
from .plan import ACTIVATIONS, Concern, Cpu, Gpu, Home, Placement, Planner
from .report import Report, make_report
from .weight import Weight


class MissingTensorError(UsageError, KeyError):
    """A KeyError too, as a Mapping must raise."""

    def __str__(self) -> str:
        return str(self.args[0])


class Model(Mapping[str, Weight]):
    """What `load` gives: tensor names to weights, the GGUF's `metadata`, and a `report` to print.

    The weights work until `close`, or the end of a `with`, even if this object is dropped.
    """

    def __init__(
        self,
        backend: Backend,
        placements: Sequence[Placement],
        metadata: Mapping[str, Any],
        report: Report,
    ) -> None:
        self._backend, self.metadata, self.report = backend, metadata, report
        self._weights = {
            p.tensor.name: Weight(backend, Selection(p, range(p.tensor.experts)), p.tensor.shape)
            for p in placements
        }

    @property
    def device(self) -> str:
        """Such as "cuda:0" or "cpu"."""
        return self._backend.device

    def __getitem__(self, name: str) -> Weight:
        if not isinstance(name, str) or name not in self._weights:
            raise MissingTensorError(f"no tensor {name!r} was loaded from {self.report.file!r}")
        return self._weights[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)

    def __repr__(self) -> str:
        return f"<qpack.Model {self.report.file!r}: {len(self)} tensors on {self.device}>"

    def close(self) -> None:
        """Free the weights, once the calls that are queued have finished. Later calls raise."""
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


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
) -> Model:
    """Load an artifact or a GGUF onto `device`: "cuda", "cuda:1", "cpu" or "auto".

    `source` is a weightless artifact's GGUF, if it is not beside it. If the GPU cannot run the
    artifact's tiles, `on_mismatch` says to use "raw" blocks with a warning, to "repack", or to
    raise an "error". `arch`, such as "sm_70", plans as an older GPU would. `only` is a glob of
    the tensors to load, or a list of them, and `shards` maps globs to the `Shard` to load of each.
    `path` and `source` can be on the Hub, as org/repo:Q4_K_M or hf://org/repo/file.

    The CPU uses `threads` threads: by default, the physical cores that the process may use. Its
    `activations` are "exact", or rounded to "int8" as in llama.cpp, which is faster.
    """
    if arch not in (None, "native"):
        parse_arch(str(arch))
    if str(activations) not in ACTIVATIONS:
        raise UsageError(f"activations is {activations!r}; it must be 'exact' or 'int8'")
    cpu, gpu = Cpu(thread_count(threads), activations), discovery.find_device(device)
    path, source = locate(path, source)
    started = time.perf_counter()
    with ExitStack() as unless_loaded:
        store = unless_loaded.enter_context(Store(path, source))
        parts = _choose_parts(store, only, shards)
        store.open_sources()
        planner = Planner(
            store.manifest, cpu, on_mismatch, path=store.path, source=store.given_source
        )
        if gpu:
            planner, placements = _plan_for_gpu(planner, parts, gpu, arch)
        else:
            planner, placements = _plan_for_cpu(planner, parts, cpu)
        for message, category in _warnings(store, planner, placements):
            warn(message, category)
        for check in store.surrounding_checks():
            check()
        metadata = Metadata(store.read_gguf_header(0))
        backend: Backend
        if isinstance(planner.processor, Cpu):
            backend = CpuBackend(store, placements, planner.processor)
        else:
            assert gpu is not None
            backend, planner, placements = _upload(store, planner, placements, gpu)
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
    """If any kernel cannot be compiled or fails its self-test, NumPy takes the whole model."""
    placements = [planner.place(part) for part in parts]
    if not (formats := [one.format for one in placements if one.home is not Home.FILE]):
        return planner, placements
    try:
        engine = find_engine()
        engine.prepare(formats, cpu.activations)
    except KernelError as error:
        planner = replace(planner, processor=Cpu(cpu.threads, fault=str(error)))
        return planner, [planner.place(part) for part in parts]
    cpu = msgspec.structs.replace(cpu, instruction_set=engine.instructions.name)
    return replace(planner, processor=cpu), placements


def _plan_for_gpu(
    planner: Planner, parts: Sequence[Part], device: Device, arch: str | None
) -> tuple[Planner, list[Placement]]:
    """Plan again without any family that gives a wrong answer, until all that are left pass."""
    gpu = Gpu(discovery.arch_to_plan_for(device, arch))
    while True:
        planner = replace(planner, processor=gpu)
        placements = [planner.place(part) for part in parts]
        if planner.on_mismatch == "error":
            for concern, message in planner.concerns(placements).items():
                if concern in (Concern.MISMATCH, Concern.FAILED_CHECK):
                    raise DeviceError(f"{planner.path} does not match this GPU. {message}")
        if not (failed := _failed_families(device, gpu.arch, placements)):
            return planner, placements
        gpu = Gpu(gpu.arch, gpu.failed | failed)


def _failed_families(device: Device, arch: int, placements: Sequence[Placement]) -> frozenset[str]:
    answers, failed = known_answers(device), set()
    for layout, is_moved in dict.fromkeys((p.layout, p.is_moved) for p in placements if p.layout):
        floor, decoding = first_kernels(layout, arch)
        if layout.variant == RAW:
            answers.require(floor)
        elif any(map(answers.fault, [floor, *[MOVE_BYTES] * is_moved])) or all(
            map(answers.fault, decoding)
        ):
            failed.add(layout.family)
    return frozenset(failed)


def _upload(
    store: Store, planner: Planner, placements: list[Placement], gpu: Device
) -> tuple[Backend, Planner, list[Placement]]:
    """Values show their range only as they are read, so a rare load has to start again."""
    assert planner.gpu is not None
    try:
        return GpuBackend(store, placements, gpu, planner.gpu.arch), planner, placements
    except RangeExceededError as error:
        planner = replace(planner, beyond_float16=error.names)
        names = first_and_more(sorted(map(repr, error.names)))
    warn(f"{store.path}: {names}: outside float16's range, so expanded to float32", FallbackWarning)
    return _upload(store, planner, [planner.place(p.part) for p in placements], gpu)


def _warnings(
    store: Store, planner: Planner, placements: Sequence[Placement]
) -> Iterator[tuple[str, type[QpackWarning]]]:
    # Opening a GGUF has already named its unknown types.
    unnamed = [p for p in placements if store.is_artifact or p.tensor.type.known]
    concerns = planner.concerns(unnamed)
    if unsupported := concerns.pop(Concern.UNSUPPORTED, None):
        yield f"{store.path}: {unsupported}", QpackWarning
    if concerns:
        yield f"{store.path}: {' '.join(concerns.values())}", FallbackWarning
