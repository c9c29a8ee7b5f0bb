"""Read a compiled kernel's machine code: its main loop, and what that waits for."""

import importlib
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

_INSTRUCTION = re.compile(
    r"(?:^(\.L\w+):\s*\n)?\s*/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?([\w.]+)([^;]*);"
    r"\s*/\* 0x\w+ \*/\s*/\* (0x\w+) \*/",
    re.MULTILINE,
)
# Where an instruction's second word names the scoreboard that it raises, and those it waits on.
_RAISES_AT = 46
_WAITS_AT = 52


@dataclass(frozen=True)
class Instruction:
    opcode: str
    operands: str
    control: int

    @property
    def loads_weights(self) -> bool:
        """Packed weights alone bypass L1, which tells their loads from those of activations."""
        return re.match(r"LDG\..*\bNA\b", self.opcode) is not None

    def waits_for(self, load: "Instruction") -> bool:
        return bool(self.control >> _WAITS_AT >> (load.control >> _RAISES_AT & 7) & 1)


def local_bytes(log: str) -> int:
    return sum(int(n) for n in re.findall(r"(\d+) bytes (?:spill stores|stack frame)", log))


def disassemble(cubin: bytes) -> str:
    roots = importlib.import_module("nvidia").__path__
    tool = next(path for root in roots for path in Path(root).glob("*/bin/nvdisasm"))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run(
            [tool, "-c", "-hex", file.name], check=True, capture_output=True, text=True
        ).stdout


def main_loop(listing: str) -> list[Instruction]:
    """The innermost loop with the most multiplications, less any loop in it for a row's end."""
    code: list[Instruction] = []
    labels = {}
    loops = []
    for label, opcode, operands, control in _INSTRUCTION.findall(listing):
        labels[label] = len(code)
        code.append(Instruction(opcode, operands, int(control, 16)))
        target = re.search(r"\.L\w+", operands)
        if opcode.startswith("BRA") and target and target[0] in labels:
            loops.append(range(labels[target[0]], len(code)))

    def work(loop: range) -> int:
        kinds = [code[at].opcode.split(".")[0] for at in loop]
        return kinds.count("HMMA" if " HMMA" in listing else "FFMA")

    # Code that the compiler moved to the end jumps back, which looks like a larger loop.
    most = max(map(work, loops))
    main = min((loop for loop in loops if work(loop) == most), key=len)
    inner = [loop for loop in loops if main.start < loop.start and loop.stop < main.stop]
    return [code[at] for at in main if not any(at in loop for loop in inner)]


def copies_left_in_flight(loop: list[Instruction]) -> int:
    """How many groups of cp.async the loop's strictest wait lets run on."""
    waits = [
        instruction.operands.split(",")[1]
        for instruction in loop
        if instruction.opcode == "DEPBAR.LE"
    ]
    return min((int(count, 16) for count in waits), default=0)


def run_after_loads(loop: list[Instruction]) -> list[int]:
    """For each load of weights, the instructions before the next wait on its scoreboard."""
    return [
        next((n for n in range(1, len(loop)) if loop[(at + n) % len(loop)].waits_for(load)), 0)
        for at, load in enumerate(loop)
        if load.loads_weights
    ]
