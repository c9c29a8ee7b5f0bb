"""Which layouts, kernels and GPUs each test run takes, since all of them take too long."""

import os

import pytest

from qpack.format_spec.layouts.shipped import LAYOUTS

# Compile every kernel for every GPU, and check every kernel's answer.
IS_EXHAUSTIVE = bool(os.environ.get("QPACK_TEST_EVERY_KERNEL"))

# The GPUs that kernels are compiled for.
ARCHS = (70, 75, 80, 86, 89, 90, 100, 120)
# Between them, these take every reader, engine and pipeline, and blocks of both sizes.
CORE = ("q4_k/mma16", "q6_k/mma16", "q8_0/mma16", "q6_k/raw", "q4_k/row32-wide")
# What a load on a recent GPU gives each type.
USUAL = {layout.contract.type: name for name, layout in LAYOUTS.items() if "row32" not in name}


def case(*values, name, is_core):
    return pytest.param(*values, id=name, marks=() if is_core else pytest.mark.matrix)


def layouts(names=LAYOUTS, core=CORE):
    """Parametrizes a test. Those outside the core are for `make test-matrix`."""
    cases = [case(LAYOUTS[name], name=name, is_core=name in core) for name in names]
    return pytest.mark.parametrize("layout", cases)
