"""Native libraries, and a flag that their threads can set without the GIL."""

import ctypes
import platform
import sys
import weakref
from ctypes import c_void_p
from pathlib import Path

from .cgroups import read_or_empty

if sys.platform == "win32":
    from . import win32

CUDA_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

# Room for a sem_t on any processor.
_SEMAPHORE_BYTES = 64
_WAIT_FOREVER = -1


def c_library_version() -> str:
    """What a compiled library needs of the system. Only Linux's differs between machines."""
    return " ".join(platform.libc_ver()) if sys.platform == "linux" else sys.platform


def is_wsl() -> bool:
    return sys.platform == "linux" and "microsoft" in platform.release().lower()


def nvidia_driver_release() -> str:
    """Windows and WSL have no such file, and give an empty text."""
    return read_or_empty(Path("/sys/module/nvidia/version")).strip()


def preloaded_symbols() -> ctypes.CDLL | None:
    """The symbols that take precedence over every library's own. Windows has none."""
    return None if sys.platform == "win32" else ctypes.CDLL(None)


class NativeFlag:
    """C code sets it by calling `setter(handle)`. Only CUDA needs one, so macOS has none."""

    if sys.platform == "win32":

        def __init__(self) -> None:
            stays_set = True
            self.handle = c_void_p(win32.kernel32.CreateEventW(None, stays_set, False, None))
            if not self.handle:
                raise win32.last_error()
            self.setter = win32.kernel32.SetEvent
            weakref.finalize(self, win32.kernel32.CloseHandle, self.handle).atexit = False

        def is_set(self) -> bool:
            return not win32.kernel32.WaitForSingleObject(self.handle, 0)

        def wait(self) -> None:
            win32.kernel32.WaitForSingleObject(self.handle, _WAIT_FOREVER)

    else:

        def __init__(self) -> None:
            self._libc = ctypes.CDLL(None)
            self._libc.malloc.restype = c_void_p
            # Not Python's memory, since it may be set while the interpreter shuts down.
            self.handle = c_void_p(self._libc.malloc(_SEMAPHORE_BYTES))
            self._libc.sem_init(self.handle, 0, 0)
            self.setter = self._libc.sem_post
            weakref.finalize(self, self._libc.free, self.handle).atexit = False

        def is_set(self) -> bool:
            posts = ctypes.c_int()
            self._libc.sem_getvalue(self.handle, ctypes.byref(posts))
            return posts.value > 0

        def wait(self) -> None:
            while self._libc.sem_wait(self.handle):
                pass  # A signal ended the wait.
            self._libc.sem_post(self.handle)
