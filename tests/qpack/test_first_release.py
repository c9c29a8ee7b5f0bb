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
    ROUNDED,
    activations,
    relative_error,
    same_bits,
    true_product,
)
from testing.ptx import nvrtc

RELEASE = "13a9d9f"
ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "fixtures" / "golden" / "more-types.gguf"
VALUES = {
    tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type)
    for tensor in gguf.GGUFReader(SOURCE).tensors
}
NEVER_PACKED = "output.weight"
each_mode = pytest.mark.parametrize("mode", ["plain", "compress", "weightless"])

LOAD_ON_ITS_INTERPRETER = """
import sys
import numpy as np
import qpack
from qpack.loaders import devices
from tests.interpreted_device import InterpretedDevice

device = InterpretedDevice()
devices.open_gpu = lambda index: device
with qpack.load(sys.argv[1], "cuda") as model:
    found = {name: weight.dequantize() for name, weight in model.items()}
    for name, weight in model.items():
        matrix, x = weight[1] if weight.shape[2:] else weight, np.eye(weight.shape[-1], dtype="f4")
        found[f"{name} used"] = matrix.matmul(x).T
    np.savez(sys.argv[2], **found)
    print(*(weight.type for weight in model.values() if weight.path == "raw"))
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
        command, path = [sys.executable, *arguments], {"PYTHONPATH": str(folder)}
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


@each_mode
def test_it_unpacks_layouts_that_it_never_knew(release, todays, tmp_path):
    release("-m", "qpack", "unpack", todays, "-o", tmp_path / "back.gguf")
    assert (tmp_path / "back.gguf").read_bytes() == SOURCE.read_bytes()


@pytest.mark.skipif(not nvrtc.is_installed(), reason="its interpreter needs NVRTC 12")
@each_mode
def test_it_loads_them_through_its_fallback_and_says_so(release, todays, tmp_path):
    done = release("-c", LOAD_ON_ITS_INTERPRETER, todays, tmp_path / "values.npz")
    assert "FallbackWarning" in done.stderr
    assert done.stdout.split() == ["Q4_0", "Q5_1"]
    found = np.load(tmp_path / "values.npz")
    for name, values in VALUES.items():
        assert same_bits(found[name], values)
        used = values[1] if values.ndim == 3 else values
        assert relative_error(found[f"{name} used"], used) < ROUNDED["float16"]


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
