"""The interpreter against the answers that real GPUs gave, and that comparison's own teeth."""

import sys

import numpy as np
import pytest

from tests.support.commands import ROOT
from tools import instruction_answers
from tools.instruction_answers import answer, questions, record

RECORDS = sorted(ROOT.glob("fixtures/hardware/*.npz"))


@pytest.fixture
def device(interpreter):
    gpu = interpreter()
    gpu.launches_unchecked = True
    return gpu.device


def disagreements(path, device):
    """Rounded sums need only be as good as those that the kernels are tested to survive."""
    for name, rows in np.load(path).items():
        inputs, recorded = rows[:, :10].copy(), rows[:, 10:].copy()
        device.truncate_mma_bits = None
        exact = answer(device, name, inputs)
        if name.startswith("mma"):
            exact, recorded = exact.view(np.float32), recorded.view(np.float32)
        if name.endswith("rounded"):
            device.truncate_mma_bits = 23
            worst = answer(device, name, inputs).view(np.float32)
            agrees = np.linalg.norm(recorded - exact) <= np.linalg.norm(worst - exact)
        else:
            agrees = np.array_equal(recorded, exact)
        if not agrees:
            yield name


@pytest.mark.parametrize("path", RECORDS, ids=lambda path: path.stem)
def test_the_interpreter_gives_the_answers_of_each_recorded_gpu(device, path):
    assert list(disagreements(path, device)) == []


@pytest.mark.parametrize("bits, expected", [(25, []), (23, []), (22, ["mma_f16 rounded"])])
def test_only_coarser_sums_than_the_kernels_allow_for_disagree(device, tmp_path, bits, expected):
    device.truncate_mma_bits = bits
    assert list(disagreements(record(device, tmp_path), device)) == expected


def test_a_gpu_that_flushed_subnormals_would_disagree(device, tmp_path, monkeypatch):
    def flushing(device, name, inputs):
        inputs = inputs.copy()
        if name.startswith("mma_f16"):
            halves = inputs.view(np.float16)[:, :12]
            halves[np.abs(halves) < np.finfo(np.float16).smallest_normal] = 0
        return answer(device, name, inputs)

    monkeypatch.setattr(instruction_answers, "answer", flushing)
    found = [name.split()[1] for name in disagreements(record(device, tmp_path), device)]
    assert found == ["subnormal_codes", "all_subnormal", "rounded"]


def test_one_wrong_bit_disagrees_in_every_exact_case(device, tmp_path):
    cases = dict(np.load(path := record(device, tmp_path)))
    for rows in cases.values():
        rows[-1, -1] ^= 1
    np.savez(path, **cases)
    assert list(disagreements(path, device)) == [n for n in questions() if "rounded" not in n]


def test_nothing_is_recorded_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(instruction_answers, "real_gpu", lambda: None)
    monkeypatch.setattr(sys, "argv", ["record", str(tmp_path)])
    with pytest.raises(SystemExit, match="needs a GPU"):
        instruction_answers.main()
    assert list(tmp_path.iterdir()) == []
