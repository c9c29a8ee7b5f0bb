"""How many threads the CPU uses, and callers that are threads or forked children."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from qpack.loaders.cpu import cgroups, threads
from tests.support.cpu import load_on_cpu
from tests.support.models import random_blocks
from tests.support.products import activations, same_bits

INPUTS = [activations(batch, 1024, dtype="float32") for batch in (1, 3, 40, 2)]


@pytest.fixture
def weight(tmp_path):
    return load_on_cpu(tmp_path, {"w": random_blocks("Q4_K", 512, 1024)}, threads=3)["w"]


def test_several_python_threads_multiply_at_once(weight):
    expected = [weight.matmul(x) for x in INPUTS]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(same_bits, pool.map(weight.matmul, INPUTS * 25), expected * 25))


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_forked_child_multiplies_after_its_parent_has(weight, library, request):
    x = INPUTS[2]
    if library == "torch":
        torch = pytest.importorskip("torch")
        request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
        torch.set_num_threads(3)
        x = torch.from_numpy(x)
    expected = weight.matmul(x).tolist()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(weight.matmul(x).tolist() != expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    "files, variable, count",
    [
        ({}, None, 4),
        ({}, "3,2", 3),
        ({}, "many", 4),
        ({"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, None, 2),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "10"}, None, 4),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "30", "cpu,cpuacct/cpu.cfs_period_us": "10"}, None, 3),
    ],
)
def test_the_default_is_the_physical_cores_that_may_be_used(
    tmp_path, monkeypatch, files, variable, count
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files["proc/self/cgroup"] = "4:cpu,cpuacct:/\n0::/a/b\n"
    for cpu in range(16):
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = (
            f"{cpu % 8},{cpu % 8 + 8}"
        )
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3, 8, 9})
    monkeypatch.setenv("OMP_NUM_THREADS", variable or "")
    assert threads.thread_count() == count
