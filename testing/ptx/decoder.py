"""The tools with which an instruction turns its statement into an operation of the C++ core."""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from . import native
from .datatypes import DTYPES, bit_width, is_float
from .syntax import Address, Negated, Register, Statement

# The first slots of the register file, as `Slot` in core/warp.h has them. "_" is never read.
SPECIAL_REGISTERS = [
    "zero",
    "%laneid",
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    "_",
]
_FORMATS = {"f64": 1, "f16": 2, "f16x2": 2, "bf16": 3, "bf16x2": 3}
_MASKS = {name: 1 if name == "pred" else 2 ** bit_width(name) - 1 for name in DTYPES}
_SIGN_BITS = {name: 2 ** (bit_width(name) - 1) * name.startswith("s") for name in DTYPES}


class Operand(NamedTuple):
    """As `Operand` in core/program.h, which explains the fields."""

    constant: int
    type_mask: int
    sign_bit: int
    register_mask: int
    slot: int
    format: int
    flushes: bool
    is_lenient: bool
    merges: bool


class Operation(NamedTuple):
    function: int
    targets: list[Operand]
    sources: list[Operand]
    option: int


@dataclass(frozen=True)
class Context:
    """What is known about the surroundings of a statement."""

    addresses: dict[str, int]
    slots: dict[Register, int]
    lasting: set[Register]


class Decoder:
    """One statement. Each modifier must be taken, so that none is silently ignored."""

    def __init__(self, statement: Statement, context: Context):
        self.statement = statement
        self.context = context
        self.opcode = statement.opcode
        self.operands = statement.operands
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

    def source(self, operand, type_name: str, flush=False, lenient=False) -> Operand:
        """Read an operand as a type. `flush` applies .ftz; a `lenient` one may be undefined."""
        slot = 0
        constant = 0
        if isinstance(operand, Negated):
            operand = operand.predicate
            constant = 1
        if isinstance(operand, Register):
            self._check_width(operand, type_name)
            slot = self.context.slots[operand]
        elif isinstance(operand, str) and operand in SPECIAL_REGISTERS[1:-1]:
            slot = SPECIAL_REGISTERS.index(operand)
        else:
            constant = self._bits_of(operand, type_name)
        kind = (_MASKS[type_name], _SIGN_BITS[type_name], 0, slot, _FORMATS.get(type_name, 0))
        return Operand(constant, *kind, flush, lenient, False)

    def target(self, operand, type_name: str, flush=False) -> Operand:
        """Write values of a type. A wider register extends them, with the sign if they have one."""
        kind = (_MASKS[type_name], _SIGN_BITS[type_name])
        form = _FORMATS.get(type_name, 0)
        if operand == "_":
            return Operand(0, *kind, 0, SPECIAL_REGISTERS.index("_"), form, flush, False, False)
        self.require(isinstance(operand, Register))
        self._check_width(operand, type_name)
        # Lanes outside a basic block have nothing in its temporaries.
        merges = bool(self.statement.guard) or operand in self.context.lasting
        slot = self.context.slots[operand]
        return Operand(0, *kind, _MASKS[operand.type], slot, form, flush, False, merges)

    def address(self, address) -> Operand:
        """With a 32-bit base the sum wraps, and NVRTC counts on that."""
        self.require(isinstance(address, Address))
        is_short = isinstance(address.base, Register) and bit_width(address.base.type) == 32
        base = self.source(address.base, "u32" if is_short else "u64")
        return base._replace(constant=(base.constant + address.offset) % 2**64)

    def emit(self, name: str, targets=(), sources=(), option: int = 0) -> Operation:
        self.require(function := native.operation(name))
        return Operation(function, list(targets), list(sources), option)

    def compute(self, name: str, result_type: str, *types: str, extra=(), lenient=()) -> Operation:
        """The usual form, `op d, a, b, ...`. The core also gets the `extra` numbers."""
        self.require(len(types) == len(self.operands) - 1)
        sources = [
            self.source(operand, type_name, lenient=index in lenient)
            for index, (operand, type_name) in enumerate(zip(self.operands[1:], types, strict=True))
        ]
        sources += [self.source(number, "u64") for number in extra]
        return self.emit(name, [self.target(self.operands[0], result_type)], sources)

    def _check_width(self, register: Register, type_name: str) -> None:
        if (wanted := _MASKS[type_name]) != _MASKS[register.type]:
            self.require(wanted < _MASKS[register.type] and not is_float(type_name))

    def _bits_of(self, operand, type_name: str) -> int:
        if isinstance(operand, str):
            operand = self.context.addresses.get(operand)
        self.require(isinstance(operand, int | float))
        if isinstance(operand, float):
            self.require(type_name in ("f32", "f64", "b64"))
            return int.from_bytes(
                struct.pack("f" if type_name == "f32" else "d", operand), "little"
            )
        return int(bool(operand)) if type_name == "pred" else operand % 2**64
