"""Compile CUDA source with NVRTC the way CuPy does. Needs neither a GPU nor a driver."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import json
import os
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

CUPY_OPTIONS = ("-ftz=true", "--std=c++17", "--device-as-default-execution-space")
CACHE_DIRECTORY = Path(__file__).resolve().parents[2] / ".cache" / "nvrtc"

_loading = threading.Lock()


class CompileError(Exception):
    """NVRTC refused the source. The message is its log."""


@dataclass(frozen=True)
class Compiled:
    ptx: str
    cubin: bytes
    log: str


def compile_cuda(source: str, arch: int) -> Compiled:
    """Compile to machine code for sm_<arch>. The log has ptxas's registers and spills."""
    return _compile_cached(source, _machine_code_options(arch))


def _machine_code_options(arch: int) -> tuple[str, ...]:
    # A hit in the driver's own cache would skip ptxas, and its report with it.
    return (*CUPY_OPTIONS, f"--gpu-architecture=sm_{arch}", "--ptxas-options=-v", "--no-cache")


def compile_ptx(source: str, arch: int) -> str:
    """The PTX of an earlier compile_cuda, or else a compilation that skips ptxas and its checks."""
    if _cache_path(source, _machine_code_options(arch)).exists():
        return compile_cuda(source, arch).ptx
    return _compile_cached(source, (*CUPY_OPTIONS, f"--gpu-architecture=compute_{arch}")).ptx


def is_installed() -> bool:
    try:
        _library_path()
    except ImportError:
        return False
    return True


def _cache_path(source: str, options: tuple[str, ...]) -> Path:
    key = hashlib.sha256(json.dumps([source, options, _version()]).encode()).hexdigest()
    return CACHE_DIRECTORY / key


def _compile_cached(source: str, options: tuple[str, ...]) -> Compiled:
    path = _cache_path(source, options)
    with contextlib.suppress(FileNotFoundError):
        text, _, cubin = path.read_bytes().partition(b"\n")
        return Compiled(cubin=cubin, **json.loads(text))

    compiled = _compile(source, options)
    text = json.dumps({"ptx": compiled.ptx, "log": compiled.log}).encode()
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=CACHE_DIRECTORY, delete=False) as draft:
        draft.write(text + b"\n" + compiled.cubin)
    os.replace(draft.name, path)
    return compiled


def _compile(source: str, options: tuple[str, ...]) -> Compiled:
    program = ctypes.c_void_p()
    _call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        flags = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        failed = _library().nvrtcCompileProgram(program, len(options), flags)
        log = _output(program, "ProgramLog").rstrip(b"\0").decode()
        if failed:
            raise CompileError(log)
        ptx = _output(program, "PTX").rstrip(b"\0").decode()
        return Compiled(ptx, _output(program, "CUBIN"), log)
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{kind}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    if size.value:
        _call(f"nvrtcGet{kind}", program, buffer)
    return buffer.raw


def _version() -> tuple[int, int, int]:
    major = ctypes.c_int()
    minor = ctypes.c_int()
    _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    # NVRTC reports no patch level; the size of the library stands in for it.
    return major.value, minor.value, _library_path().stat().st_size


def _call(function: str, *arguments) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise RuntimeError(f"{function} failed with status {status}")


@functools.cache
def _library_path() -> Path:
    namespace = importlib.util.find_spec("nvidia")
    for directory in namespace.submodule_search_locations if namespace else ():
        path = Path(directory) / "cuda_nvrtc" / "lib" / "libnvrtc.so.12"
        if path.exists():
            return path
    raise ImportError("NVRTC 12 is missing: pip install nvidia-cuda-nvrtc-cu12")


@functools.cache
def _library() -> ctypes.CDLL:
    with _loading:
        # NVRTC opens its builtins by bare name, which works once they are in the process.
        for builtins in _library_path().parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
        return ctypes.CDLL(str(_library_path()))
