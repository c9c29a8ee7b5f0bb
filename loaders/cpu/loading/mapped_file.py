"""A file that is mapped into memory, and that any thread can read with no risk of a crash."""

import ctypes
import sys
import weakref
from ctypes import c_int, c_size_t, c_void_p
from functools import cache

import numpy as np

from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.base.errors import DamageError, os_errors
from qpack.format_spec.base.input_file import InputFile
from qpack.loaders.cpu import catalog
from qpack.loaders.cpu.engine import find_engine
from qpack.system.memory import map_file


class MappedFile:
    """`bytes` is the whole file. It stays mapped for as long as any view of it lives.

    If a page cannot be read, as when the file has been cut, all of `bytes` turns to zeros for good,
    and `has_faulted` says so.
    """

    def __init__(self, file: InputFile) -> None:
        self._handler = _fault_handler()
        with file.descriptor() as fd, os_errors(f"map {file.path} into memory"):
            try:
                # torch wants its tensors writable.
                pages = map_file(fd, file.size, must_be_writable="torch" in sys.modules)
            except ValueError:
                raise DamageError(
                    f"{file.path} changed while it was being read: it shrank"
                ) from None
        self.bytes: Bytes = np.frombuffer(pages, np.uint8)
        self._mapping = self._handler.add_mapping(self.bytes.ctypes.data, file.size)
        if not self._mapping:
            raise MemoryError
        weakref.finalize(pages, self._handler.remove_mapping, self._mapping).atexit = False

    def has_faulted(self) -> bool:
        return bool(self._handler.has_faulted(self._mapping))


class _FaultHandler:
    """The functions of mapped_files.h. They keep the GIL, which is their lock."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.add_mapping = ctypes.PYFUNCTYPE(c_void_p, c_void_p, c_size_t)(("add_mapping", library))
        self.remove_mapping = ctypes.PYFUNCTYPE(None, c_void_p)(("remove_mapping", library))
        self.has_faulted = ctypes.PYFUNCTYPE(c_int, c_void_p)(("has_faulted", library))


@cache
def _fault_handler() -> _FaultHandler:
    (library,) = find_engine().libraries([catalog.loading_source()])
    return _FaultHandler(library)
