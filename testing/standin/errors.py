"""The statuses that CUDA gives."""

from enum import IntEnum


class Status(IntEnum):
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_CONTEXT = 201
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    LAUNCH_FAILED = 719
    NOT_SUPPORTED = 801
    CAPTURE_UNSUPPORTED = 900
    CAPTURE_INVALIDATED = 901
    CAPTURE_ISOLATION = 905
    CAPTURE_IMPLICIT = 906
    CAPTURED_EVENT = 907


class Refusal(RuntimeError):
    """The program did what CUDA forbids."""

    def __init__(self, status, complaint):
        super().__init__(complaint)
        self.status = status
