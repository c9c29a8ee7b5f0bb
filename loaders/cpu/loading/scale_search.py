"""The search for scales that are not finite, in C++ and without the GIL."""

from ctypes import CFUNCTYPE, c_int, c_int64, c_void_p

from qpack.format_spec.artifact.scales import ScaleBytes, ScaleSearch
from qpack.format_spec.base.digests import Bytes
from qpack.loaders.cpu import catalog
from qpack.loaders.cpu.engine import find_engine

_SIGNATURE = CFUNCTYPE(c_int, c_void_p, c_int64, c_int64, c_void_p)
# STEP in scales.h. No quantization block is shorter.
_STEP = 16


def compiled_scale_search() -> ScaleSearch:
    (library,) = find_engine().libraries([catalog.loading_source()])
    largest_masked_byte = _SIGNATURE(("largest_masked_byte", library))

    def search(data: Bytes, scales: ScaleBytes) -> bool:
        width = len(scales.masks)
        assert data.flags.c_contiguous and width >= _STEP
        tiles = (data.ctypes.data, data.size // width, width)
        largest: int = largest_masked_byte(*tiles, scales.masks.ctypes.data)
        return largest >= scales.least_bad

    return search
