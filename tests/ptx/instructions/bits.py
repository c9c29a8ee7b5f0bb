"""Logic, shifts and bit fields. NumPy, like PTX, lets a long shift push out every bit."""

from functools import reduce

import numpy as np

from tests.ptx.datatypes import DTYPES, bit_width, unsigned
from tests.ptx.decoder import Decoder, Reader, Step

LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def logic(decoder: Decoder) -> Step:
    if decoder.opcode == "not":
        return decoder.compute(np.invert, decoder.type, decoder.type)
    return decoder.compute(LOGIC[decoder.opcode], decoder.type, decoder.type, decoder.type)


def lookup_logic(decoder: Decoder) -> Step:
    """lop3, as an exclusive-or of products of its inputs, which is short for the usual tables."""
    table = decoder.operands[4]
    decoder.require(isinstance(table, int))
    products = []
    for inputs in range(8):
        if sum(table >> row & 1 for row in range(8) if row & inputs == row) % 2:
            products.append([index for index in range(3) if inputs & (4 >> index)])

    def evaluate(*values):
        terms = [
            reduce(np.bitwise_and, [values[index] for index in product])
            if product
            else np.full_like(values[0], 0xFFFFFFFF)
            for product in products
        ]
        return reduce(np.bitwise_xor, terms) if terms else np.zeros_like(values[0])

    readers = [decoder.reader(operand, "b32") for operand in decoder.operands[1:4]]
    return decoder.apply(evaluate, "b32", *readers)


def shift(decoder: Decoder) -> Step:
    function = np.left_shift if decoder.opcode == "shl" else np.right_shift
    amount = _bit_count_reader(decoder, decoder.operands[2], 0xFFFFFFFF)
    return decoder.compute(function, decoder.type, decoder.type, amount)


def funnel_shift(decoder: Decoder) -> Step:
    direction, mode = decoder.take("l", "r"), decoder.take("wrap", "clamp")
    decoder.require(direction and mode)

    def funnel(low, high, amount):
        amount = amount & 31 if mode == "wrap" else np.minimum(amount, 32)
        right = amount if direction == "r" else 32 - amount
        return (low >> right) | (high << 32 - right)

    return decoder.compute(funnel, "b32", "b32", "b32", "u32")


def extract_field(decoder: Decoder) -> Step:
    type_name, bits = decoder.type, bit_width(decoder.type)

    def extract_unsigned(value, position, length):
        return (value >> position) & ((1 << length) - 1)

    def extract_signed(value, position, length):
        above = np.maximum(bits - position - length, 0)
        return ((value << above) >> (above + position)) * (length != 0)

    extract = extract_signed if type_name.startswith("s") else extract_unsigned
    field = [_bit_count_reader(decoder, operand, 0xFF) for operand in decoder.operands[2:]]
    return decoder.compute(extract, type_name, type_name, *field)


def insert_field(decoder: Decoder) -> Step:
    def insert(value, base, position, length):
        mask = ((1 << length) - 1) << position
        return (base & ~mask) | ((value << position) & mask)

    value, base = (decoder.lenient_reader(each, decoder.type) for each in decoder.operands[1:3])
    field = [_bit_count_reader(decoder, operand, 0xFF) for operand in decoder.operands[3:]]
    return decoder.compute(insert, decoder.type, value, base, *field)


def permute_bytes(decoder: Decoder) -> Step:
    low, high = (decoder.lenient_reader(operand, "b32") for operand in decoder.operands[1:3])
    return decoder.compute(_permute, "b32", low, high, "b32")


def count_bits(decoder: Decoder) -> Step:
    bits = bit_width(decoder.type)

    def count(value):
        if decoder.opcode == "clz":
            for step in range(bits.bit_length() - 1):
                value = value | (value >> (1 << step))
            value = ~value
        ones = np.unpackbits(value.view(np.uint8)).reshape(-1, bits)
        return ones.sum(axis=1, dtype=np.uint32)

    return decoder.compute(count, "u32", unsigned(decoder.type))


def _permute(low: np.ndarray, high: np.ndarray, selectors: np.ndarray) -> np.ndarray:
    # NVRTC passes even a constant selector in a register, so look for one at run time.
    selector = int(selectors[0])
    if not selector & 0x8888 and not np.count_nonzero(selectors != selectors[0]):
        sources = low.view(np.uint8), high.view(np.uint8)
        result = np.empty_like(sources[0])
        for byte in range(4):
            word, position = divmod(selector >> 4 * byte & 7, 4)
            result[byte::4] = sources[word][position::4]
        return result.view(np.uint32)

    result, has_signs = np.zeros_like(low), np.count_nonzero(selectors & 0x8888)
    for byte in range(4):
        choice = selectors >> 4 * byte
        position = (choice & 7) << 3
        # One of the two shifts is 32 or more, and gives zero.
        value = (low >> position | high >> position - 32) & 0xFF
        if has_signs:
            value = np.where(choice & 8, (value >> 7) * 0xFF, value)
        result |= value << 8 * byte
    return result


def _bit_count_reader(decoder: Decoder, operand, significant: int) -> Reader:
    """Read a u32 position or length in the instruction's own type, capped at its width."""
    bits, dtype = bit_width(decoder.type), DTYPES[decoder.type]
    if isinstance(operand, int):
        return decoder.reader(min(operand & significant, bits), decoder.type)
    read = decoder.reader(operand, "u32")
    return lambda registers: np.minimum(read(registers) & significant, bits).astype(dtype)


INSTRUCTIONS = {
    **dict.fromkeys([*LOGIC, "not"], logic),
    "lop3": lookup_logic,
    "shl": shift,
    "shr": shift,
    "shf": funnel_shift,
    "bfe": extract_field,
    "bfi": insert_field,
    "prmt": permute_bytes,
    "popc": count_bits,
    "clz": count_bits,
}
