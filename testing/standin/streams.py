"""Lazy streams, and the events and captures that tie them together."""

from collections import deque
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

from .errors import Refusal, Status


class CaptureMode(IntEnum):
    GLOBAL = 0
    THREAD_LOCAL = 1
    RELAXED = 2


class Graph(list):
    """A graph's nodes. Its handles and its queued launches keep it, and it its user objects."""

    def __init__(self):
        self.user_objects = []


@dataclass(eq=False)
class Capture:
    """A graph being recorded. Its nodes replay in the order in which they came."""

    mode: CaptureMode
    thread: object
    nodes: Graph
    # The graph's handle, which no other capture has had.
    handle: int
    is_spoiled: bool = False

    def spoil(self, what, status=Status.CAPTURE_UNSUPPORTED):
        self.is_spoiled = True
        raise Refusal(status, f"{what} during a capture")


class Stream:
    """A blocking stream takes turns with its device's legacy stream."""

    def __init__(self, gpu, is_blocking):
        self.gpu = gpu
        self.is_blocking = is_blocking
        self.capture = None
        self.pending = deque()
        self._done = 0

    def enqueue(self, work):
        if self.capture:
            if self.capture.is_spoiled:
                raise Refusal(Status.CAPTURE_INVALIDATED, "work for a capture that has failed")
            self.capture.nodes.append(work)
        else:
            self._wait_for_rivals()
            self.pending.append(work)

    def marker(self):
        """A call that does the work queued so far, and no more."""
        self._wait_for_rivals()
        return partial(self._run_until, self._done + len(self.pending))

    def synchronize(self):
        if self.capture:
            self.capture.spoil("a wait for the stream")
        self.marker()()

    def drain(self):
        self._run_until(self._done + len(self.pending))

    def rivals(self):
        legacy = self.gpu.legacy_stream
        if self is legacy:
            return [other for other in self.gpu.streams if other.is_blocking and other is not self]
        return [legacy] if self.is_blocking else []

    def _wait_for_rivals(self):
        for rival in self.rivals():
            if rival.capture:
                rival.capture.spoil("use of the legacy stream", Status.CAPTURE_IMPLICIT)
            if rival.pending:
                self.pending.append(partial(rival._run_until, rival._done + len(rival.pending)))

    def _run_until(self, count):
        while self._done < count:
            self._done += 1
            try:
                self.pending.popleft()()
            except Exception:
                # Nothing runs after a fault: a copy's target may be gone by the next wait.
                self._done += len(self.pending)
                self.pending.clear()
                raise


class Event:
    def __init__(self, gpu):
        self.gpu = gpu
        self._reach = lambda: None
        self._capture = None

    def record(self, stream):
        if stream.gpu is not self.gpu:
            raise Refusal(Status.INVALID_HANDLE, "an event recorded on another device's stream")
        self._capture = stream.capture
        if not stream.capture:
            self._reach = stream.marker()

    def synchronize(self):
        if self._capture:
            self._capture.spoil("a wait for a captured event", Status.CAPTURED_EVENT)
        self._reach()

    def hold_back(self, stream):
        """Waiting for a captured event draws a stream into that capture."""
        if self._capture:
            stream.capture = self._capture
        elif stream.capture:
            stream.capture.spoil("a wait for work outside the graph", Status.CAPTURE_ISOLATION)
        else:
            stream.enqueue(self._reach)
