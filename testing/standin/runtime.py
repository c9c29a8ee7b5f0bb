"""The CUDA runtime's functions."""

import functools
import re
import struct
import subprocess
import tempfile
from collections import defaultdict
from ctypes import POINTER, c_float, c_int, c_size_t, c_uint, memmove
from pathlib import Path

import numpy as np

from .errors import Refusal, Status
from .hooks import Api
from .machine import ARCH, CAPACITY, NAME, host_bytes, machine
from .streams import Capture, CaptureMode, Event, Graph, Stream

# The two that spell out an error stay NVIDIA's.
NAMES = r"cuda(?!GetErrorName|GetErrorString)[A-Z]"
VERSION = 13000
MULTIPROCESSORS = 2
L2_BYTES = 4096
SHARED_BYTES = 227 << 10
Handle = c_size_t
OutInt = POINTER(c_int)
OutHandle = POINTER(c_size_t)

_NON_BLOCKING = 1
_ATTRIBUTES = {1: 1024, 10: 32, 16: MULTIPROCESSORS, 36: 1, 75: ARCH // 10, 76: ARCH % 10}
# cudaMemcpyKind: whether the source and the target are on a device. Kind 4 lets CUDA tell.
_DIRECTIONS = [(False, False), (False, True), (True, False), (True, True)]

_without_context = Api()
_with_context = Api()


def api():
    """One copy of the runtime. Each remembers the device that a thread last set through it."""
    chosen = defaultdict(int)
    functions = Api(_without_context)

    @functions
    def cudaSetDevice(index: c_int):
        machine.select(machine.gpu(index))
        chosen[machine.thread] = index

    @functions
    def cudaGetDevice(index: OutInt):
        current = machine.thread.contexts[-1]
        index[0] = current.index if current else chosen[machine.thread]

    def making_a_context(function):
        @functools.wraps(function)
        def call(*arguments):
            if machine.thread.contexts[-1] is None:
                machine.select(machine.gpu(chosen[machine.thread]))
            return function(*arguments)

        return call

    return functions | {name: making_a_context(f) for name, f in _with_context.items()}


# Devices

_without_context.answer(0, "cudaGetLastError", "cudaPeekAtLastError")


@_without_context
def cudaGetDeviceCount(count: OutInt):
    count[0] = len(machine.gpus)


@_without_context
def cudaDriverGetVersion(version: OutInt):
    version[0] = VERSION


_without_context["cudaRuntimeGetVersion"] = cudaDriverGetVersion


@_without_context
def cudaDeviceGetAttribute(value: OutInt, attribute: c_int):
    value[0] = _ATTRIBUTES.get(attribute, 0)


@_without_context
def cudaGetDeviceProperties(properties: Handle, index: c_int):
    machine.gpu(index)
    memmove(properties, _properties(), len(_properties()))


@functools.cache
def _properties():
    """The compiler lays the struct out, from NVIDIA's own header."""
    from cuda.pathfinder import find_nvidia_header_directory

    # The wheels leave out files that the header includes, so only the declaration is taken.
    header = Path(find_nvidia_header_directory("cudart"), "driver_types.h").read_text()
    fields = re.search(r"struct \w+ cudaDeviceProp\s*(\{.*?\n\});", header, re.DOTALL)[1]
    program = f"""#include <stdio.h>
        typedef struct {{ char bytes[16]; }} cudaUUID_t;
        struct cudaDeviceProp {fields};
        struct cudaDeviceProp all = {{
          .name = "{NAME}", .major = {ARCH // 10}, .minor = {ARCH % 10}, .warpSize = 32,
          .multiProcessorCount = {MULTIPROCESSORS}, .l2CacheSize = {L2_BYTES},
          .totalGlobalMem = {CAPACITY}, .memoryBusWidth = 8, .maxThreadsPerBlock = 1024,
          .sharedMemPerBlockOptin = {SHARED_BYTES}}};
        int main() {{ fwrite(&all, sizeof all, 1, stdout); }}"""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "properties")
        subprocess.run(["gcc", "-o", path, "-xc", "-"], input=program.encode(), check=True)
        return subprocess.check_output([path])


@_with_context
def cudaDeviceSynchronize():
    gpu = machine.current_gpu()
    for stream in gpu.streams:
        if stream.capture:
            stream.capture.spoil("a wait for the whole device")
    gpu.drain()


