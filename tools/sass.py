"""Count the matmul kernels' main-loop SASS instructions and hold them to their budgets.

`make sass` runs this. The figures are counts of compiled code, not timings.
"""

import importlib
import re
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from qpack.format_spec.layouts.shipped import LAYOUTS
from qpack.loaders.gpu import catalog
from tests.ptx.nvrtc import compile_cuda

BUDGETS = tomllib.loads(Path(__file__).with_name("budgets.toml").read_text(encoding="utf-8"))
# nvdisasm no longer reads sm_70, so row32 is counted on its nearest successor.
COUNTED_ON = {"mma16": 90, "raw": 90, "row32": 75}


@dataclass(frozen=True)
class Case:
    layout: str
    engine: catalog.Engine
    dtype: str
    tokens: int
    arch: int

    @property
    def kernel(self) -> catalog.Kernel:
        return catalog.matmul_kernel(self.layout, self.engine, self.dtype, self.tokens)

    @property
    def budget(self) -> float | None:
        # The mma16 budgets assume m16n8k16, which sm_75 has to issue as two instructions.
        emulated = self.engine is catalog.TENSOR_CORE and self.arch < 80
        counted = self.dtype == "float16" and not emulated
        return (
            BUDGETS["instructions"].get(self.layout, {}).get(str(self.tokens)) if counted else None
        )


@dataclass(frozen=True)
class Count:
    case: Case
    opcodes: Counter[str]
    per_weight: float
    registers: int
    spilled_bytes: int

    @property
    def failures(self) -> list[str]:
        found = []
        if self.spilled_bytes:
            found.append(f"{self.spilled_bytes} bytes in local memory")
        if self.case.budget and self.per_weight > self.case.budget:
            found.append(f"{self.per_weight:.2f} is over the budget of {self.case.budget}")
        # Packed weights alone bypass L1, which tells their loads from those of activations.
        wide = sum(n for op, n in self.opcodes.items() if re.match(r"LDG.*\.NA\b.*\.128", op))
        ring = self.case.engine.ring(LAYOUTS[self.case.layout], self.case.tokens)
        if wide < ring * BUDGETS["wide_loads"].get(self.case.layout, 0):
            found.append(f"only {wide} weight loads are 16 bytes wide")
        return found


def all_cases() -> list[Case]:
    cases = [
        Case(name, engine, dtype, tokens, arch)
        for name, layout in LAYOUTS.items()
        for engine, arch in [(catalog.ENGINES[layout.family], COUNTED_ON[layout.family])]
        for dtype in catalog.ACTIVATION_DTYPES
        for tokens in engine.passes
        if dtype == "float16" or arch >= catalog.BFLOAT16_ARCH
    ]
    cases += [
        Case(c.layout, c.engine, c.dtype, c.tokens, 80) for c in cases if c.budget and c.arch > 80
    ]
    baseline = catalog.TENSOR_CORE_BASELINE.name
    return cases + [Case(baseline, catalog.TENSOR_CORE, "float16", m, 90) for m in (8, 16)]


def local_bytes(log: str) -> int:
    return sum(int(n) for n in re.findall(r"(\d+) bytes (?:spill stores|stack frame)", log))


def disassemble(cubin: bytes) -> str:
    roots = importlib.import_module("nvidia").__path__
    tool = next(path for root in roots for path in Path(root).glob("*/bin/nvdisasm"))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run(
            [tool, "-c", file.name], check=True, capture_output=True, text=True
        ).stdout


def main_loop(listing: str) -> list[str]:
    """The opcodes of the longest loop before the barrier."""
    opcodes: list[str] = []
    labels, loops = {}, []
    for line in listing.splitlines():
        if label := re.match(r"\s*(\.L\w+):", line):
            labels[label[1]] = len(opcodes)
        elif found := re.match(r"\s*/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?([\w.]+)(.*)", line):
            opcodes.append(found[1])
            if found[1].startswith("BAR"):
                break
            target = re.search(r"\((\.L\w+)\)", found[2])
            if found[1].startswith("BRA") and target and target[1] in labels:
                loops.append(opcodes[labels[target[1]] :])
    return max(loops, key=len)


def count(case: Case, source: str | None = None) -> Count:
    compiled = compile_cuda(source or case.kernel.source, case.arch)
    loop = main_loop(disassemble(compiled.cubin))
    layout = LAYOUTS[case.layout]
    # A pass of the loop takes each tile of the ring.
    tile_weights = max(layout.contract.rows, 16) * layout.contract.cols
    weights_in_lane = case.engine.ring(layout, case.tokens) * tile_weights // catalog.WARP
    registers = int(re.findall(r"Used (\d+) registers", compiled.log)[0])
    return Count(
        case, Counter(loop), len(loop) / weights_in_lane, registers, local_bytes(compiled.log)
    )


def main() -> int:
    with ThreadPoolExecutor(2) as pool:
        counts = list(pool.map(count, all_cases()))
    print(
        "layout           engine      input     batch  arch  per weight  budget  registers  spills"
    )
    for found in counts:
        case = found.case
        print(
            f"{case.layout:<17}{case.engine.name:<12}{case.dtype:<10}{case.tokens:>5}{case.arch:>6}"
            f"{found.per_weight:>12.2f}{case.budget or '':>8}{found.registers:>11}"
            f"{found.spilled_bytes:>8}  {'; '.join(found.failures)}".rstrip()
        )
    return 1 if any(found.failures for found in counts) else 0


if __name__ == "__main__":
    sys.exit(main())
