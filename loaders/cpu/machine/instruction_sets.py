"""Which vector instructions this CPU has, and the compiler flags that turn them on."""

from dataclasses import dataclass, replace

from qpack.system.processor import cpu_features, cpu_name, machine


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
    _x86("avx512-bf16", *_AVX512, "avx512_vnni", "avx512_bf16"),
    _x86("avx512-vnni", *_AVX512, "avx512_vnni"),
    _x86("avx512", *_AVX512),
    _x86("avx-vnni", "avx_vnni"),
    _x86("avx2"),
    InstructionSet("arm-i8mm", "aarch64", ("asimddp", "i8mm"), ("-march=armv8.2-a+dotprod+i8mm",)),
    InstructionSet("arm-dotprod", "aarch64", ("asimddp",), ("-march=armv8.2-a+dotprod",)),
    InstructionSet("plain", machine()),
)


def supported_instruction_sets() -> list[InstructionSet]:
    """Those that this CPU runs, fastest first. kernels/vectors.h explains `AMD_CPU`."""
    tuning = ("-DAMD_CPU",) if "AMD" in cpu_name() else ()
    return [
        replace(instructions, flags=instructions.flags + tuning)
        for instructions in INSTRUCTION_SETS
        if instructions.machine == machine() and cpu_features().issuperset(instructions.features)
    ]
