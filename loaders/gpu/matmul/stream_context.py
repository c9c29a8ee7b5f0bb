"""The context of one operation on the caller's stream, including its temporary arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol, Self

from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.layouts.targets import BFLOAT16_ARCH
from qpack.loaders.core.arrays import Array, Arrays, name_of
from qpack.loaders.core.dtypes import ITEM_BYTES
from qpack.loaders.gpu.runtime.device import Array2D, Device, Stream

# Kernels read activations 16 bytes at a time.
_ACTIVATION_ALIGNMENT = 16


class Temporaries(Protocol):
    """A stream, and memory that lasts for one operation on it."""

    stream: Stream

    def scratch(self, nbytes: int) -> int:
        """The address of a large buffer, which may be the one that the last call gave."""

    def small_scratch(self, nbytes: int) -> int:
        """Unlike `scratch`, this gives new memory each time."""

    def temporary(self, rows: int, cols: int, dtype: str) -> Array2D: ...


class StreamContext:
    """A context manager that selects the GPU, locks it, and checks that the model is open.

    A graph that captures its work keeps the weights at `weight_addresses` from being freed.
    """

    def __init__(
        self,
        device: Device,
        arrays: Arrays,
        check_open: Callable[[], object],
        weight_addresses: Sequence[int] = (),
    ) -> None:
        self._device = device
        self._arrays = arrays
        self._check_open = check_open
        self._weight_addresses = weight_addresses
        device.check_process()
        self.stream = Stream(device, arrays.stream())
        # Kept alive until all launches are queued; after that, stream ordering protects them.
        self._temporaries: list[Array] = []
        self._scratch = range(0)

    def __enter__(self) -> Self:
        self._device.lock.acquire()
        try:
            self._check_open()
            self._earlier = self._device.enter()
        except BaseException:
            self._device.lock.release()
            raise
        try:
            self._device.note_reads(self.stream.handle, self._weight_addresses)
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            self._device.leave(self._earlier, error, self.stream.handle)
        finally:
            self._device.lock.release()

    def in_place(self, array: Array, alignment: int = 1) -> Array2D | None:
        """A 2-D view of the array, or None unless it is contiguous and aligned."""
        address = self._arrays.address(array)
        dtype = name_of(array.dtype)
        shape = array.shape
        if not address or address % alignment or address % ITEM_BYTES[dtype]:
            return None
        cols = shape[-1] if shape else 1
        return Array2D(address, dtype, math.prod(shape) // cols, cols, cols)

    def readable(self, array: Array, alignment: int = 1) -> Array2D:
        return self.in_place(array, alignment) or self._copy_of(array)

    def any_readable(self, *arrays: Array) -> list[Array2D | None]:
        """`readable`, for arrays that may be None."""
        return [None if array is None else self.readable(array) for array in arrays]

    def activations(self, x: Array, arch: int) -> Array2D:
        """`x` as a kernel can read it, copied if needed. `arch` is what the load planned for."""
        table = self.in_place(x, _ACTIVATION_ALIGNMENT) or self._copy_of(x)
        if table.dtype == "bfloat16" and arch < BFLOAT16_ARCH:
            raise UsageError(f"bfloat16 needs sm_{BFLOAT16_ARCH}, not sm_{arch}; use float16")
        return table

    def _copy_of(self, array: Array) -> Array2D:
        copy, table = self.temporary_like(array)
        self._arrays.assign(copy, array)
        return table

    def temporary_like(self, array: Array) -> tuple[Array, Array2D]:
        return self._allocate(self._arrays.temporary, tuple(array.shape), name_of(array.dtype))

    def result(self, rows: int, cols: int, dtype: str) -> tuple[Array, Array2D]:
        return self._allocate(self._arrays.empty, (rows, cols), dtype)

    def temporary(self, rows: int, cols: int, dtype: str) -> Array2D:
        return self._allocate(self._arrays.temporary, (rows, cols), dtype)[1]

    def small_scratch(self, nbytes: int) -> int:
        return self.temporary(1, nbytes, "uint8").address

    def scratch(self, nbytes: int) -> int:
        if nbytes > len(self._scratch):
            _, table = self._allocate(lambda *_: self._arrays.scratch(nbytes), (nbytes,), "uint8")
            self._scratch = range(table.address, table.end)
        return self._scratch.start

    def _allocate(
        self, make: Callable[[tuple[int, ...], str], Array], shape: tuple[int, ...], dtype: str
    ) -> tuple[Array, Array2D]:
        try:
            array = make(shape, dtype)
        except MemoryError:  # From CuPy. torch's own error is left alone, as servers catch it.
            nbytes = math.prod(shape) * ITEM_BYTES[dtype]
            raise self._device.out_of_memory(nbytes, f"an array of {shape}") from None
        self._temporaries.append(array)
        table = self.in_place(array)
        assert table is not None
        return array, table
