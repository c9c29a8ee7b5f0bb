"""The stand-in's state: its devices, their memory, and what each thread has selected."""

import ctypes
import gc
import itertools
import mmap
import os
import threading
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from testing import ptx
from .errors import Refusal, Status
from .streams import CaptureMode, Stream

NAME = "the CUDA stand-in (not a GPU)"
ARCH = int(os.environ.get("STANDIN_ARCH", "90"))
CAPACITY = 16 << 30
# The handles 0 and 1 both name the current device's legacy stream.
_LEGACY_HANDLES = (0, 1)
# Beyond this, poisoning would make a huge allocation cost real memory.
_POISONED_BYTES = 32 << 20


def host_bytes(address, nbytes):
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)


class Heap:
    """Blocks of host memory by address. New ones read as NaN."""

    def __init__(self):
        self._blocks = {}
        self.peak = 0
        # The device's addresses of registered host memory, by the host's.
        self.mapped = {}

    @property
    def used(self):
        return sum(b.size for at, b in self._blocks.items() if at not in self.mapped.values())

    @property
    def mapped_bytes(self):
        return sum(self._blocks[address].size for address in self.mapped.values())

    def allocate(self, nbytes):
        block = np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), np.uint8)
        block[:_POISONED_BYTES] = 0xFF
        self._blocks[block.ctypes.data] = block
        self.peak = max(self.peak, self.used)
        return block.ctypes.data

    def map(self, address, memory):
        self._blocks[address] = memory
        self.mapped[memory.ctypes.data] = address

    def free(self, address):
        del self._blocks[address]

    def holds(self, address, nbytes=1):
        return any(at <= address <= at + b.size - nbytes for at, b in list(self._blocks.items()))

    def view(self, address, nbytes):
        for at, block in list(self._blocks.items()):
            if at <= address <= at + block.size - nbytes:
                return block[address - at :][:nbytes]
        raise ptx.Fault(f"{nbytes} bytes at {address:#x} are not in this device's memory")


class Gpu:
    """`full_waits` counts the calls that waited for all of its streams."""

    def __init__(self, index):
        self.index = index
        self.has_context = False
        self.full_waits = 0
        self.heap = Heap()
        self.kernel_memory = ptx.Memory()
        self.legacy_stream = Stream(self, is_blocking=True)
        self.streams = [self.legacy_stream]

    def allocate(self, nbytes):
        address = self.heap.allocate(nbytes)
        self.kernel_memory.map(address, nbytes)
        return address

    def free(self, address):
        self.drain()
        self.kernel_memory.release(address)
        self.heap.free(address)

    def drain(self):
        self.full_waits += 1
        for stream in list(self.streams):
            stream.drain()


@dataclass(eq=False)
class Thread:
    """The last of `contexts` is the current device, or None if the thread has not chosen one."""

    contexts: list = field(default_factory=lambda: [None])
    capture_mode: CaptureMode = CaptureMode.GLOBAL


class Machine:
    def __init__(self):
        self.gpus = [Gpu(0), Gpu(1)]
        self.pinned = Heap()
        # The most that can be registered in all, and in one call.
        self.pinnable_bytes = self.largest_registration = CAPACITY
        self.complaints = []
        self._lock = threading.RLock()
        self._objects = {}
        self._handles = itertools.count(0x1000, 0x10)
        self._threads = defaultdict(Thread)

    @contextmanager
    def locked(self):
        """torch calls CUDA with its allocator locked, so no tensor may be made or freed in here."""
        with self._lock:
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                yield
            finally:
                if was_collecting:
                    gc.enable()

    @property
    def thread(self):
        # Not threading.local, which forgets torch's own threads between two callbacks.
        return self._threads[threading.get_native_id()]

    def gpu(self, index):
        if not 0 <= index < len(self.gpus):
            raise Refusal(Status.INVALID_DEVICE, f"there is no device {index}")
        return self.gpus[index]

    def select(self, gpu):
        gpu.has_context = True
        self.thread.contexts[-1] = gpu

    def current_gpu(self):
        if (gpu := self.thread.contexts[-1]) is None:
            raise Refusal(Status.INVALID_CONTEXT, "this thread has no context")
        return gpu

    def register(self, thing):
        handle = next(self._handles)
        self._objects[handle] = thing
        return handle

    def lookup(self, handle):
        if handle not in self._objects:
            raise Refusal(Status.INVALID_HANDLE, f"the handle {handle:#x} names nothing")
        return self._objects[handle]

    def forget(self, handle):
        self.lookup(handle)
        del self._objects[handle]

    def stream(self, handle):
        if handle in _LEGACY_HANDLES:
            return self.current_gpu().legacy_stream
        return self.lookup(handle)

    def own_stream(self, handle):
        """Kernels go only to a stream of the current device."""
        if (stream := self.stream(handle)).gpu is not self.current_gpu():
            raise Refusal(Status.INVALID_HANDLE, "a launch on another device's stream")
        return stream

    def owner_of(self, address):
        return next((gpu for gpu in self.gpus if gpu.heap.holds(address)), None)

    def check_safe(self, what):
        """The rule of cudaThreadExchangeStreamCaptureMode, for calls that allocate or wait."""
        thread = self.thread
        if thread.capture_mode is CaptureMode.RELAXED:
            return
        for capture in (s.capture for gpu in self.gpus for s in gpu.streams if s.capture):
            is_own = capture.thread is thread and capture.mode is not CaptureMode.RELAXED
            if is_own or capture.mode is thread.capture_mode is CaptureMode.GLOBAL:
                capture.spoil(what)


machine = Machine()