# Memory


@_with_context
def cudaMemGetInfo(free: OutHandle, total: OutHandle):
    free[0] = CAPACITY - machine.current_gpu().heap.used
    total[0] = CAPACITY


@_with_context
def cudaMalloc(address: OutHandle, nbytes: c_size_t):
    machine.check_safe("an allocation")
    gpu = machine.current_gpu()
    if gpu.heap.used + nbytes > CAPACITY:
        return Status.OUT_OF_MEMORY
    address[0] = gpu.allocate(nbytes) if nbytes else 0


@_with_context
def cudaFree(address: Handle):
    if address:
        machine.check_safe("freeing memory")
        machine.owner_of(address).free(address)


@_with_context
def cudaHostAlloc(address: OutHandle, nbytes: c_size_t):
    machine.check_safe("an allocation")
    address[0] = machine.pinned.allocate(nbytes)


@_with_context
def cudaFreeHost(address: Handle):
    machine.check_safe("freeing memory")
    for gpu in machine.gpus:
        gpu.drain()
    machine.pinned.free(address)


@_with_context
def cudaHostRegister(address: Handle, nbytes: c_size_t):
    machine.check_safe("pinning memory")
    gpu = machine.current_gpu()
    memory = host_bytes(address, nbytes)
    if nbytes > min(machine.pinnable_bytes - gpu.heap.mapped_bytes, machine.largest_registration):
        return Status.OUT_OF_MEMORY
    gpu.heap.map(gpu.kernel_memory.map_host(memory), memory)


@_with_context
def cudaHostUnregister(address: Handle):
    machine.check_safe("unpinning memory")
    (gpu,) = (gpu for gpu in machine.gpus if address in gpu.heap.mapped)
    gpu.free(gpu.heap.mapped[address])
    del gpu.heap.mapped[address]


@_with_context
def cudaPointerGetAttributes(attributes: Handle, address: Handle):
    address = next(
        (g.heap.mapped[address] for g in machine.gpus if address in g.heap.mapped), address
    )
    gpu = machine.owner_of(address)
    kind = 2 if gpu else int(machine.pinned.holds(address))
    memmove(attributes, struct.pack("iiQQ", kind, gpu.index if gpu else 0, address, 0), 24)


@_with_context
def cudaMemsetAsync(address: Handle, value: c_int, nbytes: c_size_t, handle: Handle):
    stream = machine.stream(handle)
    if nbytes:
        stream.enqueue(lambda: stream.gpu.heap.view(address, nbytes).fill(value & 0xFF))


@_with_context
def cudaMemcpyAsync(target: Handle, source: Handle, nbytes: c_size_t, kind: c_int, handle: Handle):
    if not nbytes:
        return
    stream = machine.stream(handle)
    sender = machine.owner_of(source)
    receiver = machine.owner_of(target)
    if _DIRECTIONS[kind : kind + 1] not in ([], [(bool(sender), bool(receiver))]):
        raise Refusal(Status.INVALID_VALUE, "a copy whose ends are not where its kind says")
    given = None if sender else host_bytes(source, nbytes).copy()
    is_pinned = machine.pinned.holds(source)

    def copy():
        data = sender.heap.view(source, nbytes) if sender else given
        if is_pinned and not np.array_equal(data := machine.pinned.view(source, nbytes), given):
            machine.complaints.append("a pinned buffer was refilled before its copy ran")
        (receiver.heap.view if receiver else host_bytes)(target, nbytes)[:] = data

    stream.enqueue(copy)
    if not (receiver or machine.pinned.holds(target)):
        stream.synchronize()


@_with_context
def cudaMemcpy(target: Handle, source: Handle, nbytes: c_size_t, kind: c_int):
    cudaMemcpyAsync(target, source, nbytes, kind, 0)
    cudaStreamSynchronize(0)


# Streams and events


@_with_context
def cudaDeviceGetStreamPriorityRange(least: OutInt, greatest: OutInt):
    least[0] = 0
    greatest[0] = -3


@_with_context
def cudaStreamCreateWithFlags(handle: OutHandle, flags: c_uint):
    gpu = machine.current_gpu()
    gpu.streams.append(Stream(gpu, is_blocking=not flags & _NON_BLOCKING))
    handle[0] = machine.register(gpu.streams[-1])


