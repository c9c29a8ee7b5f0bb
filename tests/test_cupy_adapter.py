"""The CuPy adapter and the cuBLAS call, over stand-ins for the two libraries.

This shows that the adapter's own code runs and is consistent. Only a GPU shows that CuPy agrees.
"""

import contextlib
import ctypes
import importlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import qpack
from qpack.loaders import devices
from qpack.loaders.gpu import catalog, cublas

from .models import random_blocks
from .products import EXACT, ROUNDED, activations, make_artifact, relative_error, true_product

ADAPTER = "qpack.loaders.gpu.cupy_device"
BLOCKS = random_blocks("Q4_K", 40, 256)


class CudaError(Exception):
    def __init__(self, status):
        super().__init__(f"status {status}")
        self.status = status


def host_bytes(address, nbytes):
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)


def stand_in_for_cupy(device, state):
    memory, kernels = device.memory, {kernel.name: kernel for kernel in catalog.all_kernels()}

    class Array(np.ndarray):
        device = SimpleNamespace(id=0)

        @property
        def data(self):
            memory.map(self.ctypes.data, self.nbytes)
            return SimpleNamespace(ptr=self.ctypes.data)

    class Stream:
        def __init__(self, non_blocking):
            self.ptr, self.synchronize = 5, lambda: None

        @staticmethod
        def from_external(handle):
            return handle.__cuda_stream__()[1]

    def raw_kernel(source, name):
        def launch(grid, block, arguments, stream):
            state.streams.append(stream)
            device.launch(0, kernels[name], grid, block, arguments)

        return launch

    def allocate(nbytes):
        if (allocation := device.try_allocate(nbytes)) is None:
            raise CudaError(2)
        return SimpleNamespace(ptr=allocation.address, owner=allocation)

    def copy(target, source, nbytes, kind, stream):
        data = host_bytes(source, nbytes) if kind == "up" else memory.read(source, nbytes)
        if kind == "down":
            host_bytes(target, nbytes)[:] = data
        else:
            memory.write(target, data)

    def count_devices():
        if not state.has_driver:
            raise CudaError(35)
        return 1

    card = {"name": b"A card", "major": 9, "minor": 0, "multiProcessorCount": 2, "l2CacheSize": 9}
    runtime = SimpleNamespace(
        CUDARuntimeError=CudaError, getDeviceCount=count_devices, getDevice=lambda: 0,
        getDeviceProperties=lambda index: card, memGetInfo=lambda: (device.free_bytes(), 0),
        deviceSynchronize=lambda: None, streamSynchronize=lambda stream: None,
        memsetAsync=lambda address, value, nbytes, stream: device.zero(0, address, nbytes),
        memcpyAsync=copy, memcpyHostToDevice="up", memcpyDeviceToHost="down",
        memcpyDeviceToDevice="across", streamIsCapturing=lambda stream: state.capturing,
    )  # fmt: skip
    cuda = SimpleNamespace(
        runtime=runtime, driver=SimpleNamespace(CUDADriverError=CudaError), Stream=Stream,
        Device=lambda index: contextlib.nullcontext(), Memory=allocate, PinnedMemory=bytearray,
        PinnedMemoryPointer=lambda pinned, offset: pinned,
        get_current_stream=lambda index: SimpleNamespace(ptr=77),
    )  # fmt: skip
    return SimpleNamespace(
        cuda=cuda, ndarray=Array, RawKernel=raw_kernel,
        empty=lambda shape, dtype: np.empty(shape, dtype).view(Array),
        asarray=lambda array, blocking=False: np.array(array).view(Array),
        get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=lambda: None),
    )  # fmt: skip


