"""Which vector instructions this CPU has, and the compiler flags that turn them on."""

import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True)
class InstructionSet:
    """One of the kernels' code paths. `features` are named as /proc/cpuinfo names them."""

    name: str
    machine: str
    features: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()


def _x86(name: str, *features: str) -> InstructionSet:
    features = ("avx2", "fma", "f16c", *features)
    flags = tuple(f"-m{feature.replace('_', '')}" for feature in features)
    return InstructionSet(name, "x86_64", features, flags)


_AVX512 = ("avx512f", "avx512bw", "avx512dq", "avx512vl")
# Fastest first.
INSTRUCTION_SETS = (
    _x86("avx512-vnni", *_AVX512, "avx512_vnni"),
    _x86("avx512", *_AVX512),
    _x86("avx-vnni", "avx_vnni"),
    _x86("avx2"),
    InstructionSet("arm-dotprod", "aarch64", ("asimddp",), ("-march=armv8.2-a+dotprod",)),
    InstructionSet("plain", platform.machine()),
)


@cache
def _cpuinfo() -> dict[str, str]:
    try:
        text = Path("/proc/cpuinfo").read_text(encoding="utf-8", errors="replace")
    except OSError:
        return {}
    fields = (line.partition(":") for line in text.splitlines())
    return {key.strip(): value.strip() for key, _, value in fields}


def cpu_name() -> str:
    """Virtual machines often hide the product's number, so the family and the model are added."""
    facts = _cpuinfo()
    name = facts.get("model name", platform.machine())
    if "cpu family" in facts:
        return f"{name} (family {facts['cpu family']}, model {facts.get('model')})"
    return name


def supported_instruction_sets() -> list[InstructionSet]:
    """Those that this CPU runs, fastest first."""
    present = set(_cpuinfo().get("flags", _cpuinfo().get("Features", "")).split())
    return [
        instructions
        for instructions in INSTRUCTION_SETS
        if instructions.machine == platform.machine() and present.issuperset(instructions.features)
    ]
