"""Pinned host memory: its limits, its self-test, forks, and GPUs that have no other memory."""

import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import qpack
from qpack.format_spec.artifact import manifest
from qpack.format_spec.base.errors import DeviceError, FallbackWarning
from qpack.hf import from_pretrained
from qpack.loaders.cpu import free_memory
from qpack.loaders.gpu import discovery
from qpack.loaders.gpu.loading import weight_memory
from qpack.loaders.gpu.offload.host_self_test import require_host_memory
from qpack.system import cgroups
from testing import ptx
from testing.models import random_blocks, write_gguf
from testing.products import activations, make_artifact, same_bits
from testing.standin.machine import machine
from tests.support.commands import ROOT
from tests.support.language_models import FIXTURE

pytestmark = pytest.mark.filterwarnings("ignore:.*cross the bus at every token")

# Each is larger than the self-test's memory.
TENSORS = {f"blk.{i}.ffn_up_exps.weight": random_blocks("Q4_K", 4, 160, 512) for i in range(3)}
FIRST = next(iter(TENSORS))
EACH = TENSORS[FIRST].data.nbytes


@pytest.fixture
def path(tmp_path):
    return make_artifact(tmp_path, TENSORS)


def refuse_pinning(device, monkeypatch, after=0):
    """Only the first `after` registrations succeed."""
    map_host, granted = device.map_host, iter(range(after))

    def map_some(memory):
        if next(granted, None) is None:
            raise DeviceError("cudaErrorMemoryAllocation")
        return map_host(memory)

    monkeypatch.setattr(device, "map_host", map_some)


def map_other_pages(device, monkeypatch):
    map_host = device.map_host
    monkeypatch.setattr(device, "map_host", lambda memory: map_host(memory.copy()))


def refuse_the_weights(device, monkeypatch):
    refuse_pinning(device, monkeypatch, after=2)


FAULTS = [
    (refuse_pinning, "failed its self-test.*cannot be pinned"),
    (map_other_pages, "failed its self-test.*differs"),
    (refuse_the_weights, "loading .* cannot be pinned"),
]


@pytest.mark.parametrize(("fault", "cause"), FAULTS)
def test_cuda_refuses_a_load_that_cannot_offload(interpreter, path, monkeypatch, fault, cause):
    gpu = interpreter()
    fault(gpu.device, monkeypatch)
    with pytest.raises(DeviceError, match=cause):
        gpu.load(path, gpu_memory=0)
    assert (gpu.device.uploaded, gpu.device.used, gpu.device.mapped) == (0, 0, 0)
    assert gpu.load(path).report.host_bytes == 0


@pytest.mark.parametrize(("fault", "cause"), FAULTS)
def test_auto_says_so_and_takes_the_cpu(interpreter, path, monkeypatch, fault, cause):
    gpu, x = interpreter(), activations(2, 512).astype(np.float32)
    fault(gpu.device, monkeypatch)
    with pytest.warns(FallbackWarning, match=f"using the CPU, since .*{cause}"):
        model = qpack.load(path, "auto", gpu_memory=0)
    assert (gpu.device.used, gpu.device.mapped) == (0, 0)
    assert same_bits(model[FIRST][1].matmul(x), qpack.load(path, "cpu")[FIRST][1].matmul(x))


def test_from_pretrained_takes_the_cpu_too(interpreter, monkeypatch):
    gpu, ids = interpreter(), torch.tensor([[1, 2, 3]])
    refuse_the_weights(gpu.device, monkeypatch)
    with pytest.warns(FallbackWarning, match="using the CPU, since .*cannot be pinned"):
        model, _ = from_pretrained(FIXTURE, "auto", gpu_memory=0)
    assert model.dtype == torch.float32
    assert torch.equal(model(ids).logits, from_pretrained(FIXTURE, "cpu")[0](ids).logits)


def test_the_interpreter_faults_on_host_memory_that_was_not_mapped(interpreter, monkeypatch):
    device = interpreter().device
    map_host = device.map_host

    def at_the_host_s_address(memory):
        mapping = map_host(memory)
        mapping.address = memory.ctypes.data
        return mapping

    monkeypatch.setattr(device, "map_host", at_the_host_s_address)
    with pytest.raises(ptx.Fault, match="out-of-bounds global"):
        require_host_memory(device)


