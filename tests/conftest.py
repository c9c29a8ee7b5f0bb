import gc
import glob
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from qpack.format_spec.base.errors import DeviceError
from qpack.loaders.gpu import discovery
from testing import standin
from testing.gpus import Gpu, cuda_device, default_device
from testing.interpreted_device import InterpretedDevice
from testing.ptx import nvrtc
from .support.inputs import LLAMA_CPP_PROGRAMS

pytest.register_assert_rewrite("tests.loaders.server.both_servers")

CPU_KERNELS = Path(__file__).parents[1] / ".cache" / "cpu-kernels"


def pytest_configure():
    os.environ["PATH"] += f"{os.pathsep}{LLAMA_CPP_PROGRAMS}"
    if os.environ.get("QPACK_TEST_NO_CUPY_POOL") and cuda_device():
        sys.modules["cupy"].cuda.set_allocator(None)


def pytest_collection_finish():
    # Modules and parsed kernels are millions of objects that never die, and slow every collection.
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"kernel tests use {default_device().name}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"gpu", "interpreter"} & set(item.fixturenames):
            item.add_marker(pytest.mark.kernel)
        if item.path.parent.name in ("torch", "hf", "decoding"):
            item.add_marker(pytest.mark.torch)
        if item.get_closest_marker("standin") and not standin.is_installed():
            item.add_marker(pytest.mark.skip("needs the stand-in runtime: see `make test-cuda`"))
        if "interpreter" in item.fixturenames:
            item.add_marker(pytest.mark.interpreted)


@pytest.fixture(autouse=True)
def cache_of_this_run(monkeypatch, tmp_path_factory):
    """Hides the user's tuning. Workers share it, so that each kernel is checked once."""
    folder = tmp_path_factory.getbasetemp()
    run = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    monkeypatch.setenv("XDG_CACHE_HOME", str(run / "cache"))
    # The CPU's libraries are named after their source and compiler, so later runs can use them too.
    if not (link := run / "cache" / "qpack" / "cpu-kernels").exists():
        for folder in (link.parent, CPU_KERNELS):
            folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(CPU_KERNELS)


@pytest.fixture
def no_gpu(monkeypatch):
    def refuse(index):
        raise DeviceError("none here")

    monkeypatch.setattr(discovery, "open_gpu", refuse)


@pytest.fixture
def gpu(monkeypatch):
    """A GPU or the stand-in runtime if CuPy finds one, and if not, the interpreter as sm_90."""
    return Gpu(default_device(), monkeypatch)


@pytest.fixture
def interpreter(monkeypatch):
    """Makes an interpreted GPU of any architecture or size, for what real ones cannot show."""
    if cuda_device() and not nvrtc.is_installed():
        pytest.skip("the interpreter needs NVRTC 12")
    return lambda *args, **options: Gpu(InterpretedDevice(*args, **options), monkeypatch)


def real_ggufs():
    pattern = os.environ.get("QPACK_TEST_GGUF")
    return pattern and list(map(Path, sorted(glob.glob(pattern)) or [pattern]))


@pytest.fixture(scope="session", params=real_ggufs() or [None], ids=lambda path: path and path.stem)
def real_gguf(request):
    return request.param or pytest.skip("needs a real model: run `make test-real`")


@pytest.fixture
def beside_a_model(tmp_path, monkeypatch):
    """Works in a folder that has the model.gguf of the docs' examples."""
    fixtures = Path(__file__).parents[1] / "fixtures"
    shutil.copy(fixtures / "tiny-llama-Q4_K_M.gguf", tmp_path / "model.gguf")
    monkeypatch.chdir(tmp_path)
