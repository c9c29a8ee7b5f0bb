"""The CPU's name, instructions and cores."""

import ctypes
import os
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache

import psutil

from . import cgroups

if sys.platform == "win32":
    import winreg

    from . import win32

# The leaf, subleaf, register and bit at which x86's CPUID tells of each feature.
_CPUID_BITS = {
    "fma": (1, 0, "ecx", 12),
    "f16c": (1, 0, "ecx", 29),
    "avx2": (7, 0, "ebx", 5),
    "avx512f": (7, 0, "ebx", 16),
    "avx512dq": (7, 0, "ebx", 17),
    "avx512bw": (7, 0, "ebx", 30),
    "avx512vl": (7, 0, "ebx", 31),
    "avx512_vnni": (7, 0, "ecx", 11),
    "avx512_bf16": (7, 1, "eax", 5),
    "avx_vnni": (7, 1, "eax", 4),
}
# The registers that the system must save for a thread, as bits of XCR0.
_AVX_STATE = 0b100
_AVX512_STATE = 0b11100100
_MACOS_FEATURES = {
    "asimddp": "hw.optional.arm.FEAT_DotProd",
    "i8mm": "hw.optional.arm.FEAT_I8MM",
    "avx2": "hw.optional.avx2_0",
    "fma": "hw.optional.fma",
    "f16c": "hw.optional.f16c",
}


@cache
def machine() -> str:
    """This process's architecture, by Linux's name for it."""
    if sys.platform == "win32":
        name = sysconfig.get_platform().removeprefix("win-")
    else:
        name = os.uname().machine
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def cpu_name() -> str:
    """Virtual machines often hide the product's number, so the family and the model are added."""
    if sys.platform == "win32":
        path = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
            product, _ = winreg.QueryValueEx(key, "ProcessorNameString")
            model, _ = winreg.QueryValueEx(key, "Identifier")
        return f"{product.strip()} ({model})"
    elif sys.platform == "darwin":
        return _sysctl_text("machdep.cpu.brand_string") or machine()
    else:
        facts = _cpuinfo()
        name = facts.get("model name", machine())
        if "cpu family" in facts:
            return f"{name} (family {facts['cpu family']}, model {facts.get('model')})"
        return name


@cache
def cpu_features() -> frozenset[str]:
    """The instructions that may be used, as /proc/cpuinfo names them."""
    if sys.platform == "win32":
        if machine() != "x86_64":
            return frozenset()
        last_leaf = win32.cpuid(0, 0)["eax"]
        saved = win32.kernel32.GetEnabledXStateFeatures()
        found = set()
        for name, (leaf, subleaf, register, bit) in _CPUID_BITS.items():
            state = _AVX512_STATE if name.startswith("avx512") else _AVX_STATE
            is_present = leaf <= last_leaf and win32.cpuid(leaf, subleaf)[register] >> bit & 1
            if is_present and saved & state == state:
                found.add(name)
        return frozenset(found)
    elif sys.platform == "darwin":
        return frozenset(name for name, key in _MACOS_FEATURES.items() if _sysctl_number(key))
    else:
        return frozenset(_cpuinfo().get("flags", _cpuinfo().get("Features", "")).split())


def allowed_cpus() -> set[int]:
    """The CPUs that this process may run on."""
    count = psutil.cpu_count() or 1
    # macOS has no affinity, and Windows' mask describes at most 64 CPUs.
    if sys.platform == "darwin" or (sys.platform == "win32" and count > 64):
        return set(range(count))
    else:
        return set(psutil.Process().cpu_affinity() or range(count))


def performance_cores(cpus: set[int]) -> int:
    """How many physical cores these CPUs have, without a hybrid CPU's efficiency cores.

    Hyperthreads share their core's vector units, and a slow core is the last to end each job, so
    either adds mostly waiting.
    """
    if sys.platform == "win32":
        return _cores_of_the_fastest_class(win32.processor_cores(), cpus)
    elif sys.platform == "darwin":
        levels = (f"hw.perflevel{level}" for level in range(_sysctl_number("hw.nperflevels")))
        fast_levels = (level for level in levels if _sysctl_text(f"{level}.name") != "Efficiency")
        count = sum(_sysctl_number(f"{level}.physicalcpu") for level in fast_levels)
        return count or psutil.cpu_count(logical=False) or 1
    else:
        fast = cpus - _efficiency_cpus(cpus) or cpus
        return len({_of_cpu(cpu, "topology/thread_siblings_list") or cpu for cpu in fast})


def _cores_of_the_fastest_class(cores: Iterable[tuple[int, set[int]]], cpus: set[int]) -> int:
    classes = [efficiency_class for efficiency_class, own in cores if own & cpus]
    return classes.count(max(classes)) if classes else 1


def _efficiency_cpus(cpus: set[int]) -> set[int]:
    """Linux lists Intel's, and gives Arm's cores a capacity."""
    found: set[int] = set()
    for span in cgroups.read_or_empty(cgroups.ROOT / "sys/devices/cpu_atom/cpus").split(","):
        if ends := [int(end) for end in span.split("-") if end.strip()]:
            found.update(range(ends[0], ends[-1] + 1))
    capacities = {cpu: int(_of_cpu(cpu, "cpu_capacity") or 0) for cpu in cpus}
    largest = max(capacities.values())
    return found | {cpu for cpu, capacity in capacities.items() if capacity < largest / 2}


def _of_cpu(cpu: int, name: str) -> str:
    return cgroups.read_or_empty(cgroups.ROOT / f"sys/devices/system/cpu/cpu{cpu}" / name)


@cache
def _cpuinfo() -> dict[str, str]:
    lines = cgroups.read_or_empty(cgroups.ROOT / "proc/cpuinfo").splitlines()
    fields = (line.partition(":") for line in lines)
    return {key.strip(): value.strip() for key, _, value in fields}


def _sysctl(name: str) -> bytes:
    """One of macOS's facts, or nothing if it has none of that name."""
    value = ctypes.create_string_buffer(256)
    nbytes = ctypes.c_size_t(len(value))
    sysctlbyname = ctypes.CDLL(None).sysctlbyname
    if sysctlbyname(name.encode(), value, ctypes.byref(nbytes), None, ctypes.c_size_t(0)):
        return b""
    return value.raw[: nbytes.value]


def _sysctl_number(name: str) -> int:
    return int.from_bytes(_sysctl(name), "little")


def _sysctl_text(name: str) -> str:
    return _sysctl(name).rstrip(b"\0").decode(errors="replace")
