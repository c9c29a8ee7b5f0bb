"""The kernels' code for AVX-512, on a CPU that has only AVX2."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from qpack.loaders.cpu import program
from qpack.loaders.cpu.compiler import Compiler, find_compilers
from qpack.loaders.cpu.engine import CpuEngine
from qpack.loaders.cpu.machine.instruction_sets import InstructionSet, supported_instruction_sets
from qpack.loaders.operators.batch import SCALED_FLOAT16, KvLayer

SETS = {instructions.name: instructions for instructions in supported_instruction_sets()}
SHIMS = Path(__file__).with_name("avx512_on_avx2.h").read_text()
pytestmark = [
    pytest.mark.matrix,
    pytest.mark.skipif("avx2" not in SETS or "avx512" in SETS, reason="needs AVX2 without AVX-512"),
]


@dataclass(frozen=True)
class WithShims(Compiler):
    def build(self, source, instructions):
        # No register of AVX2's holds such a vector.
        source = source.replace("_mm512_", "shim_").replace('"+v"(values)', '"+m"(values)')
        newer = "#define __AVX512VNNI__ 1\n#define __AVX512BF16__ 1\n"
        return super().build(SHIMS + newer * ("vnni" in instructions.name) + source, instructions)


def engine_for(name):
    own = find_compilers()[0]
    # The name in the flags keeps these libraries apart from the real ones in the cache.
    maker = "-DAMD_CPU" if "amd" in name else "-UAMD_CPU"
    flags = (*SETS["avx2"].flags, maker, "-O1", "-w", f"-DSHIMS={name}")
    return CpuEngine([WithShims(**vars(own))], InstructionSet(name, "x86_64", flags=flags))


@pytest.mark.parametrize(
    "name, format",
    [
        ("vnni", "q4_k/mma16"),
        ("amd-vnni", "iq3_xxs/raw"),
        ("vnni", "bfloat16"),
        ("plain", "q8_0/mma16"),
        ("plain", "iq2_xs/raw"),
    ],
)
def test_matmuls_pass_their_self_tests(name, format):
    assert engine_for(name).kernel(format, "int8")


def test_attention_passes_its_self_test():
    engine = engine_for("vnni")
    source, test = program.attention_test(engine.driver, KvLayer(1, 80, 80, SCALED_FLOAT16))
    assert test.passes(*engine.libraries([source]))
