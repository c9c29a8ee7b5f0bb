"""Weights in host memory: where they go, and that nothing is left behind."""

import warnings

import numpy as np
import pytest

import qpack
from testing.models import random_blocks
from testing.products import activations, make_artifact, same_bits
from tests.support.files import forge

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


def test_a_failed_load_gives_everything_back(interpreter, tmp_path):
    gpu, path = interpreter(), make_artifact(tmp_path, TENSORS, weightless=True)
    forge.flip_bit(tmp_path / "model.gguf", (tmp_path / "model.gguf").stat().st_size - 500)
    with pytest.raises(qpack.QpackError, match=EXPERTS[1]):
        gpu.load(path, gpu_memory=WHOLE - size_of(*EXPERTS))
    assert (gpu.device.used, gpu.device.mapped) == (0, 0)
