"""Weights in host memory: where they go, and that nothing is left behind."""

import warnings

import numpy as np
import pytest

import qpack
from qpack.loaders.gpu.offload import host_memory
from tests import ptx
from tests.standin.machine import machine
from tests.support.files import forge
from tests.support.models import random_blocks, write_gguf
from tests.support.products import activations, make_artifact, same_bits

TABLE, EXPERTS = "token_embd.weight", ["blk.0.ffn_up_exps.weight", "blk.1.ffn_up_exps.weight"]
DENSE = ["output.weight", "blk.0.attn_q.weight", "blk.1.attn_k_b.weight"]
TENSORS = {
    TABLE: random_blocks("Q4_K", 64, 256),
    "output_norm.weight": random_blocks("F32", 256),
    DENSE[0]: random_blocks("Q6_K", 64, 256),
    DENSE[1]: random_blocks("F16", 32, 256),
    DENSE[2]: random_blocks("Q8_0", 2, 16, 256),
    EXPERTS[0]: random_blocks("Q4_K", 6, 32, 256),
    EXPERTS[1]: random_blocks("Q6_K", 6, 32, 256),
}


def size_of(*names):
    return sum(-(-TENSORS[name].data.nbytes // 256) * 256 for name in names)


WHOLE = size_of(*TENSORS)


def load_quietly(gpu, path, limit):
    with warnings.catch_warnings(record=True, action="always") as said:
        return gpu.load(path, gpu_memory=limit), [str(one.message) for one in said]


@pytest.mark.parametrize(
    ("limit", "pinned"),
    [
        (WHOLE, []),
        (WHOLE - 1, [TABLE]),
        (WHOLE - size_of(TABLE) - 1, [TABLE, *EXPERTS]),
        (WHOLE - size_of(TABLE, *EXPERTS), [TABLE, *EXPERTS]),
        (WHOLE - size_of(TABLE, *EXPERTS) - 1, [TABLE, *EXPERTS, DENSE[2]]),
        ("1KiB", [TABLE, *EXPERTS, *DENSE]),
        (0, list(TENSORS)),
    ],
)
def test_an_embedding_goes_first_then_experts_and_dense_matrices_last(
    interpreter, tmp_path, limit, pinned
):
    gpu = interpreter()
    model, said = load_quietly(gpu, make_artifact(tmp_path, TENSORS), limit)
    report = model.report
    assert {one.name for one in report.tensors if one.home == "pinned"} == set(pinned)
    assert report.host_bytes == sum(TENSORS[name].data.nbytes for name in pinned)
    assert gpu.device.mapped == size_of(*pinned)
    assert gpu.device.used <= max(1024 if limit == "1KiB" else limit, 256)
    assert report.nbytes + report.expert_cache_bytes == pytest.approx(gpu.device.used, abs=512)
    assert ["cross the bus at every token" in text for text in said] == [True] * (
        DENSE[2] in pinned
    )
    assert ("in host memory" in str(report)) == bool(pinned)
    model.close()
    assert (gpu.device.used, gpu.device.mapped) == (0, 0)


def test_a_tied_embedding_counts_as_a_dense_matrix(interpreter, tmp_path):
    path = make_artifact(tmp_path, {name: TENSORS[name] for name in (TABLE, *EXPERTS)})
    report = interpreter().load(path, gpu_memory=size_of(*EXPERTS)).report
    assert [one.home for one in report.tensors] == ["gpu", "pinned", "pinned"]


@pytest.mark.parametrize("options", [{}, {"weightless": True}, {"arch": "sm_70"}, {"only": TABLE}])
def test_every_call_gives_the_same_bits_from_host_memory(gpu, tmp_path, options):
    path = make_artifact(tmp_path, TENSORS, **options)
    whole, offloaded = (load_quietly(gpu, path, limit)[0] for limit in (None, 0))

    def results(model):
        for name in DENSE[:2]:
            yield from (model[name].matmul(gpu.put(activations(n, 256))) for n in (1, 300))
        yield model[TABLE].rows(gpu.put(np.array([63, 0])))
        yield model[EXPERTS[1]][4].matmul(gpu.put(activations(2, 256)))
        yield from (weight.dequantize() for weight in model.values())

    for expected, found in zip(results(whole), results(offloaded), strict=True):
        assert same_bits(gpu.get(found), gpu.get(expected))
    for name, blocks in TENSORS.items():
        assert same_bits(gpu.get(offloaded[name].raw_blocks()), blocks.data)


def test_only_an_offload_that_was_asked_for_happens(interpreter, tmp_path):
    gpu, path = interpreter(capacity=WHOLE - 1), make_artifact(tmp_path, TENSORS)
    with pytest.raises(qpack.QpackError, match=r"out of GPU memory.*gpu_memory="):
        gpu.load(path)
    assert qpack.load(path, "cpu", gpu_memory=0).report.host_bytes == 0
    with pytest.raises(qpack.QpackError, match="'most' is not a size"):
        gpu.load(path, gpu_memory="most")


@pytest.mark.parametrize(
    "files",
    [
        {"meminfo": "MemAvailable:  2 kB"},
        {"memory.max": "4096", "memory.stat": "anon 2048\nanon_thp 99"},
        {"memory/memory.limit_in_bytes": "4096", "memory/memory.stat": "total_rss 2048"},
    ],
    ids=["free memory", "cgroup v2", "cgroup v1"],
)
def test_a_host_without_room_is_refused_before_the_load(interpreter, tmp_path, monkeypatch, files):
    (tmp_path / "memory").mkdir()
    for name, text in ({"meminfo": "MemAvailable: 999999 kB", "memory.max": "max"} | files).items():
        (tmp_path / name).write_text(f"{text}\nMemTotal: 999999 kB" if name == "meminfo" else text)
    monkeypatch.setattr(host_memory, "MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(host_memory, "CGROUP", tmp_path)
    gpu = interpreter()
    with pytest.raises(qpack.QpackError, match=rf"{size_of(TABLE):,} bytes.*2,048 bytes"):
        gpu.load(make_artifact(tmp_path, TENSORS), gpu_memory=WHOLE - 1)
    assert (gpu.device.uploaded, gpu.device.used, gpu.device.mapped) == (0, 0, 0)


@pytest.mark.standin
def test_memory_that_cannot_be_pinned_is_refused_and_closing_unpins(gpu, tmp_path, monkeypatch):
    path, heap = make_artifact(tmp_path, TENSORS), machine.gpus[0].heap
    before = set(heap.mapped)
    with gpu.load(path, gpu_memory=WHOLE - 1):
        assert len(heap.mapped.keys() - before) == 1
    assert heap.mapped.keys() <= before
    monkeypatch.setattr(machine, "pinnable_bytes", 0)
    with pytest.raises(qpack.QpackError, match=rf"{size_of(TABLE):,} bytes.*cannot be pinned"):
        gpu.load(path, gpu_memory=WHOLE - 1)


def test_a_failed_load_gives_everything_back(interpreter, tmp_path):
    gpu, path = interpreter(), make_artifact(tmp_path, TENSORS, weightless=True)
    forge.flip_bit(tmp_path / "model.gguf", (tmp_path / "model.gguf").stat().st_size - 500)
    with pytest.raises(qpack.QpackError, match=EXPERTS[1]):
        gpu.load(path, gpu_memory=WHOLE - size_of(*EXPERTS))
    assert (gpu.device.used, gpu.device.mapped) == (0, 0)


def test_the_interpreter_faults_on_host_memory_that_was_not_mapped(
    interpreter, tmp_path, monkeypatch
):
    gpu, path = interpreter(), write_gguf(tmp_path / "model.gguf", TENSORS)
    map_host = gpu.device.map_host

    def at_the_host_s_address(memory):
        mapping = map_host(memory)
        mapping.address = memory.ctypes.data
        return mapping

    monkeypatch.setattr(gpu.device, "map_host", at_the_host_s_address)
    with pytest.raises(ptx.Fault, match="out-of-bounds global"):
        gpu.load(path, gpu_memory=WHOLE - 1)
