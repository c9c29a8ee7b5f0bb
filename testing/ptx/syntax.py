"""Parse one kernel out of a PTX module."""

import re
from dataclasses import dataclass, field

import numpy as np

from .datatypes import DTYPES

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/|^\s*\.loc\s[^\n]*", re.S | re.M)
_BODY_ITEM = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+):(?!:)|(?P<statement>[^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
_REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s+(.*)", re.S)
_VARIABLE = re.compile(
    r"\.(?P<space>param|shared|local|global|const)\s+(?:\.align\s+(?P<align>\d+)\s+)?"
    r"\.(?P<type>\w+)\s+(?:\.ptr\s*(?:\.global\s*)?\.align\s+\d+\s+)?"
    r"(?P<name>[\w$]+)(?:\[(?P<count>\d*)\])?(?:\s*=\s*\{?(?P<initial>[^}]*)\}?)?"
)
_MODULE_VARIABLE = re.compile(
    r"\n(?:\.visible |\.weak |\.extern )?(\.(?:shared|global|const)\s[^;]*);"
)
_WITHOUT_RESULT = {"st", "red", "bra", "bar", "barrier", "prefetch", "cp"}


@dataclass(eq=False)
class Register:
    name: str
    type: str


@dataclass(frozen=True)
class Address:
    base: Register | str | int
    offset: int


@dataclass(frozen=True)
class Negated:
    predicate: Register


@dataclass
class Statement:
    """An instruction. An operand is one of the classes above, a number, a name, or a list."""

    pc: int
    text: str
    guard: Register | Negated | None
    opcode: str
    modifiers: list[str]
    operands: list

    def __post_init__(self):
        results = 0 if self.opcode in _WITHOUT_RESULT else 1
        self.outputs = _registers_in(self.operands[:results])
        self.inputs = _registers_in([self.guard, *self.operands[results:]])


@dataclass(frozen=True)
class Variable:
    space: str
    name: str
    type: str
    is_array: bool
    nbytes: int
    alignment: int
    initial: str | None


@dataclass
class Entry:
    variables: list[Variable]
    max_threads: int | None = None
    statements: list[Statement] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)


def parse_entry(ptx: str, name: str) -> Entry:
    header = re.search(rf"\.entry\s+{re.escape(name)}\s*\(([^)]*)\)([^{{]*)", ptx)
    if not header:
        raise LookupError(f"the PTX has no kernel named {name}")
    entry = Entry([_parse_variable(text) for text in header[1].split(",") if text.strip()])
    for directive, values in re.findall(r"\.(\w+)([^.]*)", header[2]):
        if directive == "maxntid":
            entry.max_threads = int(np.prod([int(value) for value in values.split(",")]))
        elif directive not in ("minnctapersm", "maxnreg"):
            raise NotImplementedError(f".{directive}")

    body = _COMMENT.sub("", ptx[header.end() :].partition(".entry")[0])
    _parse_body(body, entry)
    module_variables = map(_parse_variable, _MODULE_VARIABLE.findall(ptx))
    entry.variables += [variable for variable in module_variables if variable.name in body]
    return entry


def parse_number(text: str) -> int | float:
    """A float32 literal (0f...) comes back as its bits, which keeps the payload of a NaN."""
    if text[:2].lower() == "0f":
        return int(text[2:], 16)
    if text[:2].lower() == "0d":
        return float(np.uint64(int(text[2:], 16)).view(np.float64))
    return float(text) if "." in text else int(text.rstrip("U"), 0)


def _parse_variable(text: str) -> Variable:
    match = _VARIABLE.fullmatch(text.strip())
    if not match or match["type"] not in DTYPES:
        raise NotImplementedError(text)
    size = DTYPES[match["type"]].itemsize
    return Variable(
        space=match["space"],
        name=match["name"],
        type=match["type"],
        is_array=match["count"] is not None,
        # An array of no stated size is the dynamic shared memory.
        nbytes=0 if match["count"] == "" else size * int(match["count"] or 1),
        alignment=int(match["align"] or size),
        initial=match["initial"],
    )


def _parse_body(body: str, entry: Entry) -> None:
    # Inline assembly declares registers of its own, in braces.
    scopes: list[dict[str, Register]] = []
    for item in _BODY_ITEM.finditer(body):
        text = item["statement"]
        if item["brace"] == "{":
            scopes.append({})
        elif item["brace"] == "}":
            scopes.pop()
            if not scopes:
                return
        elif label := item["label"]:
            if label in entry.labels:
                raise NotImplementedError(f"the label {label} is defined twice")
            entry.labels[label] = len(entry.statements)
        elif text.startswith(".reg"):
            scopes[-1].update(_declare_registers(text))
        elif text.startswith((".shared", ".local")):
            entry.variables.append(_parse_variable(text))
        elif text and not text.startswith(".pragma"):
            entry.statements.append(_parse_statement(len(entry.statements), text, scopes))


def _declare_registers(text: str) -> dict[str, Register]:
    type_name, declarations = _REGISTERS.fullmatch(text).groups()
    if type_name not in DTYPES:
        raise NotImplementedError(text)
    names = []
    for declaration in declarations.split(","):
        stem, _, count = declaration.strip().rstrip(">").partition("<")
        names += [f"{stem}{index}" for index in range(int(count))] if count else [stem]
    return {name: Register(name, type_name) for name in names}


def _parse_statement(pc: int, text: str, scopes: list[dict]) -> Statement:
    text = " ".join(text.split())
    match = _INSTRUCTION.fullmatch(text)
    if not match:
        raise NotImplementedError(text)
    guard = _parse_operand(match[1], scopes) if match[1] else None
    opcode, *modifiers = match[2].split(".")
    operands = [_parse_operand(operand, scopes) for operand in _OPERAND.findall(match[3])]
    return Statement(pc, text, guard, opcode, modifiers, operands)


def _parse_operand(text: str, scopes: list[dict]):
    text = text.strip()
    for scope in reversed(scopes):
        if text in scope:
            return scope[text]
    if text[0] == "{" or "|" in text:
        return [_parse_operand(part, scopes) for part in re.split("[,|]", text.strip("{}"))]
    if text[0] == "[":
        base, *offsets = text[1:-1].split("+")
        return Address(_parse_operand(base, scopes), sum(int(part, 0) for part in offsets))
    if text[0] == "!":
        return Negated(_parse_operand(text[1:], scopes))
    return parse_number(text) if text[0] in "-0123456789" else text


def _registers_in(operands: list) -> list[Register]:
    registers = []
    for operand in operands:
        if isinstance(operand, Register):
            registers.append(operand)
        elif isinstance(operand, list):
            registers += _registers_in(operand)
        elif isinstance(operand, Address):
            registers += _registers_in([operand.base])
        elif isinstance(operand, Negated):
            registers.append(operand.predicate)
    return registers