def limit_a_parent_cgroup(folder, monkeypatch, nbytes):
    files = {
        "proc/self/cgroup": "0::/job/step",
        "sys/fs/cgroup/job/memory.max": nbytes + 4096,
        "sys/fs/cgroup/job/memory.current": 4096,
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(str(text))
    monkeypatch.setattr(cgroups, "ROOT", folder)


def test_a_host_without_room_is_refused_before_the_load(interpreter, path, monkeypatch):
    gpu = interpreter()
    limit_a_parent_cgroup(path.parent, monkeypatch, 2 * EACH)
    monkeypatch.setattr(weight_memory, "PIECE_BYTES", EACH)
    with pytest.raises(DeviceError, match=rf"host memory.*{3 * EACH:,} bytes.*{2 * EACH:,} bytes"):
        gpu.load(path, gpu_memory=0)
    assert (gpu.device.uploaded, gpu.device.used, gpu.device.mapped) == (0, 0, 0)


@pytest.mark.parametrize(
    ("piece_bytes", "expected"), [(1000, [1, 1, 1]), (2 * EACH + 1000, [2, 1]), (3 * EACH, [3])]
)
def test_pieces_hold_whole_tensors(gpu, path, monkeypatch, piece_bytes, expected):
    map_host, sizes = gpu.device.map_host, []

    def map_and_note(memory):
        sizes.append(memory.size)
        return map_host(memory)

    monkeypatch.setattr(gpu.device, "map_host", map_and_note)
    monkeypatch.setattr(weight_memory, "PIECE_BYTES", piece_bytes)
    x, ids = gpu.put(activations(1, 512)), gpu.put(np.array([[3, 0]], np.int32))
    with gpu.load(path) as whole, gpu.load(path, gpu_memory=EACH) as offloaded:
        assert sizes[2:] == [count * EACH for count in expected]
        results = [
            qpack.fuse(model.values()).matmul(x, experts=ids) for model in (whole, offloaded)
        ]
        assert same_bits(*map(gpu.get, results))


@pytest.mark.standin
def test_cuda_pins_in_pieces_and_a_refusal_unpins_them(gpu, path, monkeypatch):
    heap = machine.gpus[0].heap
    before = heap.mapped_bytes
    monkeypatch.setattr(machine, "largest_registration", EACH)
    monkeypatch.setattr(weight_memory, "PIECE_BYTES", EACH)
    with gpu.load(path, gpu_memory=0):
        assert heap.mapped_bytes == before + 3 * EACH
    assert heap.mapped_bytes == before
    monkeypatch.setattr(machine, "pinnable_bytes", before + 2 * EACH)
    with pytest.raises(DeviceError, match=rf"{3 * EACH:,} bytes.*cannot be pinned"):
        gpu.load(path, gpu_memory=0)
    assert heap.mapped_bytes == before
    with pytest.warns(FallbackWarning, match="using the CPU"):
        assert qpack.load(path, "auto", gpu_memory=0).device == "cpu"


def test_a_gpu_that_shares_the_host_s_memory_never_offloads(interpreter, path):
    gpu = interpreter()
    gpu.device.shares_host_memory = True
    with gpu.load(path, gpu_memory=0) as model:
        assert (model.report.host_bytes, gpu.device.mapped) == (0, 0)
    gpu.device.capacity = EACH
    with pytest.raises(DeviceError, match="out of GPU memory") as refusal:
        gpu.load(path, gpu_memory=0)
    assert "gpu_memory" not in str(refusal.value)


@pytest.mark.standin
@pytest.mark.parametrize(
    ("integrated", "release", "is_shared"),
    [(1, "6.11.0-nvidia", True), (0, "6.11.0-nvidia", False), (1, "6.6-microsoft-WSL2", False)],
)
def test_an_integrated_gpu_has_what_the_host_has(path, monkeypatch, integrated, release, is_shared):
    from qpack.loaders.gpu.runtime import cupy_device

    properties = cupy_device.runtime.getDeviceProperties(0)
    assert properties["integrated"] == 0
    properties["integrated"] = integrated
    monkeypatch.setattr(cupy_device.runtime, "getDeviceProperties", lambda index: properties)
    monkeypatch.setattr("platform.release", lambda: release)
    device = cupy_device.CupyDevice(0)
    limit_a_parent_cgroup(path.parent, monkeypatch, 2 * EACH)
    with device.active():
        assert (device.free_bytes() == free_memory.available_memory()) == is_shared
    if is_shared:
        monkeypatch.setattr(discovery, "open_gpu", lambda index: device)
        with pytest.raises(DeviceError, match=rf"out of GPU memory.*{2 * EACH:,} bytes\) is free"):
            qpack.load(path, "cuda")


_FORKS = """
import ctypes, gc, mmap, os, sys
import numpy as np
import qpack
from qpack.format_spec.base.errors import DeviceError
from qpack.loaders.gpu import discovery
from testing.interpreted_device import InterpretedDevice

device, spans = InterpretedDevice(), []
map_host = device.map_host
device.map_host = lambda data: spans.append((data.ctypes.data, data.size)) or map_host(data)
discovery.open_gpu = lambda index: device
path, name, ending = sys.argv[1:]
model, x = qpack.load(path, gpu_memory=0), np.ones((1, 512), np.float16)
expected = model[name][0].matmul(x)
if not (child := os.fork()):
    # MAP_FIXED_NOREPLACE, which succeeds only where nothing is mapped.
    flags, libc = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x100000, ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_size_t
    address, nbytes = spans[-1]
    assert libc.mmap(ctypes.c_size_t(address), nbytes, 3, flags, -1, ctypes.c_long()) == address
    ctypes.memmove(address, b"the child's", 11)
    for use in (lambda: model[name][0].matmul(x), model[name].raw_blocks, model[name].dequantize):
        try:
            use()
        except DeviceError as error:
            assert "forked" in str(error)
        else:
            sys.exit("it was not refused")
    if ending == "close":
        model.close()
        # The interpreter holds the memory too.
        device.memory._regions.clear()
        del model, use
        gc.collect()
        assert device.mapped == nbytes, "the child called CUDA"
    assert ctypes.string_at(address) == b"the child's"
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
assert np.array_equal(model[name][0].matmul(x), expected)
"""


@pytest.mark.parametrize("ending", ["close", "exit"])
def test_a_fork_has_no_pinned_weights_and_does_not_miss_them(interpreter, path, ending):
    command = [sys.executable, "-c", _FORKS, path, FIRST, ending]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")


def stores_to(gpu, span):
    accesses = np.concatenate([launch.traffic._global for launch in gpu.device.launches])
    stores = accesses[accesses["is_store"] != 0]
    return stores[(stores["address"] >= span.start) & (stores["address"] < span.stop)]


@pytest.mark.parametrize(
    ("kind", "arch", "source"),
    [
        ("Q4_K", 90, "gguf"),
        ("Q6_K", 70, "gguf"),
        ("MXFP4", 90, "gguf"),
        ("Q4_K", 70, "raw"),
        ("Q4_K", 70, "repack"),
    ],
)
def test_a_load_stores_whole_words_across_the_bus(
    interpreter, tmp_path, monkeypatch, kind, arch, source
):
    """Chunks end in the middle of tiles, and each expert ends with padding."""
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 5000)
    gpu, blocks = interpreter(arch), random_blocks(kind, 2, 125, 512)
    gpu.device.count_traffic = True
    if source == "gguf":
        model = gpu.load(write_gguf(tmp_path / "model.gguf", {FIRST: blocks}), gpu_memory=0)
    else:
        path = make_artifact(tmp_path, {FIRST: blocks}, arch="sm_90")
        with pytest.warns(FallbackWarning) if source == "raw" else nullcontext():
            model = gpu.load(path, gpu_memory=0, on_mismatch=source)
    address, nbytes = model._backend._addresses[FIRST], model[FIRST].nbytes
    stores = stores_to(gpu, range(address, address + nbytes))
    if source == "raw":
        assert stores.size == 0
    else:
        assert set(stores["width"]) == {16}
        assert np.unique(stores["address"]).size == nbytes // 16
    assert same_bits(
        model[FIRST].dequantize(), gpu.load(tmp_path / "model.gguf")[FIRST].dequantize()
    )
    assert same_bits(model[FIRST].raw_blocks(), blocks.data)


def test_launches_that_share_a_tile_never_run_together(interpreter, tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 5 * 144)
    gpu, blocks = interpreter(), random_blocks("Q4_K", 16, 256)
    path = write_gguf(tmp_path / "model.gguf", {"w": blocks})
    gpu.load(path)
    launch, wait, running, overlaps = gpu.device.launch, gpu.device.wait, set(), []

    def note_launch(stream, *rest):
        overlaps.append(running - {stream})
        running.add(stream)
        launch(stream, *rest)

    def note_wait(stream):
        running.discard(stream)
        wait(stream)

    monkeypatch.setattr(gpu.device, "launch", note_launch)
    monkeypatch.setattr(gpu.device, "wait", note_wait)
    model = gpu.load(path)
    assert overlaps == [set()] * 4
    assert same_bits(model["w"].raw_blocks(), blocks.data)
