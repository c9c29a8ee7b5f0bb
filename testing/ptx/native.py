"""Build and load the interpreter's C++ core, and mirror the structs of core/program.h."""

import ctypes
import fcntl
import functools
import hashlib
import re
import subprocess
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int32, c_int64, c_uint64, c_void_p
from pathlib import Path

from .nvrtc import CACHE_DIRECTORY

_SOURCES = Path(__file__).with_name("core")
_COMMAND = [
    *("g++", "-std=c++20", "-O3", "-march=native", "-shared", "-fPIC", "-fno-strict-aliasing"),
    *("-fno-math-errno", "-fno-trapping-math", "-fno-semantic-interposition", "-Wno-psabi"),
]


def _fields(kind, names: str) -> list:
    return [(name, kind) for name in names.split()]


class Region(ctypes.Structure):
    _fields_ = _fields(c_uint64, "start end data written bytes_read")


class Layout(ctypes.Structure):
    _fields_ = (("room", c_void_p), ("bytes", c_int64))


FindRegion = CFUNCTYPE(c_bool, c_uint64, c_int32, POINTER(Region))
TakeAccesses = CFUNCTYPE(None, c_void_p, c_int64)
Report = CFUNCTYPE(None, c_char_p, c_int32)


class Launch(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "blocks instructions operands parameters"),
        ("layouts", Layout * 4),
        ("find_region", FindRegion),
        ("take_accesses", TakeAccesses),
        ("max_instructions", c_int64),
        *_fields(c_int32 * 3, "grid block"),
        *_fields(c_int32, "block_count slots narrowest_shared_store truncate_mma_bits"),
        ("is_backward", c_bool),
    )


@functools.cache
def core() -> ctypes.CDLL:
    features = re.findall(r"(?m)^(?:flags|Features).*", Path("/proc/cpuinfo").read_text())[:1]
    texts = [path.read_text() for path in sorted(_SOURCES.iterdir())]
    key = hashlib.sha256(repr([texts, _COMMAND, features]).encode()).hexdigest()
    path = CACHE_DIRECTORY / f"interpreter-{key}.so"
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            draft = path.with_suffix(".draft")
            subprocess.run([*_COMMAND, _SOURCES / "scheduler.cpp", "-o", draft], check=True)
            draft.rename(path)
    library = ctypes.CDLL(str(path))
    library.find_operation.restype = c_void_p
    library.run.restype = None
    return library


@functools.cache
def operation(name: str) -> int | None:
    return core().find_operation(name.encode())
