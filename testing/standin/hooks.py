"""Make a library's C functions jump to Python functions, whose annotations are their C types."""

import atexit
import ctypes
import inspect
import mmap
import re
import subprocess
import tempfile
import traceback
from pathlib import Path

from .errors import Refusal, Status
from .machine import machine

# x86-64: jump to the address in the next eight bytes; and return 0.
_JUMP = b"\xff\x25\0\0\0\0"
_SUCCEED = b"\x31\xc0\xc3"
_ANY_ACCESS = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC

redirected = {}
_folder = tempfile.TemporaryDirectory(prefix="standin-")


class Api(dict):
    """Functions by their C names. They return a status, or None for success."""

    def __call__(self, function):
        self[function.__name__] = function
        return function

    def answer(self, status, *names):
        self.update(dict.fromkeys(names, lambda: status))


def redirect(path, api, refused="$^"):
    """Other functions whose names match `refused` complain, so that no gap goes unseen."""
    # A handle points to the loader's record of a library, which starts with its base address.
    base = ctypes.c_size_t.from_address(ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)._handle).value
    for name, offset in _functions_of(path).items():
        if name in api or re.match(refused, name):
            callback = redirected[base + offset] = _callback(api.get(name) or _missing(name))
            _overwrite(base + offset, _JUMP + bytes(ctypes.cast(callback, ctypes.c_void_p)))


def make_library(name, api):
    """Load a new library with these functions, which a later dlopen of `name` will find."""
    source = "".join(f"void {function}(void) {{}}\n" for function in api)
    path = Path(_folder.name, name)
    options = ["-shared", "-fPIC", "-fpatchable-function-entry=16", f"-Wl,-soname,{name}"]
    subprocess.run(["gcc", *options, "-o", path, "-xc", "-"], input=source.encode(), check=True)
    redirect(path, api)
    return path


def _functions_of(path):
    tables = (["nm", "--defined-only", *which, path] for which in ([], ["--dynamic"]))
    text = "".join(subprocess.run(nm, capture_output=True, text=True).stdout for nm in tables)
    return {name: int(at, 16) for at, name in re.findall(r"(?m)^(\w+) [tT] (\w+)(?:@.*)?$", text)}


def _missing(name):
    def refuse():
        raise Refusal(Status.NOT_SUPPORTED, f"the stand-in has no {name}")

    return refuse


def _callback(function):
    def guarded(*arguments):
        try:
            with machine.locked():
                return function(*arguments) or 0
        except Refusal as refusal:
            machine.complaints.append(str(refusal))
            return refusal.status
        except Exception:  # A kernel's fault, which no exception could carry through C.
            machine.complaints.append(traceback.format_exc())
            return Status.LAUNCH_FAILED

    types = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
    return ctypes.CFUNCTYPE(ctypes.c_size_t, *types)(guarded)


def _overwrite(address, code):
    page = address - address % mmap.PAGESIZE
    size = ctypes.c_size_t(address + len(code) - page)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), size, _ANY_ACCESS) == 0
    ctypes.memmove(address, code, len(code))


@atexit.register
def _detach():
    """Destructors go on calling CUDA after Python has gone."""
    for address in redirected:
        _overwrite(address, _SUCCEED)
