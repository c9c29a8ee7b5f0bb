"""Keeps the memory that a CUDA graph uses for as long as the graph can be replayed."""

import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_uint64, c_void_p

from qpack.format_spec.base.errors import DeviceError
from qpack.loaders.core.arrays import Array
from qpack.system.native import NativeFlag
from .device import Allocation
from .libraries import driver_library

_NO_DESTRUCTOR_SYNC = 1
_MOVE_REFERENCE = 1


class Graph:
    """A graph that has captured calls of qpack's.

    It owns a CUDA user object, whose destructor runs once the graph and its executables are
    destroyed and their launches have ended. That destructor only sets a flag: a Python function
    would make CUDA's own thread wait for the GIL.
    """

    def __init__(self, handle: c_void_p) -> None:
        self.weight_addresses: set[int] = set()
        self.scratch_by_stream: dict[int, Array] = {}
        self.kept: list[object] = []
        self.destroyed = NativeFlag()
        user_object = c_void_p()
        destructor = (self.destroyed.handle, self.destroyed.setter)
        _call("cuUserObjectCreate", byref(user_object), *destructor, 1, _NO_DESTRUCTOR_SYNC)
        _call("cuGraphRetainUserObject", handle, user_object, 1, _MOVE_REFERENCE)

    def release_memory(self) -> None:
        self.scratch_by_stream.clear()
        self.kept.clear()


class Graphs:
    """One GPU's graphs. Finalizers call this from any thread, so it takes no lock."""

    def __init__(self) -> None:
        self._by_capture_id: dict[int, Graph] = {}

    def captured_on(self, stream: int) -> Graph:
        """The graph that this stream is capturing."""
        status = c_int()
        capture_id = c_uint64()
        handle = c_void_p()
        results = (byref(status), byref(capture_id), byref(handle))
        _call("cuStreamGetCaptureInfo_v2", c_void_p(stream), *results, None, None)
        if capture_id.value not in self._by_capture_id:
            self.forget_destroyed()
            self._by_capture_id[capture_id.value] = Graph(handle)
        return self._by_capture_id[capture_id.value]

    def forget_destroyed(self) -> None:
        for capture_id, graph in self._by_capture_id.copy().items():
            if graph.destroyed.is_set():
                graph.release_memory()
                self._by_capture_id.pop(capture_id, None)

    def free_after_readers(self, weights: Sequence[range], free: Callable[[], None]) -> None:
        """Call `free` once no graph reads these addresses: at once, or from another thread."""
        self.forget_destroyed()
        readers = [
            graph
            for graph in self._by_capture_id.copy().values()
            if any(address in span for address in graph.weight_addresses.copy() for span in weights)
        ]
        if not readers:
            return free()
        # It is freed when the last of the readers lets go of it.
        memory = Allocation(0, free)
        for graph in readers:
            graph.kept.append(memory)
        threading.Thread(target=_release_when_destroyed, args=[readers], daemon=True).start()


def _release_when_destroyed(graphs: Sequence[Graph]) -> None:
    for graph in graphs:
        graph.destroyed.wait()
        graph.release_memory()


def _call(function: str, *arguments: object) -> None:
    if status := getattr(driver_library(), function)(*arguments):
        raise DeviceError(f"CUDA's {function} failed with status {status} during a graph's capture")
