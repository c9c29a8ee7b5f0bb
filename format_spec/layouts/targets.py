"""GPU architectures, and the tile families that they run."""

import re

from qpack.format_spec.base.errors import UsageError

BFLOAT16_ARCH = 80
OLDEST_ARCH = 70
DEFAULT_ARCH = "sm_80"

# Fastest first, each with the oldest architecture that runs it.
FAMILIES = {"mma16": 75, "row32": OLDEST_ARCH}

_SERVED = {
    "mma16": "sm_75 and later (T4, A100, L4, H100, RTX 20 and later)",
    "row32": "sm_70 and later (made for V100; later GPUs are faster with mma16)",
}


def parse_arch(name: str) -> int:
    match = re.fullmatch(r"sm_([1-9][0-9]{1,2})[af]?", str(name))
    if match is None:
        raise UsageError(f"{name!r} is not a GPU architecture; write it like sm_80, or native")
    if int(match[1]) < OLDEST_ARCH:
        raise UsageError(f"{name} is too old: the kernels need sm_{OLDEST_ARCH} (V100) or later")
    return int(match[1])


def families_of(arch: int) -> list[str]:
    """The families that an architecture runs, fastest first."""
    return [family for family, oldest in FAMILIES.items() if arch >= oldest]


def gpus_that_run(family: str) -> str:
    return _SERVED.get(family, "none that this release knows; it loads as raw blocks")
