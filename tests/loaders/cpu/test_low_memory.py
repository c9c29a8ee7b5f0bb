"""How much memory is free, and loads that have too little of it."""

import shlex

import psutil
import pytest

import qpack
from qpack.loaders.cpu.free_memory import available_memory, require_memory
from qpack.system import cgroups
from testing.models import random_blocks, write_gguf
from testing.products import activations, make_artifact, true_product
from tests.support.commands import run
from tests.support.cpu import LIMITS, worst_error

TENSORS = {
    "w": random_blocks("Q4_K", 100, 512),
    "grid": random_blocks("IQ2_XXS", 20, 512),
    "half": random_blocks("F16", 20, 512),
}
X = activations(2, 512, dtype="float32")
V1, V2 = "memory/slurm/job", "user.slice/job"


@pytest.fixture
def cgroup_files(tmp_path, monkeypatch):
    """Writes the cgroup files that a process two levels below V1 and V2 would see."""

    def write(files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        files["proc/self/cgroup"] = "4:memory:/slurm/job/step/task\n0::/user.slice/job/step/task"
        for name, text in files.items():
            (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "root" / name).write_text(f"{text}\n")
        monkeypatch.setattr(cgroups, "ROOT", tmp_path / "root")

    return write


@pytest.mark.parametrize(
    "files, available",
    [
        ({f"{V2}/step/task/memory.max": "max", f"{V2}/memory.max": 9000}, 9000),
        ({f"{V2}/memory.max": 9000, f"{V2}/memory.high": 8000, f"{V2}/memory.current": 500}, 7500),
        ({f"{V2}/memory.max": 9000, f"{V2}/memory.current": 9500}, 0),
        (
            {
                f"{V2}/step/memory.max": 6000,
                "user.slice/memory.max": 9000,
                "user.slice/memory.current": 8000,
                "user.slice/memory.stat": "anon 5000\nactive_file 1000\ninactive_file 2000",
            },
            4000,
        ),
        (
            {
                f"{V1}/step/task/memory.limit_in_bytes": 9223372036854771712,
                f"{V1}/memory.limit_in_bytes": 9000,
                f"{V1}/memory.usage_in_bytes": 8000,
                f"{V1}/memory.stat": "active_file 1\ntotal_active_file 50\ntotal_inactive_file 7",
            },
            1057,
        ),
        ({"memory/memory.limit_in_bytes": 9000}, 9000),
    ],
    ids=["ancestor", "high", "over", "cached files", "version 1", "container"],
)
def test_every_cgroup_above_the_process_limits_it(cgroup_files, files, available):
    cgroup_files(files)
    assert available_memory() == available
    require_memory(available, "the KV cache")
    with pytest.raises(qpack.DeviceError, match=r"memory for the KV cache.*cgroup"):
        require_memory(available + 1, "the KV cache")


def test_without_a_cgroup_the_machine_is_the_limit(cgroup_files):
    cgroup_files({})
    require_memory(1 << 20, "a little")
    with pytest.raises(qpack.DeviceError, match=r"is available$"):
        require_memory(psutil.virtual_memory().total, "all of it")


@pytest.mark.parametrize("name", ["model.gguf", "model.qpack"])
def test_a_gguf_with_no_room_for_a_copy_is_multiplied_where_it_lies(
    tmp_path, cgroup_files, monkeypatch, name
):
    make_artifact(tmp_path, TENSORS, weightless=True)
    cgroup_files({f"{V2}/memory.max": 1000})
    with pytest.warns(qpack.FallbackWarning, match=r"'w'.*free memory.*qpack convert") as caught:
        model = qpack.load(tmp_path / name, "cpu")
    assert [(tensor.path, tensor.home) for tensor in model.report.tensors] == [
        ("raw", "mapped"),
        ("raw", "mapped"),
        ("dense", "mapped"),
    ]
    for tensor, blocks in TENSORS.items():
        expected = true_product(X, blocks.values)
        assert worst_error(model[tensor].matmul(X), expected) < LIMITS["exact"]

    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    command = shlex.split(str(caught[0].message).split("`")[1])
    run(*command[1:])
    artifact = command[-1] if "-o" in command else "model.qpack"
    assert qpack.load(artifact, "cpu")["w"].path == "packed"


def test_a_mapped_gguf_that_changes_is_an_error(tmp_path, cgroup_files):
    path = write_gguf(tmp_path / "model.gguf", TENSORS)
    cgroup_files({f"{V2}/memory.max": 1000})
    with pytest.warns(qpack.FallbackWarning):
        weight = qpack.load(path, "cpu")["w"]
    write_gguf(path, TENSORS | {"w": random_blocks("Q4_K", 100, 512, seed=1)})
    with pytest.raises(qpack.DamageError, match="changed after it was loaded"):
        weight.matmul(X)


@pytest.mark.parametrize("options", [{"compress": True}, {"arch": "sm_70"}])
def test_what_can_be_neither_copied_nor_mapped_is_refused(tmp_path, cgroup_files, options):
    path = make_artifact(tmp_path, TENSORS, **options)
    cgroup_files({f"{V2}/memory.max": 1000})
    with pytest.raises(qpack.DeviceError, match=r"not enough memory.*qpack convert") as caught:
        qpack.load(path, "cpu")
    command = shlex.split(str(caught.value).split("`")[1])
    run(*command[1:])
    assert {tensor.home for tensor in qpack.load(command[-1], "cpu").report.tensors} == {"mapped"}
