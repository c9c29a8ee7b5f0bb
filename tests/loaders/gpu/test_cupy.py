"""CuPy's streams, graphs and memory, on a GPU or the stand-in runtime."""

import numpy as np
import pytest

import qpack
from qpack.format_spec.base.limits import MIB
from testing.gpus import cuda_device, real_gpu
from testing.models import random_blocks
from testing.products import activations, make_artifact, same_bits

pytestmark = pytest.mark.skipif(cuda_device() is None, reason="needs CUDA: see `make test-cuda`")
TENSORS = {"q": random_blocks("Q4_K", 512, 1024), "v": random_blocks("Q6_K", 100, 1024)}


@pytest.mark.parametrize("batch", [1, 16, 64, 300])
def test_every_call_replays_from_a_graph(gpu, tmp_path, batch):
    cupy, model = gpu.xp, gpu.load(make_artifact(tmp_path, TENSORS))
    layer = qpack.fuse(model.values())
    x, bias, ids = cupy.zeros((batch, 1024), "float16"), cupy.ones(612, "float16"), cupy.arange(3)

    def step():
        return [layer.matmul(x, bias), layer.argmax(x), *layer.topk(x, 4), model["v"].rows(ids)]

    with cupy.cuda.Stream() as stream:
        step()
        stream.begin_capture()
        results = step()
        graph = stream.end_capture()
        x[...] = gpu.put(activations(batch, 1024))
        ids += 5
        graph.launch(stream)
        for replayed, direct in zip(results, step(), strict=True):
            assert same_bits(replayed.get(), direct.get())


@pytest.mark.parametrize("batch", [1, 300])
def test_work_waits_its_turn_on_the_caller_s_stream(gpu, tmp_path, batch):
    cupy, weight = gpu.xp, gpu.load(make_artifact(tmp_path, TENSORS))["q"]
    given = gpu.put(activations(batch, 1024))
    expected, x = weight.matmul(given).get(), cupy.zeros_like(given)
    # The stand-in's streams are late without being kept busy.
    busy = cupy.zeros(64 * MIB if real_gpu() else 1)
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(100):
            busy += 1
        x[...] = given
        assert same_bits(weight.matmul(x).get(), expected)


def test_a_bad_id_in_a_device_array_gives_nan(gpu, tmp_path):
    rows = gpu.load(make_artifact(tmp_path, TENSORS))["q"].rows(gpu.put(np.array([512, 0])))
    assert np.isnan(rows.get()).all(axis=1).tolist() == [True, False]


def test_numpy_activations_are_refused(gpu, tmp_path):
    with pytest.raises(qpack.QpackError, match="must be a CuPy array"):
        gpu.load(make_artifact(tmp_path, TENSORS))["q"].matmul(activations(1, 1024))


def test_more_than_the_gpu_holds_is_refused(gpu):
    with gpu.device.active(), pytest.raises(qpack.QpackError, match="out of GPU memory"):
        gpu.device.allocate(1 << 44, "a test")
