"""Loads, stores and atomics."""

import operator

import numpy as np

from tests.ptx import spaces
from tests.ptx.batch import EVERY_THREAD
from tests.ptx.datatypes import DTYPES
from tests.ptx.decoder import Decoder, Reader, Step
from tests.ptx.memory import ITEMS, WIDEST_ACCESS
from tests.ptx.syntax import Address, Register, Statement
from .move import interleave

# These change timing or visibility between blocks, neither of which is modelled.
_HINTS = (
    *("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt"),
    *("volatile", "weak", "relaxed", "acquire", "release", "acq_rel", "cta", "gpu", "sys"),
    *("L1::no_allocate", "L2::64B", "L2::128B", "L2::256B"),
    *(f"L1::evict_{policy}" for policy in ("normal", "unchanged", "first", "last")),
)
_ATOMIC_OPERATIONS = {
    "add": operator.add,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "exch": lambda old, new: new,
    "inc": lambda old, limit: 0 if old >= limit else old + 1,
}


def load(decoder: Decoder) -> Step:
    targets, address = decoder.operands
    space, targets, width = _take_form(decoder, targets)
    dtype, pc = DTYPES[decoder.type], decoder.statement.pc
    writers = [decoder.writer(target, decoder.type) for target in targets]
    read_addresses = address_reader(decoder, address)

    def load_each(batch):
        addresses = read_addresses(batch.registers)[batch.active]
        items = spaces.load(batch, pc, space, batch.active, addresses, width)
        values = _spread(batch, items).view(dtype)
        for index, write in enumerate(writers):
            write(batch, np.ascontiguousarray(values[index :: len(writers)]))

    return load_each


def store(decoder: Decoder) -> Step:
    address, sources = decoder.operands
    space, sources, width = _take_form(decoder, sources)
    # A copy of a struct to the stack includes its undefined padding.
    make_reader = decoder.lenient_reader if space == "local" else decoder.reader
    readers = [make_reader(source, decoder.type) for source in sources]
    read_addresses, pc = address_reader(decoder, address), decoder.statement.pc

    def store_each(batch):
        addresses = read_addresses(batch.registers)[batch.active]
        items = interleave([read(batch.registers) for read in readers]).view(ITEMS[width])
        spaces.store(batch, pc, space, batch.active, addresses, items[batch.active])

    return store_each


def atomic(decoder: Decoder) -> Step:
    """Integer atom and red on global memory. The threads take turns in order."""
    *target, address, source = decoder.operands
    space, _, width = _take_form(decoder, source)
    operation = _ATOMIC_OPERATIONS.get(decoder.take(*_ATOMIC_OPERATIONS))
    decoder.require(operation and space in ("global", "generic"))
    decoder.require(decoder.type in ("b32", "u32", "s32", "b64", "u64", "s64"))
    dtype = DTYPES[decoder.type]
    read, read_addresses = decoder.reader(source, decoder.type), address_reader(decoder, address)
    write = decoder.writer(target[0] if target else "_", decoder.type)

    def as_items(numbers):
        wrapped = [number % (1 << 8 * width) for number in numbers]
        return np.array(wrapped, f"u{width}").view(ITEMS[width])

    def update(batch):
        memory, addresses = batch.launch.memory, read_addresses(batch.registers)[batch.active]
        spaces.check_alignment(addresses, width)
        places, initial = addresses.tolist(), memory.load(addresses, width).view(dtype).tolist()
        current, seen = dict(zip(places, initial, strict=True)), []
        for place, value in zip(places, read(batch.registers)[batch.active].tolist(), strict=True):
            seen.append(current[place])
            current[place] = operation(current[place], value)
        memory.store(np.array(list(current)), as_items(current.values()))
        write(batch, _spread(batch, as_items(seen)).view(dtype))

    return update


def prefetch(decoder: Decoder) -> Step:
    decoder.take("global")
    decoder.take("L1", "L2")
    return lambda batch: None


def narrowest_shared_store(statements: list[Statement]) -> int:
    """The least width, in bytes, of the stores that may reach shared memory."""
    widths = [
        DTYPES[statement.modifiers[-1]].itemsize * len(_as_list(statement.operands[1]))
        for statement in statements
        if statement.opcode == "st" and {"global", "local"}.isdisjoint(statement.modifiers)
    ]
    widths += [each.operands[2] for each in statements if each.opcode == "cp" and each.operands[2:]]
    return min(widths, default=WIDEST_ACCESS)


def _as_list(operand) -> list:
    return operand if isinstance(operand, list) else [operand]


def _take_form(decoder: Decoder, values) -> tuple[str, list, int]:
    """The state space, the value operands, and the bytes that each thread moves."""
    space = decoder.take("global", "shared", "shared::cta", "local", "param", "const") or "generic"
    while decoder.take(*_HINTS):
        pass
    values = _as_list(values)
    decoder.require(len(values) == 1 or decoder.take(f"v{len(values)}"))
    width = len(values) * DTYPES[decoder.type].itemsize
    decoder.require(width in ITEMS)
    return space.removesuffix("::cta"), values, width


def address_reader(decoder: Decoder, address: Address) -> Reader:
    """Read addresses as int64."""
    decoder.require(isinstance(address, Address))
    if isinstance(address.base, Register) and DTYPES[address.base.type].itemsize == 4:
        # The sum wraps, and NVRTC counts on that.
        base, offset = decoder.reader(address.base, "u32"), np.uint32(address.offset % 2**32)
        return lambda registers: (base(registers) + offset).astype(np.int64)
    base, offset = decoder.reader(address.base, "s64"), np.array(address.offset)
    return (lambda registers: base(registers) + offset) if offset else base


def _spread(batch, items: np.ndarray) -> np.ndarray:
    """From one item for each active thread to one for every thread."""
    if batch.active is EVERY_THREAD:
        return items
    spread = np.zeros(batch.size, items.dtype)
    spread[batch.active] = items
    return spread


INSTRUCTIONS = {"ld": load, "st": store, "atom": atomic, "red": atomic, "prefetch": prefetch}
