"""Where a model's weights live on the CPU, and what happens when their file changes."""

import os
import subprocess
import sys

import numpy as np
import pytest

import qpack
from qpack.format_spec.artifact.container import tensor_entry_name
from qpack.format_spec.store import Store
from testing.models import Blocks, random_blocks
from testing.products import activations, make_artifact, true_product
from tests.support.commands import ROOT
from tests.support.cpu import LIMITS, worst_error

BLOCKS, X = random_blocks("Q4_K", 100, 512), activations(2, 512, dtype="float32")
_PRIVATE_BYTES = """
import sys, torch, qpack, qpack.torch

def private():
    return 1024 * int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0])

def use(path):
    weights = qpack.load(path, "cpu")
    linears = [qpack.torch.Linear(weight) for weight in weights.values()]
    return weights, linears, [linear(torch.ones(linear.in_features)) for linear in linears]

use(sys.argv[1])
for path in sys.argv[2:]:
    before = private()
    held = use(path)
    print(private() - before)
"""


def flip_a_weight(path):
    with Store(path) as store:
        tensor = store.tensor("w")
        offset = store.chunk_offset(tensor_entry_name(tensor), tensor.chunks, 0) + 3000
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


@pytest.mark.parametrize(
    "options, name, path, home",
    [
        ({}, "model.qpack", "packed", "mapped"),
        ({}, "model.gguf", "replayed", "memory"),
        ({"weightless": True}, "model.qpack", "replayed", "memory"),
        ({"compress": True}, "model.qpack", "packed", "memory"),
        ({"arch": "sm_70"}, "model.qpack", "replayed", "memory"),
    ],
)
def test_every_kind_of_file_ends_as_tiles(tmp_path, options, name, path, home):
    make_artifact(tmp_path, {"w": BLOCKS}, **options)
    model = qpack.load(tmp_path / name, "cpu")
    assert [(t.path, t.home, t.layout) for t in model.report.tensors] == [
        (path, home, "q4_k/mma16")
    ]
    assert worst_error(model["w"].matmul(X), true_product(X, BLOCKS.values)) < LIMITS["exact"]


def test_an_artifact_takes_no_private_memory_and_a_gguf_one_copy(tmp_path):
    (tmp_path / "small").mkdir()
    large = Blocks("Q4_K", np.tile(random_blocks("Q4_K", 64, 4096).data, (128, 1)))
    paths = [make_artifact(tmp_path / "small", {"w": BLOCKS})]
    paths += [make_artifact(tmp_path, {f"w{i}": large for i in range(12)}), tmp_path / "model.gguf"]
    command = [sys.executable, "-c", _PRIVATE_BYTES, *paths]
    mapped, copied = map(int, subprocess.check_output(command, cwd=ROOT).split())
    size = paths[1].stat().st_size
    assert mapped < 0.1 * size and 0.9 * size < copied < 1.25 * size


def test_damage_fails_the_load(tmp_path):
    flip_a_weight(path := make_artifact(tmp_path, {"w": BLOCKS}))
    with pytest.raises(qpack.DamageError, match="tensor 'w'"):
        qpack.load(path, "cpu")


@pytest.mark.parametrize("change", [flip_a_weight, lambda path: os.truncate(path, 4096)])
@pytest.mark.parametrize("use", ["matmul", "argmax", "rows", "module"])
def test_a_mapped_file_that_changes_or_is_cut_is_an_error_at_each_use(tmp_path, change, use):
    weight = qpack.load(path := make_artifact(tmp_path, {"w": BLOCKS}), "cpu")["w"]
    if use == "module":
        call, given = qpack.torch.Linear(weight), pytest.importorskip("torch").from_numpy(X)
    else:
        call, given = getattr(weight, use), [1] if use == "rows" else X
    call(given)
    change(path)
    for _ in range(2):
        with pytest.raises(qpack.DamageError, match=r"model\.qpack"):
            call(given)
