"""The calls into Windows that Python does not offer. The names are Windows' own."""

import ctypes
import errno
import os
import struct
import sys
import time
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import TypeVar

assert sys.platform == "win32"

import msvcrt  # noqa: E402

GENERIC_READ = 0x80000000
GENERIC_WRITE = 0x40000000
DELETE = 0x10000
FILE_SHARE_READ = 1
FILE_SHARE_WRITE = 2
FILE_SHARE_DELETE = 4
OPEN_EXISTING = 3
OPEN_ALWAYS = 4
FILE_FLAG_OPEN_REPARSE_POINT = 0x200000

_INVALID_HANDLE_VALUE = c_void_p(-1).value
_ERROR_ACCESS_DENIED = 5
_ERROR_SHARING_VIOLATION = 32
_ERROR_HANDLE_EOF = 38
_MOVEFILE_REPLACE_EXISTING = 1
_MOVEFILE_WRITE_THROUGH = 8
_ENABLE_VIRTUAL_TERMINAL_PROCESSING = 4
_RELATION_PROCESSOR_CORE = 0
_MEM_RESERVE_AND_COMMIT = 0x3000
_PAGE_READWRITE = 4
_PAGE_EXECUTE_READ = 0x20

# Virus scanners and indexers open a new file for a moment.
_TRIES = 10
_SECONDS_BETWEEN_TRIES = 0.1

# void cpuid(leaf, subleaf, uint32_t registers[4]). Windows has no call that tells of AVX-VNNI.
_CPUID_CODE = bytes.fromhex(
    "53"  # push rbx
    "89c8"  # mov eax, ecx
    "89d1"  # mov ecx, edx
    "0fa2"  # cpuid
    "418900"  # mov [r8], eax
    "41895804"  # mov [r8 + 4], ebx
    "41894808"  # mov [r8 + 8], ecx
    "4189500c"  # mov [r8 + 12], edx
    "5b"  # pop rbx
    "c3"  # ret
)

_Result = TypeVar("_Result")

kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
kernel32.CreateFileW.restype = c_void_p
kernel32.CreateEventW.restype = c_void_p
kernel32.VirtualAlloc.restype = c_void_p
kernel32.GetEnabledXStateFeatures.restype = c_uint64


class _Overlapped(ctypes.Structure):
    _fields_ = (("internal", c_size_t * 2), ("offset", c_uint64), ("event", c_void_p))


def last_error() -> OSError:
    return ctypes.WinError(ctypes.get_last_error())


def _handle_of(fd: int) -> c_void_p:
    return c_void_p(msvcrt.get_osfhandle(fd))


def open_file(path: Path, access: int, sharing: int, creation: int, flags: int = 0) -> int:
    """A descriptor. `sharing` is what other programs may do to the file while it is open."""
    handle = kernel32.CreateFileW(str(path), c_uint32(access), sharing, None, creation, flags, None)
    if handle == _INVALID_HANDLE_VALUE:
        raise last_error()
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def move_file(source: Path, target: Path) -> None:
    flags = _MOVEFILE_REPLACE_EXISTING | _MOVEFILE_WRITE_THROUGH
    if not kernel32.MoveFileExW(str(source), str(target), flags):
        raise last_error()


def when_free(action: Callable[[], _Result], is_denied_while_open: bool = False) -> _Result:
    """Try for a second, while another program has the file open, and then say so."""
    for _ in range(_TRIES):
        try:
            return action()
        except OSError as error:
            if error.winerror == _ERROR_SHARING_VIOLATION:
                cause = "it is open in another program; close that, and try again"
            elif error.winerror == _ERROR_ACCESS_DENIED and is_denied_while_open:
                cause = "it is open in another program, or is read-only"
            else:
                raise
        time.sleep(_SECONDS_BETWEEN_TRIES)
    raise OSError(errno.EBUSY, cause)


def read_file(fd: int, out: memoryview, offset: int) -> int:
    start = ctypes.c_char.from_buffer(out)
    count = c_uint32()
    position = _Overlapped(offset=offset)
    succeeded = kernel32.ReadFile(
        _handle_of(fd), byref(start), out.nbytes, byref(count), byref(position)
    )
    if not succeeded and ctypes.get_last_error() != _ERROR_HANDLE_EOF:
        raise last_error()
    return count.value


def pipe_is_ready(fd: int) -> bool:
    """Whether a read would return at once: with bytes, or because the writer has left."""
    waiting = c_uint32()
    is_open = kernel32.PeekNamedPipe(_handle_of(fd), None, 0, None, byref(waiting), None)
    return not is_open or waiting.value > 0


def creator_of_pipe(fd: int) -> int | None:
    pid = c_uint32()
    return pid.value if kernel32.GetNamedPipeServerProcessId(_handle_of(fd), byref(pid)) else None


def is_console(fd: int) -> bool:
    return bool(kernel32.GetConsoleMode(_handle_of(fd), byref(c_uint32())))


def enable_escape_codes(fd: int) -> None:
    mode = c_uint32()
    if kernel32.GetConsoleMode(_handle_of(fd), byref(mode)):
        kernel32.SetConsoleMode(_handle_of(fd), mode.value | _ENABLE_VIRTUAL_TERMINAL_PROCESSING)


def processor_cores() -> Iterator[tuple[int, set[int]]]:
    """Each core's efficiency class, which is higher for a faster one, and its CPUs."""
    nbytes = c_uint32()
    kernel32.GetLogicalProcessorInformationEx(_RELATION_PROCESSOR_CORE, None, byref(nbytes))
    table = ctypes.create_string_buffer(nbytes.value)
    if not kernel32.GetLogicalProcessorInformationEx(
        _RELATION_PROCESSOR_CORE, table, byref(nbytes)
    ):
        raise last_error()
    offset = 0
    while offset < nbytes.value:
        # SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX. A core's CPUs are all in one group of 64.
        size, efficiency_class, mask, group = struct.unpack_from("<4xIxB22xQH", table, offset)
        yield efficiency_class, {64 * group + bit for bit in range(64) if mask >> bit & 1}
        offset += size


@cache
def _cpuid_function() -> Callable[[int, int, object], None]:
    nbytes = c_size_t(len(_CPUID_CODE))
    address = kernel32.VirtualAlloc(None, nbytes, _MEM_RESERVE_AND_COMMIT, _PAGE_READWRITE)
    if not address:
        raise last_error()
    ctypes.memmove(address, _CPUID_CODE, nbytes.value)
    if not kernel32.VirtualProtect(
        c_void_p(address), nbytes, _PAGE_EXECUTE_READ, byref(c_uint32())
    ):
        raise last_error()
    return ctypes.CFUNCTYPE(None, c_uint32, c_uint32, c_void_p)(address)


def cpuid(leaf: int, subleaf: int) -> dict[str, int]:
    registers = (c_uint32 * 4)()
    _cpuid_function()(leaf, subleaf, registers)
    return dict(zip(("eax", "ebx", "ecx", "edx"), registers, strict=True))
