"""Conversions between types."""

import numpy as np

from tests.ptx.datatypes import DTYPES, HALF_VALUES, flush_subnormals, is_float, round_to_half
from tests.ptx.decoder import Decoder, Step

_TO_WHOLE_NUMBER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def convert(decoder: Decoder) -> Step:
    decoder.require(len(decoder.types) == 2)
    target, source = decoder.types
    if target.endswith("x2"):
        return _convert_pair(decoder, target, source)
    if not is_float(source) and not is_float(target):
        dtype = DTYPES[target]
        return decoder.compute(lambda values: values.astype(dtype), target, source)

    flush = bool(decoder.take("ftz"))
    decoder.take("rn")
    stages = []
    if source in HALF_VALUES:
        stages.append(HALF_VALUES[source].take)
    if rounding := decoder.take(*_TO_WHOLE_NUMBER):
        stages.append(_TO_WHOLE_NUMBER[rounding])
    if decoder.take("sat") and is_float(target):
        stages.append(lambda values: np.fmin(np.fmax(values, 0), 1))

    if target in HALF_VALUES:
        stages.append(lambda values: round_to_half(values, target))
    elif is_float(target):
        stages.append(lambda values: values.astype(DTYPES[target]))
    else:
        stages.append(lambda values: _saturate(values, DTYPES[target]))
    if flush and target == "f32":
        stages.append(flush_subnormals)

    def run_stages(values):
        for stage in stages:
            values = stage(values)
        return values

    read = decoder.reader(decoder.operands[1], source, flush and source == "f32")
    return decoder.compute(run_stages, target, read)


def _convert_pair(decoder: Decoder, target: str, source: str) -> Step:
    decoder.require(source == "f32" and decoder.take("rn"))
    element = target.removesuffix("x2")

    def pack(high, low):
        return round_to_half(high, element).astype(np.uint32) << 16 | round_to_half(low, element)

    return decoder.compute(pack, target, source, source)


def _saturate(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Whole floats to integers, clamped. NaN gives 0, or the top bit for 64-bit types."""
    limits, is_nan = np.iinfo(dtype), np.isnan(values)
    values = np.maximum(values.astype(np.float64), limits.min)
    result = values.astype(dtype)
    result[values >= float(limits.max)] = limits.max
    result[is_nan] = np.uint64(1 << 63).astype(dtype)
    return result


INSTRUCTIONS = {"cvt": convert}
