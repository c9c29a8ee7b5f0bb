"""The first release, from git, opens what is written today; and today's code, what it wrote."""

import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

import qpack
from testing.products import (
    EXACT,
    activations,
    relative_error,
    same_bits,
    true_product,
)

RELEASE = "13a9d9f"
ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "fixtures" / "golden" / "more-types.gguf"
VALUES = {
    tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type)
    for tensor in gguf.GGUFReader(SOURCE).tensors
}
NEVER_PACKED = "output.weight"

LOAD = """
import sys
import numpy as np
import qpack

with qpack.load(sys.argv[1], "cpu") as model:
    np.savez(sys.argv[2], **{name: weight.dequantize() for name, weight in model.items()})
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Runs Python with the release in place of this checkout."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs the git history")
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)

    def run(*arguments):
        command = [sys.executable, *arguments]
        path = {"PYTHONPATH": str(folder)}
        done = subprocess.run(
            command, cwd=folder, env=os.environ | path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done

    assert run("-c", "import qpack; print(qpack.__file__)").stdout.startswith(str(folder))
    return run


@pytest.fixture
def source(tmp_path):
    (copy := tmp_path / SOURCE.name).write_bytes(SOURCE.read_bytes())
    return copy


@pytest.fixture
def todays(source, mode):
    options = {} if mode == "plain" else {mode: True}
    qpack.convert(source, artifact := source.with_suffix(".qpack"), arch="sm_90", **options)
    return artifact


@pytest.mark.parametrize("mode", ["plain", "compress", "weightless"])
def test_it_unpacks_and_loads_layouts_that_it_never_knew(release, todays, tmp_path):
    release("-m", "qpack", "unpack", todays, "-o", tmp_path / "back.gguf")
    assert (tmp_path / "back.gguf").read_bytes() == SOURCE.read_bytes()
    release("-c", LOAD, todays, tmp_path / "values.npz")
    found = np.load(tmp_path / "values.npz")
    for name, values in VALUES.items():
        assert same_bits(found[name], values)


@pytest.mark.parametrize("flags", [[], ["--weightless"]], ids=["plain", "weightless"])
@pytest.mark.parametrize("on_mismatch, path", [("raw", "raw"), ("repack", "replayed")])
def test_what_it_left_raw_runs_raw_or_is_packed(release, gpu, source, flags, on_mismatch, path):
    artifact = source.with_suffix(".qpack")
    release("-m", "qpack", "convert", source, "-o", artifact, "--arch", "sm_90", *flags)
    model = gpu.load(artifact, on_mismatch=on_mismatch)
    for name, values in VALUES.items():
        weight = model[name]
        assert weight.path == ("raw" if name == NEVER_PACKED else path)
        assert ("repack" in weight.reason) == (on_mismatch == "raw" and name != NEVER_PACKED)
        assert same_bits(gpu.get(weight.dequantize()), values)
        weight, values = (weight[1], values[1]) if values.ndim == 3 else (weight, values)
        x = activations(2, values.shape[1])
        y = gpu.get(weight.matmul(gpu.put(x), dtype="float32"))
        assert relative_error(y, true_product(x, values)) < EXACT
