"""What each matmul kernel's main loop holds."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from qpack.format_spec.layouts.shipped import LAYOUTS, RAW, Layout
from qpack.loaders.gpu import catalog, engines
from qpack.loaders.gpu.catalog import MatmulKernel
from qpack.loaders.gpu.engines import REGISTERS
from testing.ptx.nvrtc import compile_cuda
from . import occupancy, sass
from .cards import CARDS

BUDGETS = tomllib.loads(Path(__file__).with_name("budgets.toml").read_text(encoding="utf-8"))
GEFORCE_ARCHS = (86, 89, 120)


@dataclass(frozen=True)
class Count:
    kernel: MatmulKernel
    arch: int
    loop: list[sass.Instruction]
    registers: int
    spilled_bytes: int

    @property
    def per_weight(self) -> float:
        (layout,) = self.kernel.layouts
        kernel = self.kernel
        cols = (
            self._ring * layout.contract.cols if kernel.pipeline == REGISTERS else engines.STEP_COLS
        )
        return len(self.loop) * catalog.WARP / (engines.tile_height(layout) * cols)

    @property
    def mmas(self) -> int:
        return sum(instruction.opcode.startswith("HMMA") for instruction in self.loop)

    @property
    def run_on(self) -> int | None:
        return min(sass.run_after_loads(self.loop), default=None)

    @property
    def budget(self) -> float | None:
        # The mma16 budgets assume m16n8k16, which sm_75 has to issue as two instructions.
        if self.kernel.engine is engines.TENSOR_CORE and self.arch < engines.ASYNC_ARCH:
            return None
        table = "instructions_per_weight"
        if self.arch in GEFORCE_ARCHS:
            table += "_on_geforce"
        budgets = BUDGETS[table].get(self.kernel.layouts[0].name, {})
        budget: float | None = budgets.get(str(self.kernel.tokens))
        return budget

    @property
    def failures(self) -> list[str]:
        found = []
        if self.spilled_bytes:
            found.append(f"{self.spilled_bytes} bytes in local memory")
        if self.budget and self.per_weight > self.budget:
            found.append(f"{self.per_weight:.2f} is over the budget of {self.budget}")
        if self.kernel.pipeline == REGISTERS:
            wide = sum(
                instruction.loads_weights and ".128" in instruction.opcode
                for instruction in self.loop
            )
            if wide < self._ring * BUDGETS["wide_loads"].get(self.kernel.layouts[0].name, 0):
                found.append(f"only {wide} weight loads are 16 bytes wide")
            is_prefetching = self._ring > 1 and self.kernel.tokens <= engines.EXACT_TOKENS
            if is_prefetching and self.run_on is not None and self.run_on < BUDGETS["run_on"]:
                found.append(f"it waits for weights {self.run_on} instructions after it asks")
        else:
            tile = self.kernel.layouts[0].contract
            wide = sum(
                bool(re.match(r"LDGSTS.*\.128", instruction.opcode)) for instruction in self.loop
            )
            if 16 * catalog.WARP * wide < engines.STEP_COLS // tile.cols * tile.tile_bytes:
                found.append(f"only {wide} copies are 16 bytes wide")
        return found

    @property
    def _ring(self) -> int:
        return self.kernel.engine.ring(self.kernel.layouts[0], self.kernel.tokens)


def default_kernel(layout_name: str, tokens: int, arch: int) -> MatmulKernel:
    """Of the two that stage activations, the one that tall matrices get."""
    layout = LAYOUTS[layout_name]
    pipeline = next(
        name for name in engines.pipelines_for(layout, tokens, arch) if name != "staged2"
    )
    engine = engines.engines_for(layout)[0]
    return catalog.matmul_kernel((layout_name,), engine, "float16", tokens, pipeline)


def _counted_on(layout: Layout, tokens: int) -> list[int]:
    if layout.family == "row32":
        return [75]  # nvdisasm no longer reads sm_70, and this is its nearest successor.
    if layout.family == RAW:
        return [90] if tokens == engines.TENSOR_CORE.passes[0] else []
    if layout.name in BUDGETS["wide_loads"]:
        return [90, 80, 75]
    return [90, 75] if tokens <= engines.EXACT_TOKENS else [90]


def all_cases() -> list[tuple[MatmulKernel, int]]:
    """Each layout's kernels, Q4_K's for 16 tokens on each GeForce, and Qwen3-30B-A3B's experts'."""
    others = [
        (default_kernel("q4_k/mma16", engines.EXACT_TOKENS, arch), arch) for arch in GEFORCE_ARCHS
    ]
    for card in ("H100", "RTX 4090"):
        others += [(kernel, CARDS[card][0]) for kernel in occupancy.routed_kernels(card)]
    return others + [
        (default_kernel(name, tokens, arch), arch)
        for name, layout in LAYOUTS.items()
        for tokens in engines.engines_for(layout)[0].passes
        for arch in _counted_on(layout, tokens)
    ]


def count(kernel: MatmulKernel, arch: int, source: str | None = None) -> Count:
    compiled = compile_cuda(source or kernel.source, arch)
    loop = sass.main_loop(sass.disassemble(compiled.cubin))
    registers = int(re.findall(r"Used (\d+) registers", compiled.log)[0])
    return Count(kernel, arch, loop, registers, sass.local_bytes(compiled.log))
