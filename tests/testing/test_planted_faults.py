"""The stand-in runtime catches planted faults. Each is planted in qpack's own code."""

import pytest
import torch

import qpack
from testing import standin
from testing.gpus import real_gpu
from testing.models import random_blocks
from testing.products import activations, make_artifact, same_bits
from tests.support.commands import run, run_json

pytestmark = pytest.mark.standin
TENSORS = {"w": random_blocks("Q4_K", 64, 256)}


@pytest.fixture
def weight(gpu, tmp_path):
    with gpu.load(make_artifact(tmp_path, TENSORS)) as model:
        yield model["w"]


def take(complaints):
    taken, complaints[:] = " ".join(complaints), []
    return taken


def plant(gpu, monkeypatch, fault):
    """`fault` gets each launch's stream, and may give another."""
    launch = gpu.device.launch

    def faulty(stream, *rest):
        other = fault(stream)
        launch(other if isinstance(other, int) else stream, *rest)

    monkeypatch.setattr(gpu.device, "launch", faulty)


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_launch_on_the_wrong_stream(gpu, weight, monkeypatch, library):
    def late_product():
        if library == "torch":
            with torch.cuda.stream(torch.cuda.Stream()):
                x = torch.from_numpy(activations(1, 256)).cuda()
                return weight.matmul(x + 0).cpu().numpy()
        with gpu.xp.cuda.Stream(non_blocking=True):
            return weight.matmul(gpu.put(activations(1, 256)) + 0).get()

    expected = gpu.get(weight.matmul(gpu.put(activations(1, 256))))
    assert same_bits(late_product(), expected)
    plant(gpu, monkeypatch, lambda stream: 0)
    assert not same_bits(late_product(), expected)


def test_a_pinned_buffer_refilled_too_early(gpu, tmp_path, monkeypatch, complaints):
    monkeypatch.setattr("qpack.format_spec.artifact.manifest.CHUNK_BYTES", 16 * 144)
    blocks = random_blocks("Q4_K", 16 * 20, 256)
    path = make_artifact(tmp_path, {"w": blocks})
    assert same_bits(gpu.load(path)["w"].raw_blocks().get(), blocks.data)
    wait, skipped = gpu.device.wait, iter(range(20))
    monkeypatch.setattr(gpu.device, "wait", lambda s: next(skipped, None) is None and wait(s))
    assert not same_bits(gpu.load(path)["w"].raw_blocks().get(), blocks.data)
    assert "refilled before its copy ran" in take(complaints)


@pytest.mark.parametrize(
    "fault, complaint",
    [
        (lambda runtime, stream: runtime.malloc(256), "an allocation during a capture"),
        (lambda runtime, stream: runtime.streamSynchronize(stream), "a wait for a stream"),
        (lambda runtime, stream: runtime.deviceSynchronize(), "a wait for the whole device"),
    ],
    ids=["allocation", "stream", "device"],
)
def test_what_a_capture_forbids(gpu, weight, monkeypatch, complaints, fault, complaint):
    x, runtime = gpu.put(activations(1, 256)), gpu.xp.cuda.runtime
    with gpu.xp.cuda.Stream(non_blocking=True) as stream:
        out = weight.matmul(x)
        plant(gpu, monkeypatch, lambda stream: fault(runtime, stream))
        stream.begin_capture(runtime.streamCaptureModeGlobal)
        with pytest.raises((qpack.QpackError, RuntimeError)):
            weight.matmul(x, out=out)
        with pytest.raises(runtime.CUDARuntimeError, match="Invalidated"):
            stream.end_capture()
    assert complaint in take(complaints)


def test_the_legacy_stream_during_a_blocking_stream_s_capture(gpu, weight, monkeypatch, complaints):
    x = gpu.put(activations(1, 256))
    with gpu.xp.cuda.Stream() as stream:
        weight.matmul(x)
        plant(gpu, monkeypatch, lambda stream: 0)
        stream.begin_capture()
        with pytest.raises((qpack.QpackError, RuntimeError)):
            weight.matmul(x)
        with pytest.raises(gpu.xp.cuda.runtime.CUDARuntimeError):
            stream.end_capture()
    assert "use of the legacy stream" in take(complaints)


def test_a_kernel_cannot_read_the_other_device(gpu, weight, monkeypatch, complaints):
    with gpu.xp.cuda.Device(1):
        x = gpu.put(activations(1, 256))
    monkeypatch.setattr(weight._backend.arrays_for(None), "_index", 1)
    monkeypatch.setattr(weight._backend.arrays_for(None), "stream", lambda: 0)
    with pytest.raises(gpu.xp.cuda.runtime.CUDARuntimeError):
        weight.matmul(x).get()
    assert "out-of-bounds" in take(complaints)


def test_a_call_that_it_lacks_is_a_complaint(gpu, complaints):
    with pytest.raises(gpu.xp.cuda.runtime.CUDARuntimeError):
        gpu.xp.cuda.runtime.mallocManaged(256)
    assert "has no cudaMallocManaged" in take(complaints)


def test_it_is_never_taken_for_a_gpu(gpu):
    assert real_gpu() is None and "not a GPU" in gpu.device.name
    assert "not a GPU" in torch.cuda.get_device_name()


def test_cublas_gets_32_mib_on_hopper(gpu, weight):
    weight.matmul(gpu.put(activations(260, 256)))
    assert (gpu.device.arch, standin.cublas.workspace_sizes[-1]) == (90, 32 << 20)


def test_qpack_doctor(gpu):
    found = run_json("doctor")
    assert found["ready"] and [f["subject"] for f in found["findings"] if not f["ok"]] == ["server"]
    text = run("doctor").stdout
    assert standin.NAME in text and "CUDA 13.0" in text and len(text.splitlines()) < 12
