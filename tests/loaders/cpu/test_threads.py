"""How many threads the CPU uses, and callers that are threads or forked children."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from resource import RLIM_INFINITY, RLIMIT_STACK, getrlimit, setrlimit

import psutil
import pytest

from qpack.loaders.cpu import threads
from qpack.system import cgroups
from qpack.system.processor import allowed_cpus, performance_cores
from testing.models import random_blocks
from testing.products import activations, make_artifact, same_bits
from tests.support.commands import NO_THREADS, ROOT, finish, start
from tests.support.cpu import load_on_cpu

INPUTS = [activations(batch, 1024, dtype="float32") for batch in (1, 3, 40, 2)]
CAPACITIES = {
    f"../../devices/system/cpu/cpu{cpu}/cpu_capacity": f"{capacity}\n"
    for cpu, capacity in {0: 1024, 1: 900, 2: 900, 3: 400, 8: 1024, 9: 900}.items()
}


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


_FORK = """
import os, signal, sys, torch, qpack
torch.set_num_threads(2)
weight = qpack.load(sys.argv[1], "cpu", threads=2)["w"]
x = torch.tensor([[1.0] * 1024] * 64, dtype=torch.float16)
{parent}
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(not weight.matmul(x).isfinite().all())
assert weight.matmul(x).isfinite().all()
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.parametrize("parent", ["weight.matmul(x)", "torch.ones(1 << 20).exp()"])
def test_a_forked_child_does_not_wait_for_its_parents_torch_threads(tmp_path, parent):
    pytest.importorskip("torch")
    path = make_artifact(tmp_path, {"w": random_blocks("Q4_K", 512, 1024)})
    subprocess.run([sys.executable, "-c", _FORK.format(parent=parent), path], cwd=ROOT, check=True)


@pytest.mark.parametrize("prelude", [NO_THREADS, ""], ids=["Python's", "any"])
def test_commands_work_where_no_thread_can_start(tmp_path, prelude):
    artifact = make_artifact(tmp_path, {"w": random_blocks("Q4_K", 512, 1024)})
    # Native threads take their stack's size from this limit.
    huge_stacks = None if prelude else partial(setrlimit, RLIMIT_STACK, (1 << 46, RLIM_INFINITY))
    if huge_stacks and getrlimit(RLIMIT_STACK)[1] != RLIM_INFINITY:
        pytest.skip("the stack has a hard limit")
    for command in (("verify", artifact), ("doctor", "--device", "cpu")):
        done = finish(start(*command, prelude=prelude, preexec_fn=huge_stacks))
        assert done.returncode == 0, done.stderr


def test_a_load_works_where_no_thread_can_start(tmp_path):
    make_artifact(tmp_path, {"w": random_blocks("Q4_K", 512, 1024)})
    code = f"{NO_THREADS}\nimport sys, qpack\nfor path in sys.argv[1:]: qpack.load(path, 'cpu')"
    paths = [tmp_path / "model.qpack", tmp_path / "model.gguf"]
    subprocess.run([sys.executable, "-c", code, *paths], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    "files, variable, count",
    [
        ({}, None, 4),
        ({}, "3,2", 3),
        ({"../../devices/cpu_atom/cpus": "2,3-7\n"}, None, 2),
        ({"../../devices/cpu_atom/cpus": "0-15\n"}, None, 4),
        (CAPACITIES, None, 3),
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
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: [0, 1, 2, 3, 8, 9])
    monkeypatch.setenv("OMP_NUM_THREADS", variable or "")
    assert threads.thread_count() == count


_BOUND = """
import os, sys
given = os.sched_getaffinity(0)
from qpack.loaders.cpu.threads import thread_count
expected = thread_count()
import numpy, qpack, torch
assert len(os.sched_getaffinity(0)) < len(given)
model = qpack.load(sys.argv[1], "cpu")
assert model.report.threads == expected
before = set(os.listdir("/proc/self/task"))
for _ in range(50):
    model["w"].matmul(numpy.ones((64, 1024), "float32"))
workers = set(os.listdir("/proc/self/task")) - before
assert workers and all(os.sched_getaffinity(int(worker)) == given for worker in workers)
"""


@pytest.mark.skipif(performance_cores(allowed_cpus()) < 2, reason="needs two cores")
def test_torch_binding_the_main_thread_takes_no_cores_away(tmp_path):
    path = make_artifact(tmp_path, {"w": random_blocks("Q4_K", 512, 1024)})
    environment = os.environ | {"OMP_PROC_BIND": "close", "OMP_NUM_THREADS": ""}
    subprocess.run([sys.executable, "-c", _BOUND, path], cwd=ROOT, env=environment, check=True)
