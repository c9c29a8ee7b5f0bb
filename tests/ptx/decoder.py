"""The tools with which an instruction turns its statement into a closure."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from .batch import SPECIAL_REGISTERS, Batch, Constant, RegisterFile
from .datatypes import DTYPES, flush_subnormals, poison, unsigned
from .errors import UndefinedRegister
from .syntax import Negated, Register, Statement

Step = Callable[[Batch], None]
Reader = Callable[[RegisterFile], np.ndarray]
Writer = Callable[[Batch, np.ndarray], None]


@dataclass(frozen=True)
class Context:
    """What is known about the surroundings of a statement."""

    addresses: dict[str, int]
    flushed: set[Register]
    temporary_slots: dict[Register, int]


class Decoder:
    """One statement. Each modifier must be taken, so that none is silently ignored."""

    def __init__(self, statement: Statement, context: Context):
        self.statement, self.context = statement, context
        self.opcode, self.operands = statement.opcode, statement.operands
        self.types = [name for name in statement.modifiers if name in DTYPES]
        self.untaken = [name for name in statement.modifiers if name not in DTYPES]

    @property
    def type(self) -> str:
        self.require(len(self.types) == 1)
        return self.types[0]

    def require(self, supported) -> None:
        if not supported:
            raise NotImplementedError(self.statement.text)

    def take(self, *choices: str) -> str | None:
        """Consume the first modifier that is among the choices."""
        for name in self.untaken:
            if name in choices:
                self.untaken.remove(name)
                return name
        return None

    def reader(self, operand, type_name: str, flush: bool = False) -> Reader:
        """Read an operand as a type. `flush` applies .ftz."""
        read = self._exact_reader(operand, type_name)
        if flush and operand not in self.context.flushed:
            return lambda registers: flush_subnormals(read(registers))
        return read

    def lenient_reader(self, operand, type_name: str) -> Reader:
        """For instructions that may discard this operand, which may therefore be undefined."""
        read = self.reader(operand, type_name)

        def read_or_poison(registers):
            try:
                return read(registers)
            except UndefinedRegister:
                return poison(registers.size, DTYPES[type_name])

        return read_or_poison

    def writer(self, operand, type_name: str) -> Writer:
        """Write values of a type. A wider register extends them, with the sign if they have one."""
        if operand == "_":
            return lambda batch, values: None
        self.require(isinstance(operand, Register))
        write = self._exact_writer(operand)
        given, stored = DTYPES[type_name], DTYPES[operand.type]
        if given == stored:
            return write
        if given.itemsize == stored.itemsize:
            return lambda batch, values: write(batch, values.view(stored))
        self.require(given.itemsize < stored.itemsize and given.kind != "f")
        wide = DTYPES[unsigned(operand.type)]
        return lambda batch, values: write(batch, values.astype(wide).view(stored))

    def compute(self, function: Callable, result_type: str, *sources: str | Reader) -> Step:
        """The usual form, `op d, a, b, ...`. Each source is its type, or a ready-made reader."""
        self.require(len(sources) == len(self.operands) - 1)
        readers = [
            self.reader(operand, source) if isinstance(source, str) else source
            for operand, source in zip(self.operands[1:], sources, strict=True)
        ]
        return self.apply(function, result_type, *readers)

    def apply(self, function: Callable, result_type: str, *readers: Reader) -> Step:
        """Write a function of any readers to the first operand."""
        write = self.writer(self.operands[0], result_type)
        # Spelled out, because a loop over the readers costs as much as the arithmetic.
        match readers:
            case [a]:
                return lambda batch: write(batch, function(a(batch.registers)))
            case [a, b]:
                return lambda batch: write(batch, function(a(batch.registers), b(batch.registers)))
        return lambda batch: write(batch, function(*[read(batch.registers) for read in readers]))

    def undefine_outputs(self, batch: Batch) -> None:
        """Pass on the undefinedness of an input."""
        for register in self.statement.outputs:
            key = self._key(register)
            if batch.diverged and self._must_merge(register) and key in batch.registers:
                self._exact_writer(register)(batch, poison(batch.size, DTYPES[register.type]))
            else:
                batch.registers.pop(key, None)

    def _key(self, register: Register) -> Register | int:
        return self.context.temporary_slots.get(register, register)

    def _must_merge(self, register: Register) -> bool:
        # Threads outside a basic block have nothing in its temporaries.
        return bool(self.statement.guard) or register not in self.context.temporary_slots

    def _exact_reader(self, operand, type_name: str) -> Reader:
        if isinstance(operand, Negated):
            predicate = self._exact_reader(operand.predicate, type_name)
            return lambda registers: ~predicate(registers)
        if isinstance(operand, Register):
            key, stored = self._key(operand), DTYPES[operand.type]
        elif isinstance(operand, str) and operand in SPECIAL_REGISTERS:
            key, stored = operand, DTYPES["u32"]
        else:
            if isinstance(operand, str):
                operand = self.context.addresses.get(operand)
            self.require(isinstance(operand, int | float))
            return itemgetter(_constant(operand, type_name))

        wanted = DTYPES[type_name]
        if wanted == stored:
            return itemgetter(key)
        if wanted.itemsize == stored.itemsize:
            return lambda registers: registers[key].view(wanted)
        self.require(wanted.itemsize < stored.itemsize and "f" not in (wanted.kind, stored.kind))
        return lambda registers: registers[key].astype(wanted)

    def _exact_writer(self, register: Register) -> Writer:
        key = self._key(register)

        def replace(batch, values):
            batch.registers[key] = values

        def merge(batch, values):
            if batch.diverged:
                old = batch.registers.get(key)
                old = poison(batch.size, values.dtype) if old is None else old
                values = np.where(batch.mask, values, old)
            batch.registers[key] = values

        return merge if self._must_merge(register) else replace


def _constant(value: int | float, type_name: str) -> Constant:
    dtype = DTYPES[type_name]
    if isinstance(value, float) or type_name == "pred":
        return _intern(dtype.type(value).tobytes(), dtype)
    return _intern((value % (1 << 8 * dtype.itemsize)).to_bytes(dtype.itemsize, "little"), dtype)


@functools.cache
def _intern(bits: bytes, dtype: np.dtype) -> Constant:
    return Constant(np.frombuffer(bits, dtype)[0])
