"""What qpack needs from the caller's array library: NumPy, CuPy or torch."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.base.errors import UsageError

# An array of NumPy, CuPy or torch. CuPy has no types, and the three share no base class.
Array: TypeAlias = Any


def is_torch(value: object) -> bool:
    """Whether `value` is a torch tensor or dtype. Never imports torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor | torch.dtype)


def dtype_name(dtype: object) -> str:
    try:
        return name_of(dtype)
    except (TypeError, ValueError):
        raise UsageError(f"{dtype!r} is not a dtype") from None


# Cached, because str(dtype) in NumPy takes longer than a small matmul on a GPU.
@lru_cache(maxsize=64, typed=True)
def name_of(dtype: Any) -> str:
    if is_torch(dtype) or (isinstance(dtype, str) and dtype == "bfloat16"):
        return str(dtype).removeprefix("torch.")
    return str(np.dtype(dtype))


def describe(value: object) -> str:
    kind = type(value)
    where = f" on {value.device}" if hasattr(value, "device") else ""
    return f"a {kind.__module__.partition('.')[0]}.{kind.__name__}{where}"


class Arrays(ABC):
    """Operations on the arrays of one library (NumPy, CuPy or torch) on one device."""

    description: str

    @abstractmethod
    def holds(self, value: object) -> bool: ...

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    @abstractmethod
    def from_numpy(self, array: NDArray[np.generic], dtype: str) -> Array: ...

    @abstractmethod
    def to_float32(self, array: Array) -> NDArray[np.float32]: ...

    @abstractmethod
    def address(self, array: Array) -> int:
        """The address of the array's data, or 0 if it is not contiguous."""

    def view(self, address: int, nbytes: int, owner: object) -> Array:
        """Wrap device memory, without a copy, in a uint8 array that keeps `owner` alive."""
        raise NotImplementedError

    def assign(self, target: Array, source: Array) -> None:
        target[...] = source

    def stream(self) -> int:
        """The CUDA stream that the library is queueing work on."""
        return 0

    def temporary(self, shape: tuple[int, ...], dtype: str) -> Array:
        """An array that is needed only by the work that is being queued now."""
        return self.empty(shape, dtype)

    def scratch(self, nbytes: int) -> Array:
        """Like `temporary`, for large buffers. It may reuse the memory of the previous call."""
        return self.empty((nbytes,), "uint8")


# Returns the Arrays of the library that an array or a dtype belongs to.
ArraysFor: TypeAlias = Callable[[object], Arrays]


class NumpyArrays(Arrays):
    description = "a NumPy array"

    def holds(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return np.empty(shape, numpy_dtype(dtype))

    def from_numpy(self, array: NDArray[np.generic], dtype: str) -> Array:
        return array.astype(numpy_dtype(dtype), copy=False)

    def to_float32(self, array: Array) -> NDArray[np.float32]:
        return np.asarray(array, np.float32)

    def address(self, array: Array) -> int:
        return int(array.__array_interface__["data"][0]) if array.flags.c_contiguous else 0


@lru_cache
def numpy_dtype(name: str) -> np.dtype[np.generic]:
    try:
        return np.dtype(name)
    except TypeError:
        raise UsageError(f"{name} needs torch's dtype, or `import ml_dtypes` first") from None


class TorchArrays(Arrays):
    """torch tensors. Its allocator handles streams and graphs, so temporaries need no care."""

    def __init__(self, device: str) -> None:
        self._torch = sys.modules["torch"]
        self._device = self._torch.device(device)
        self.description = f"a torch tensor on {device}"

    def holds(self, value: object) -> bool:
        return (
            isinstance(value, self._torch.Tensor)
            and value.device == self._device
            and value.layout == self._torch.strided
        )

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self._torch.empty(shape, dtype=getattr(self._torch, dtype), device=self._device)

    def from_numpy(self, array: NDArray[np.generic], dtype: str) -> Array:
        return self._torch.from_numpy(array).to(self._device, getattr(self._torch, dtype))

    def to_float32(self, array: Array) -> NDArray[np.float32]:
        floats: NDArray[np.float32] = array.float().numpy(force=True)
        return floats

    def address(self, array: Array) -> int:
        return int(array.data_ptr()) if array.is_contiguous() else 0

    def view(self, address: int, nbytes: int, owner: object) -> Array:
        if not nbytes:
            return self.empty((0,), "uint8")
        interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        memory = SimpleNamespace(__cuda_array_interface__=interface, owner=owner)
        return self._torch.as_tensor(memory, device=self._device)

    def assign(self, target: Array, source: Array) -> None:
        target.detach().copy_(source.detach())

    def stream(self) -> int:
        # torch's compiled code calls this too. `current_stream` takes longer than a small matmul.
        index = self._device.index
        return 0 if index is None else int(self._torch._C._cuda_getCurrentRawStream(index))
