"""What Linux can show of macOS and Windows. tests/systems has what runs on them."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from qpack import DeviceError
from qpack.format_spec.layouts.shipped import LAYOUTS
from qpack.loaders.core.plan import ACTIVATIONS
from qpack.loaders.cpu import catalog, compiler
from qpack.loaders.cpu.machine.instruction_sets import INSTRUCTION_SETS
from qpack.loaders.gpu.runtime import libraries
from qpack.loaders.operators.batch import SCALED_FLOAT16, KvLayer
from qpack.loaders.quant.source import decoder_source
from qpack.system import System, processor
from tests.support.matrix import IS_EXHAUSTIVE

SETS = {instructions.name: instructions for instructions in INSTRUCTION_SETS}
# An M1 has only dotprod. Wine runs the set of the machine that it is on.
TARGETS = {
    "M2": (System.MACOS, SETS["arm-i8mm"]),
    "M1": (System.MACOS, SETS["arm-dotprod"]),
    "Windows-avx512": (System.WINDOWS, SETS["avx512-bf16"]),
    "Windows-plain": (System.WINDOWS, replace(SETS["plain"], machine="x86_64")),
}
MAGIC = {System.MACOS: b"\xcf\xfa\xed\xfe", System.WINDOWS: b"MZ"}
# A thread that Python has not started has only 512 KiB on macOS, and the pool's job takes 64.
STACK_FLAGS = ("-Werror=frame-larger-than", f"-Wframe-larger-than={440 << 10}")
# Without optimizing, inlining would take tens of gigabytes, and zig would add its sanitizer.
QUICK_FLAGS = ("-O0", "-g0", "-Dalways_inline=unused", "-fno-sanitize=undefined")
SHARED = {
    "driver": catalog.driver_source,
    "loading": catalog.loading_source,
    "operators": catalog.operators_source,
    "attention": lambda: catalog.attention_source(KvLayer(1, 128, 128, SCALED_FLOAT16)),
    "latent": lambda: catalog.attention_source(
        KvLayer(1, 576, 512, "float32", values_are_keys=True)
    ),
}


def every_matmul():
    for format in catalog.every_format():
        for activations in ACTIVATIONS if catalog.can_round_activations(format) else ["exact"]:
            yield format, activations


def optimized_matmuls():
    """All of them take three minutes for each target, so CI optimizes only one."""
    matmuls = every_matmul() if IS_EXHAUSTIVE else [("q4_k/mma16", "int8")]
    return [(target, *matmul) for matmul in matmuls for target in TARGETS]


def assert_builds(target, source, flags=STACK_FLAGS):
    pytest.importorskip("ziglang")
    system, instructions = TARGETS[target]
    zig = replace(compiler.find_compilers()[-1], system=system)
    checked = replace(instructions, flags=(*instructions.flags, *flags))
    assert zig.build(source, checked).startswith(MAGIC[system])


@pytest.mark.matrix
@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize("target", ["M2", "Windows-plain"])
def test_the_libraries_of_every_model_compile_and_link(target, name):
    assert_builds(target, SHARED[name]())


@pytest.mark.matrix
@pytest.mark.parametrize(("target", "format", "activations"), optimized_matmuls())
def test_a_matmul_compiles_and_links(target, format, activations):
    assert_builds(target, catalog.matmul_source(format, activations))


@pytest.mark.matrix
@pytest.mark.parametrize("target", ["M2", "Windows-plain"])
def test_every_matmul_compiles_and_links_without_optimizing(target):
    """One library has them all, so that what they share is compiled once."""
    types = [LAYOUTS[name].contract.type for name in catalog.every_format() if name in LAYOUTS]
    parts = [catalog.joined("quantized.h", "unquantized.h"), decoder_source(types)]
    for number, matmul in enumerate(every_matmul()):
        export = catalog.matmul_source(*matmul).splitlines()[-1]
        parts.append(export.replace("Kernel kernel", f"Kernel kernel_{number}"))
    assert_builds(target, "\n".join(parts), QUICK_FLAGS)


@pytest.mark.parametrize(
    ("system", "cxx", "first"),
    [
        (System.MACOS, "", "ziglang"),
        (System.MACOS, "g++", "g++"),
        (System.WINDOWS, "g++", "ziglang"),
    ],
)
def test_the_first_compiler(monkeypatch, system, cxx, first):
    pytest.importorskip("ziglang")
    monkeypatch.setattr(compiler, "SYSTEM", system)
    monkeypatch.setenv("CXX", cxx)
    assert compiler.find_compilers()[0].name == first


def test_windows_refuses_a_driver_that_is_too_old_for_cupy(monkeypatch):
    def give_version(pointer):
        pointer._obj.value = 12090

    driver = SimpleNamespace(cuDriverGetVersion=give_version)
    monkeypatch.setattr(libraries, "SYSTEM", System.WINDOWS)
    monkeypatch.setattr(libraries, "driver_library", lambda: driver)
    libraries.require_driver(12)
    with pytest.raises(DeviceError, match="no driver for CUDA 13"):
        libraries.require_driver(13)


def test_a_macs_performance_cores_and_features(monkeypatch):
    def number(value):
        return value.to_bytes(4, "little")

    facts = {
        "hw.nperflevels": number(2),
        "hw.perflevel0.name": b"Performance\0",
        "hw.perflevel0.physicalcpu": number(8),
        "hw.perflevel1.name": b"Efficiency\0",
        "hw.perflevel1.physicalcpu": number(2),
        "hw.optional.arm.FEAT_DotProd": number(1),
        "hw.optional.arm.FEAT_I8MM": number(0),
    }
    with monkeypatch.context() as patch:
        patch.setattr(processor, "_sysctl", lambda name: facts.get(name, b""))
        patch.setattr(sys, "platform", "darwin")
        found = (processor.performance_cores(set(range(10))), processor.cpu_features.__wrapped__())
    assert found == (8, {"asimddp"})


@pytest.mark.parametrize(("cpus", "count"), [(range(20), 6), ([0, 1, 2, 15], 2), ([12, 13, 14], 3)])
def test_windows_performance_cores(cpus, count):
    """Six cores with hyperthreads, and eight efficiency cores."""
    cores = [(1, {2 * core, 2 * core + 1}) for core in range(6)]
    cores += [(0, {cpu}) for cpu in range(12, 20)]
    assert processor._cores_of_the_fastest_class(cores, set(cpus)) == count