def stand_in_for_cublas(state):
    """GemmEx as BLAS defines it: column-major, with leading dimensions."""

    def matrix(address, kind, leading, rows, cols):
        dtype = np.dtype({0: "float32", 2: "float16"}[kind])
        assert leading >= rows
        data = host_bytes(address, ((cols - 1) * leading + rows) * dtype.itemsize)
        return np.ndarray((rows, cols), dtype, data, 0, (dtype.itemsize, leading * dtype.itemsize))

    def gemm(handle, turn_a, turn_b, m, n, k, alpha, *rest):
        a = matrix(*rest[0:3], k, m).T if turn_a else matrix(*rest[0:3], m, k)
        b = matrix(*rest[3:6], n, k).T if turn_b else matrix(*rest[3:6], k, n)
        beta, c = rest[6]._obj.value, matrix(*rest[7:10], m, n)
        c[...] = alpha._obj.value * (a.astype(float) @ b) + (beta * c if beta else 0)

    def call(name, *arguments):
        for kind, argument in zip(cublas._SIGNATURES[name], arguments, strict=True):
            kind.from_param(argument)
        if name == "cublasSetStream_v2":
            state.streams.append(arguments[1])
        if name == "cublasSetWorkspace_v2":
            state.workspaces.append(arguments[1])
        if name == "cublasGemmEx":
            gemm(*arguments)

    return call


@pytest.fixture
def adapter(interpreter, monkeypatch):
    open_gpu, device = devices.open_gpu, interpreter().device
    state = SimpleNamespace(
        device=device, has_driver=True, capturing=False, streams=[], workspaces=[]
    )
    state.cupy = stand_in_for_cupy(device, state)
    monkeypatch.setattr(devices, "open_gpu", open_gpu)
    monkeypatch.setattr(cublas, "_call", stand_in_for_cublas(state))
    monkeypatch.setitem(sys.modules, "cupy", state.cupy)
    monkeypatch.setitem(sys.modules, "cupy.cuda", state.cupy.cuda)
    spec = importlib.util.find_spec(ADAPTER)
    monkeypatch.setitem(sys.modules, ADAPTER, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules[ADAPTER])
    monkeypatch.setattr(sys.modules[ADAPTER], "_torch_with_cuda", lambda: None)
    return state


@pytest.mark.parametrize("batch, limit", [(2, EXACT), (70, ROUNDED["float16"])])
def test_products_run_on_the_current_stream(adapter, tmp_path, batch, limit):
    with qpack.load(make_artifact(tmp_path, {"w": BLOCKS}, weightless=True), "cuda:0") as model:
        assert (model.device, model["w"].path) == ("cuda:0", "replayed")
        x, bias, put = activations(batch, 256), activations(80), adapter.cupy.asarray
        adapter.streams.clear()
        y = qpack.fuse([model["w"]] * 2).matmul(put(x), put(bias), dtype="float32")
        expected = true_product(x, np.vstack([BLOCKS.values] * 2)) + bias
        assert relative_error(y, expected) < limit
        assert set(adapter.streams) == {77}
        assert (model["w"].rows([3]) == BLOCKS.values[3]).all()
        with pytest.raises(qpack.QpackError, match="must be a CuPy array"):
            model["w"].matmul(x)
    assert adapter.device.used == 0


def test_a_graph_keeps_one_scratch_buffer(adapter, tmp_path):
    model = qpack.load(make_artifact(tmp_path, {"w": BLOCKS}))
    adapter.capturing = True
    for _ in range(2):
        model["w"].matmul(adapter.cupy.asarray(activations(70, 256)))
    (kept,) = model._backend.arrays_for(None)._captured
    assert adapter.workspaces == [kept.ctypes.data] * 2


def test_failures_name_their_cause(adapter, tmp_path):
    path = make_artifact(tmp_path, {"w": BLOCKS})
    with pytest.raises(qpack.QpackError, match="no cuda:3; this machine has 1"):
        qpack.load(path, "cuda:3")
    adapter.device.capacity = 100
    with pytest.raises(qpack.QpackError, match="out of GPU memory on A card"):
        qpack.load(path)
    adapter.has_driver = False
    with pytest.raises(qpack.QpackError, match="install NVIDIA's driver"):
        qpack.load(path)
