"""Shared steps of the tests that load weights and multiply by them."""

import ml_dtypes
import numpy as np

import qpack
from .models import random_blocks, write_gguf

DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32}
EXACT = 1e-4
ROUNDED = {"float16": 1e-3, "bfloat16": 4e-3, "float32": 1e-4}


def activations(*shape, dtype="float16", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(DTYPES[dtype])


def true_product(x, values):
    return x.astype(np.float64) @ values.astype(np.float64).T


def relative_error(found, expected):
    assert found.shape == expected.shape
    return np.linalg.norm(found.astype(np.float64) - expected) / np.linalg.norm(expected)


def same_bits(found, expected):
    return (found.shape, found.dtype, found.tobytes()) == (
        expected.shape,
        expected.dtype,
        expected.tobytes(),
    )


def make_artifact(folder, tensors, **options):
    """model.qpack, with model.gguf beside it."""
    qpack.convert(write_gguf(folder / "model.gguf", tensors), folder / "model.qpack", **options)
    return folder / "model.qpack"


def load_in_layout(gpu, folder, tensors, variant):
    """Load from an artifact that puts every tensor in this variant of its type."""
    if variant == "raw":
        tensors = tensors | {"packed": random_blocks("Q8_0", 16, 32)}
    options = {
        "mma16": {"arch": "sm_75"},
        "row32": {"arch": "sm_70"},
        "row32-wide": {"arch": "sm_70", "scales": "wide"},
        "raw": {"arch": "sm_75", "only": "packed"},
    }[variant]
    arch = "sm_70" if variant.startswith("row32") else None
    model = gpu.load(make_artifact(folder, tensors, **options), arch=arch)
    for tensor in model.report.tensors:
        if tensor.name != "packed":
            assert tensor.path == ("raw" if variant == "raw" else "packed")
            assert tensor.layout == f"{tensor.type.lower()}/{variant}"
    return model


def random_ids(tokens, chosen, experts):
    return np.random.default_rng(tokens).random((tokens, experts)).argsort()[:, :chosen].copy()
