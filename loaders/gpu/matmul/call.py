"""One operation on the caller's stream, and the arrays that it needs on the way."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from qpack.loaders.arrays import Array, Arrays, dtype_name
from qpack.loaders.dtypes import ITEM_BYTES
from ..runtime.device import Device, Stream, Table


class Call:
    def __init__(self, device: Device, arrays: Arrays) -> None:
        self.stream = Stream(device, arrays.stream())
        self._arrays = arrays
        # Kept until all launches are queued; after that, the stream's order protects them.
        self._temporaries: list[Array] = []
        self._scratch = range(0)

    def readable(self, array: Array, alignment: int = 1) -> Table:
        """The array's last dimension as columns, copied if a kernel could not read it in place."""
        if not self._is_plain(array, alignment):
            copy = self._temporary(tuple(array.shape), dtype_name(array.dtype))
            self._arrays.assign(copy, array)
            array = copy
        return self._table(array)

    @contextmanager
    def writable(self, out: Array, apart_from: Iterable[Table | None]) -> Iterator[Table]:
        if self._is_plain(out, 1):
            table = self._table(out)
            if not any(t and t.address < table.end and table.address < t.end for t in apart_from):
                yield table
                return
        stand_in = self._temporary(tuple(out.shape), dtype_name(out.dtype))
        yield self._table(stand_in)
        self._arrays.assign(out, stand_in)

    def result(self, rows: int, cols: int, dtype: str) -> tuple[Array, Table]:
        array = self._allocate(self._arrays.empty, (rows, cols), dtype)
        return array, self._table(array)

    def temporary(self, rows: int, cols: int, dtype: str) -> Table:
        return self._table(self._temporary((rows, cols), dtype))

    def scratch(self, nbytes: int) -> int:
        if nbytes > len(self._scratch):
            array = self._allocate(lambda *_: self._arrays.scratch(nbytes), (nbytes,), "uint8")
            self._temporaries.append(array)
            address = self._arrays.address(array)
            self._scratch = range(address, address + nbytes)
        return self._scratch.start

    def _temporary(self, shape: tuple[int, ...], dtype: str) -> Array:
        self._temporaries.append(self._allocate(self._arrays.temporary, shape, dtype))
        return self._temporaries[-1]

    def _allocate(
        self, make: Callable[[tuple[int, ...], str], Array], shape: tuple[int, ...], dtype: str
    ) -> Array:
        try:
            return make(shape, dtype)
        except MemoryError:  # CuPy's. torch's own error has both figures, and servers catch it.
            nbytes = math.prod(shape) * ITEM_BYTES[dtype]
            raise self.stream.device.out_of_memory(nbytes, f"an array of {shape}") from None

    def _is_plain(self, array: Array, alignment: int) -> bool:
        alignment = max(alignment, ITEM_BYTES[dtype_name(array.dtype)])
        return self._arrays.is_contiguous(array) and self._arrays.address(array) % alignment == 0

    def _table(self, array: Array) -> Table:
        *leading, cols = array.shape or (1,)
        dtype = dtype_name(array.dtype)
        return Table.dense(self._arrays.address(array), dtype, math.prod(leading), cols)