@_with_context
def cudaStreamDestroy(handle: Handle):
    """Its work stays queued, for whoever holds an event on it or waits for the device."""
    stream = machine.lookup(handle)
    machine.forget(handle)
    if not stream.pending:
        stream.gpu.streams.remove(stream)


@_with_context
def cudaStreamGetFlags(handle: Handle, flags: OutInt):
    flags[0] = 0 if machine.stream(handle).is_blocking else _NON_BLOCKING


@_with_context
def cudaStreamSynchronize(handle: Handle):
    machine.check_safe("a wait for a stream")
    machine.stream(handle).synchronize()


@_with_context
def cudaEventCreate(handle: OutHandle):
    handle[0] = machine.register(Event(machine.current_gpu()))


@_with_context
def cudaEventRecord(event: Handle, stream: Handle):
    machine.lookup(event).record(machine.stream(stream))


@_with_context
def cudaEventSynchronize(event: Handle):
    machine.check_safe("a wait for an event")
    machine.lookup(event).synchronize()


@_with_context
def cudaStreamWaitEvent(stream: Handle, event: Handle):
    machine.lookup(event).hold_back(machine.stream(stream))


@_with_context
def cudaEventElapsedTime(milliseconds: POINTER(c_float)):
    """Everything takes a second, which nobody could take for a GPU's figure."""
    milliseconds[0] = 1000


@_with_context
def cudaEventDestroy(handle: Handle):
    machine.forget(handle)


# Graphs


@_without_context
def cudaThreadExchangeStreamCaptureMode(mode: OutInt):
    thread = machine.thread
    mode[0], thread.capture_mode = thread.capture_mode, CaptureMode(mode[0])


@_with_context
def cudaStreamBeginCapture(handle: Handle, mode: c_int):
    stream = machine.stream(handle)
    if stream is stream.gpu.legacy_stream or stream.capture:
        raise Refusal(Status.CAPTURE_UNSUPPORTED, "a capture of a legacy or captured stream")
    graph = Graph()
    stream.capture = Capture(CaptureMode(mode), machine.thread, graph, machine.register(graph))


@_with_context
def cudaStreamEndCapture(handle: Handle, graph: OutHandle):
    capture = machine.stream(handle).capture
    for stream in (s for gpu in machine.gpus for s in gpu.streams if s.capture is capture):
        stream.capture = None
    capture.nodes = None
    if capture.is_spoiled:
        machine.forget(capture.handle)
        return Status.CAPTURE_INVALIDATED
    graph[0] = capture.handle


@_with_context
def cudaStreamIsCapturing(handle: Handle, status: OutInt):
    stream = machine.stream(handle)
    if any(rival.capture for rival in stream.rivals()):
        return Status.CAPTURE_IMPLICIT
    status[0] = 1 + stream.capture.is_spoiled if stream.capture else 0


@_with_context
def cudaStreamGetCaptureInfo(handle: Handle, status: OutInt, identity: OutHandle):
    if identity and (capture := machine.stream(handle).capture):
        identity[0] = capture.handle
    return cudaStreamIsCapturing(handle, status)


@_with_context
def cudaGraphGetNodes(graph: Handle, nodes: Handle, count: OutHandle):
    count[0] = len(machine.lookup(graph))


@_with_context
def cudaGraphInstantiate(executable: OutHandle, graph: Handle):
    executable[0] = machine.register(machine.lookup(graph))


@_with_context
def cudaGraphLaunch(executable: Handle, stream: Handle):
    graph = machine.lookup(executable)
    for node in graph:
        machine.stream(stream).enqueue(node)
    machine.stream(stream).enqueue(lambda: graph)


# These differ only in arguments that do not matter here. Asking whether work is done does it.
_with_context.update(
    cudaMallocHost=cudaHostAlloc,
    cudaStreamCreateWithPriority=cudaStreamCreateWithFlags,
    cudaStreamQuery=cudaStreamSynchronize,
    cudaEventCreateWithFlags=cudaEventCreate,
    cudaEventRecordWithFlags=cudaEventRecord,
    cudaEventQuery=cudaEventSynchronize,
    cudaGraphInstantiateWithFlags=cudaGraphInstantiate,
    cudaGraphDestroy=cudaEventDestroy,
    cudaGraphExecDestroy=cudaEventDestroy,
)
