"""Stacks of experts on a GPU."""

from typing import NoReturn

from qpack.format_spec.base.errors import UsageError


def GpuStacks(*_: object) -> NoReturn:
    raise UsageError("experts are routed only on the CPU")
