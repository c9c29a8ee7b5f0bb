"""Moves, with packing and unpacking, and conversions of addresses."""

import numpy as np

from tests.ptx.datatypes import DTYPES, bit_width
from tests.ptx.decoder import Decoder, Step
from tests.ptx.layout import WINDOWS


def move(decoder: Decoder) -> Step:
    target, source = decoder.operands
    if isinstance(source, list):
        return _pack(decoder, source)
    if isinstance(target, list):
        return _unpack(decoder, target, source)
    read, write = decoder.reader(source, decoder.type), decoder.writer(target, decoder.type)
    return lambda batch: write(batch, read(batch.registers))


def convert_address(decoder: Decoder) -> Step:
    space = decoder.take(*WINDOWS, "const")
    decoder.require(space and decoder.type == "u64")
    window = np.uint64(WINDOWS.get(space, 0))  # Constants are kept in global memory.
    function = np.subtract if decoder.take("to") else np.add
    return decoder.compute(lambda addresses: function(addresses, window), "u64", "u64")


def interleave(parts: list[np.ndarray]) -> np.ndarray:
    """Lay the parts of each thread side by side."""
    if len(parts) == 1:
        return parts[0]
    whole = np.empty(len(parts) * parts[0].size, parts[0].dtype)
    for index, part in enumerate(parts):
        whole[index :: len(parts)] = part
    return whole


def _pack(decoder: Decoder, parts: list) -> Step:
    part_type, dtype = f"b{bit_width(decoder.type) // len(parts)}", DTYPES[decoder.type]
    readers = [decoder.lenient_reader(part, part_type) for part in parts]
    return decoder.apply(lambda *values: interleave(values).view(dtype), decoder.type, *readers)


def _unpack(decoder: Decoder, parts: list, source) -> Step:
    part_type = f"b{bit_width(decoder.type) // len(parts)}"
    read = decoder.reader(source, decoder.type)
    writers = [decoder.writer(part, part_type) for part in parts]

    def unpack(batch):
        values = read(batch.registers).view(DTYPES[part_type])
        for index, write in enumerate(writers):
            write(batch, values[index :: len(writers)].copy())

    return unpack


INSTRUCTIONS = {"mov": move, "cvta": convert_address}
