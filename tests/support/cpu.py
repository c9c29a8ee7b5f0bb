"""Shared steps of the tests of the CPU's kernels."""

import numpy as np

import qpack
from testing.products import make_artifact

# The most relative error that any one token may have, for each kind of activations.
LIMITS = {"exact": 5e-6, "int8": 2e-2}


def load_on_cpu(folder, tensors, **options):
    return qpack.load(make_artifact(folder, tensors), "cpu", **options)


def worst_error(found, expected):
    assert found.shape == expected.shape
    return (np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
