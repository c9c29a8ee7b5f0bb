"""The CUDA driver's functions: contexts, modules and launches."""

import functools
import weakref
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint

from testing import ptx
from .errors import Refusal, Status
from .hooks import Api
from .machine import host_bytes, machine
from .runtime import SHARED_BYTES, Handle, OutHandle, OutInt

_FIRST_CONTEXT = 0x100
_MAX_DYNAMIC_SHARED = 8
_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1
_allowed_shared_bytes = {}
_ERROR_NAMES = {status: status.name.encode() for status in Status}

api = Api()
api.answer(0, "cuModuleUnload")
# NVRTC and cuBLAS look for a driver of their own accord, and do without one.
api.answer(Status.NO_DEVICE, "cuInit", "cuGetExportTable", "cuDriverGetVersion")
api.answer(Status.NO_DEVICE, "cuGetProcAddress", "cuGetProcAddress_v2")
# Triton links against these when Inductor starts, even if it then has no kernel to make.
api.answer(Status.NOT_SUPPORTED, "cuCtxGetLimit", "cuCtxSetLimit", "cuDevicePrimaryCtxRetain")
api.answer(Status.NOT_SUPPORTED, "cuDeviceGet", "cuDeviceGetAttribute")
api.answer(Status.NOT_SUPPORTED, "cuFuncSetCacheConfig")


@api
def cuGetErrorName(status: c_int, name: POINTER(c_char_p)):
    name[0] = _ERROR_NAMES[status]


api["cuGetErrorString"] = cuGetErrorName


@api
def cuDevicePrimaryCtxGetState(index: c_int, flags: OutInt, is_active: OutInt):
    flags[0] = 0
    is_active[0] = machine.gpu(index).has_context


@api
def cuCtxGetCurrent(context: OutHandle):
    gpu = machine.thread.contexts[-1]
    context[0] = _FIRST_CONTEXT + gpu.index if gpu else 0


@api
def cuCtxSetCurrent(context: Handle):
    machine.thread.contexts[-1] = machine.gpu(context - _FIRST_CONTEXT) if context else None


@api
def cuCtxGetDevice(index: OutInt):
    index[0] = machine.current_gpu().index


@api
def cuModuleLoadData(module: OutHandle, image: c_char_p):
    module[0] = machine.register((machine.current_gpu(), image.decode()))


_parsed = functools.cache(ptx.Kernel)


@api
def cuModuleGetFunction(function: OutHandle, module: Handle, name: c_char_p):
    gpu, text = machine.lookup(module)
    if f".entry {name.decode()}(" not in text:
        return Status.NOT_FOUND
    function[0] = machine.register((gpu, _parsed(text, name.decode())))


@api
def cuFuncGetAttribute(value: OutInt):
    value[0] = ptx.arguments.MAX_THREADS


@api
def cuFuncSetAttribute(function: Handle, attribute: c_int, value: c_int):
    _, kernel = machine.lookup(function)
    if attribute != _MAX_DYNAMIC_SHARED or value + kernel.static_shared_bytes > SHARED_BYTES:
        raise Refusal(Status.INVALID_VALUE, f"attribute {attribute} of a kernel set to {value}")
    _allowed_shared_bytes[function] = value


@api
def cuLaunchKernel(
    function: Handle,
    grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
    block_x: c_uint, block_y: c_uint, block_z: c_uint,
    shared_bytes: c_uint, handle: Handle, pointers: OutHandle,
):  # fmt: skip
    gpu, kernel = machine.lookup(function)
    stream = machine.own_stream(handle)
    if gpu is not stream.gpu:
        raise Refusal(Status.INVALID_HANDLE, f"{kernel.name} was loaded for another device")
    if shared_bytes > _allowed_shared_bytes.get(function, (48 << 10) - kernel.static_shared_bytes):
        raise Refusal(Status.INVALID_VALUE, f"{kernel.name} did not ask for its shared memory")
    grid = (grid_x, grid_y, grid_z)
    block = (block_x, block_y, block_z)
    ptx.arguments.check_shape(grid, block, None)
    arguments = [
        host_bytes(pointers[index], dtype.itemsize).copy().view(dtype)[0]
        for index, dtype in enumerate(kernel.parameter_types)
    ]
    stream.enqueue(
        lambda: kernel.launch(gpu.kernel_memory, grid, block, arguments, shared_bytes=shared_bytes)
    )


@api
def cuStreamGetCaptureInfo_v2(
    handle: Handle, status: OutInt, identity: OutHandle, graph: OutHandle
):
    capture = machine.stream(handle).capture
    status[0] = 1 + capture.is_spoiled if capture else 0
    if status[0] == 1:
        identity[0] = graph[0] = capture.handle


class _UserObject:
    """Its destructor runs when the last reference goes."""


@api
def cuUserObjectCreate(
    handle: OutHandle, pointer: Handle, destructor: Handle, references: c_uint, flags: c_uint
):
    if (references, flags) != (1, _NO_DESTRUCTOR_SYNC):
        raise Refusal(Status.INVALID_VALUE, "a user object with other references or flags")
    user_object = _UserObject()
    weakref.finalize(user_object, CFUNCTYPE(None, Handle)(destructor), pointer).atexit = False
    handle[0] = machine.register(user_object)


@api
def cuGraphRetainUserObject(graph: Handle, user_object: Handle, count: c_uint, flags: c_uint):
    machine.lookup(graph).user_objects.append(machine.lookup(user_object))
    if flags & _MOVE_REFERENCE:
        machine.forget(user_object)
