"""Time converting, unpacking and loading a model, against a plain read and upload of its file."""

import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np

from qpack.converter.unpack import unpack
from qpack.facade import convert
from qpack.format_spec.artifact.manifest import CHUNK_BYTES
from qpack.format_spec.base.errors import QpackWarning
from qpack.format_spec.base.input_file import InputFile
from qpack.format_spec.layouts.targets import DEFAULT_ARCH, OLDEST_ARCH
from qpack.format_spec.store import Store
from qpack.loaders.core.model import Model
from qpack.loaders.gpu.runtime.device import Device
from qpack.loaders.load import load
from .results import ColdStart, FileResult

_POLL_SECONDS = 0.001


@contextmanager
def as_gguf(model: Path) -> Iterator[Path]:
    """The model itself, or for an artifact, a temporary copy of its GGUF."""
    with Store(model) as store:
        is_artifact = store.is_artifact
    if not is_artifact:
        yield model
        return
    with tempfile.TemporaryDirectory(prefix="qpack-bench-") as folder:
        yield unpack(model, Path(folder, "source"))[0]


def measure_files(model: Path, name: str, folder: Path, gpu: Device | None) -> FileResult:
    """Time qpack's own work, with the files in the page cache and the kernels already compiled."""
    packed = folder / "packed.qpack"
    weightless = folder / "weightless.qpack"
    arch = f"sm_{gpu.arch}" if gpu else DEFAULT_ARCH
    with warnings.catch_warnings(action="ignore", category=QpackWarning), as_gguf(model) as gguf:
        convert_seconds = seconds_of(lambda: convert(gguf, packed, arch=arch))
        convert(gguf, weightless, arch=arch, weightless=True)
        unpack_seconds = seconds_of(lambda: unpack(packed, folder / "unpacked"))

        on_device = partial(load, device=gpu.label if gpu else "cpu")
        loads = {
            "packed": partial(on_device, packed),
            "weightless": partial(on_device, weightless, source=gguf),
        }
        if gpu:
            loads["raw"] = partial(on_device, packed, arch=f"sm_{OLDEST_ARCH}")
        read = (
            partial(_plain_upload_seconds, packed, gpu) if gpu else partial(_read_seconds, packed)
        )
        plain = min(read(), read())
        starts = {mode: _cold_start(start, plain, gpu) for mode, start in loads.items()}
    return FileResult(name, packed.stat().st_size, convert_seconds, unpack_seconds, plain, starts)


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _cold_start(start: Callable[[], Model], plain: float, gpu: Device | None) -> ColdStart:
    start().close()
    peak = _peak_bytes(start, gpu) if gpu else None
    with start() as model:
        report = model.report
    assert report.seconds is not None
    paths = sorted({tensor.path for tensor in report.tensors})
    return ColdStart(report.seconds, report.seconds / plain, paths, report.nbytes, peak)


def _peak_bytes(start: Callable[[], Model], gpu: Device) -> int:
    """The peak VRAM of a load, found by polling the driver's free memory from another thread."""
    _empty_torch_cache()
    free = [gpu.free_bytes()]
    loaded = threading.Event()

    def poll() -> None:
        with gpu.active():
            while not loaded.wait(_POLL_SECONDS):
                free.append(gpu.free_bytes())

    poller = threading.Thread(target=poll)
    poller.start()
    try:
        with start():
            free.append(gpu.free_bytes())
    finally:
        loaded.set()
        poller.join()
    _empty_torch_cache()
    return free[0] - min(free)


def _empty_torch_cache() -> None:
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def _read_seconds(path: Path) -> float:
    """Time one thread reading the file, with no checksums."""
    buffer = np.empty(CHUNK_BYTES, np.uint8)
    started = time.perf_counter()
    with closing(InputFile(path)) as file:
        for offset in range(0, file.size, CHUNK_BYTES):
            file.read_into(buffer[: file.size - offset].data, offset)
        return time.perf_counter() - started


def _plain_upload_seconds(path: Path, gpu: Device) -> float:
    """Time one thread reading the file and uploading it, double-buffered, with no checksums."""
    _empty_torch_cache()
    started = time.perf_counter()
    with closing(InputFile(path)) as file, ExitStack() as cleanup:
        target = gpu.allocate(file.size, "a plain upload")
        cleanup.callback(target.release)
        slots = [
            (gpu.pinned(CHUNK_BYTES), cleanup.enter_context(gpu.new_stream())) for _ in range(2)
        ]
        for offset, (buffer, stream) in zip(range(0, file.size, CHUNK_BYTES), cycle(slots)):
            data = buffer[: file.size - offset]
            gpu.wait(stream)
            file.read_into(data.data, offset)
            gpu.upload(stream, target.address + offset, data)
        for _, stream in slots:
            gpu.wait(stream)
        return time.perf_counter() - started
