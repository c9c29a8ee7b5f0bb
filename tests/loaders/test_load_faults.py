"""Damage, a full GPU and failures part-way: the load says so, and gives back what it took."""

import gc
import shutil
import threading
import warnings

import gguf
import numpy as np
import pytest
from msgspec.structs import replace

import qpack
from qpack.format_spec.artifact import manifest
from qpack.format_spec.base import limits
from qpack.format_spec.store import Store
from qpack.loaders.core.parts import Part
from qpack.loaders.core.placement import Gpu
from qpack.loaders.core.plan import Planner
from qpack.loaders.gpu.loading import upload
from testing.models import Blocks, random_blocks, write_gguf
from testing.products import make_artifact, same_bits
from tests.support.commands import ROOT, run
from tests.support.files import forge
from tests.support.files.artifacts import LAYOUT_OPTIONS, MODE_OPTIONS, convert

TENSORS = {"first": random_blocks("Q4_K", 64, 256), "second": random_blocks("Q4_K", 320, 256)}
WEIGHT_BYTES = sum(blocks.data.nbytes for blocks in TENSORS.values())
every_way = pytest.mark.parametrize(
    "options",
    [{"device": "cpu"}, {}, {"arch": "sm_70", "on_mismatch": "repack"}],
    ids=["cpu", "matching", "repacked"],
)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 16 * 144)


@every_way
def test_a_damaged_chunk_fails_the_load_by_name(gpu, tmp_path, options):
    path = make_artifact(tmp_path, TENSORS)
    forge.flip_bit(path, forge.chunk_offset(path, "second", 7) + 5)
    with pytest.raises(qpack.QpackError, match="chunk 7 of tensor 'second'"):
        qpack.load(path, **options)


@every_way
def test_a_source_that_differs_by_one_bit_fails_the_load_by_name(gpu, tmp_path, options):
    path, source = make_artifact(tmp_path, TENSORS, weightless=True), tmp_path / "model.gguf"
    forge.flip_bit(source, source.stat().st_size - 1)
    with pytest.raises(qpack.QpackError, match=r"not the source.*'second'"):
        qpack.load(path, **options)


@every_way
def test_a_truncated_artifact_fails_the_load_by_name(gpu, tmp_path, options):
    path = make_artifact(tmp_path, TENSORS)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(qpack.QpackError, match=r"truncated.*second"):
        qpack.load(path, **options)


def test_a_source_whose_header_differs_fails_the_load(tmp_path):
    path, source = make_artifact(tmp_path, TENSORS, weightless=True), tmp_path / "model.gguf"
    forge.flip_bit(source, source.read_bytes().index(b"llama"))
    with pytest.raises(qpack.QpackError, match=r"not the source.*header"):
        qpack.load(path, "cpu")


def test_the_cpu_notices_damage_that_comes_after_the_load(tmp_path):
    path = make_artifact(tmp_path, TENSORS)
    model = qpack.load(path, "cpu")
    forge.flip_bit(path, forge.chunk_offset(path, "first"))
    with pytest.raises(qpack.QpackError, match="tensor 'first'"):
        model["first"].matmul(np.ones(256, np.float32))


@pytest.mark.parametrize("spare", [-1000, 1000], ids=["no room for weights", "none for staging"])
def test_a_full_gpu_says_what_was_needed_and_free(interpreter, tmp_path, spare):
    gpu = interpreter(capacity=WEIGHT_BYTES + spare)
    with pytest.raises(qpack.QpackError, match="out of GPU memory") as caught:
        gpu.load(make_artifact(tmp_path, TENSORS))
    assert f"({gpu.device.capacity:,} bytes) is free" in str(caught.value)
    assert spare > 0 or f"({WEIGHT_BYTES:,} bytes), and" in str(caught.value)
    assert gpu.device.used == 0


@pytest.mark.parametrize("failure", ["damage", "interrupt"])
def test_a_failure_part_way_releases_everything(interpreter, tmp_path, monkeypatch, failure):
    gpu, path = interpreter(), make_artifact(tmp_path, TENSORS)
    read_chunk = Store.read_chunk

    def interrupted(self, tensor, index, buffer=None):
        if index == 15:
            raise KeyboardInterrupt
        return read_chunk(self, tensor, index, buffer)

    if failure == "damage":
        forge.flip_bit(path, forge.chunk_offset(path, "second", 15))
    else:
        monkeypatch.setattr(Store, "read_chunk", interrupted)
    # While the exception lives, so do its frames: the release must not wait for them.
    with pytest.raises((qpack.QpackError, KeyboardInterrupt)) as caught:
        gpu.load(path, arch="sm_70", on_mismatch="repack")
    assert caught.tb and gpu.device.peak > WEIGHT_BYTES
    assert gpu.device.used == 0


def test_a_weight_stands_once_and_closing_frees_it(interpreter, tmp_path):
    gpu = interpreter()
    with gpu.load(make_artifact(tmp_path, TENSORS)) as model:
        assert model["second"].path == "packed"
        assert gpu.device.used == WEIGHT_BYTES == model.report.nbytes
    assert gpu.device.used == 0


def test_a_weight_outlives_its_model_and_then_frees_the_memory(interpreter, tmp_path):
    gpu = interpreter()
    weight = gpu.load(make_artifact(tmp_path, TENSORS))["first"]
    gc.collect()
    assert same_bits(weight.dequantize(), TENSORS["first"].values)
    del weight
    gc.collect()
    assert gpu.device.used == 0


@pytest.mark.parametrize("cores", [1, 8])
def test_the_ring_is_fixed_and_its_slots_are_not_reused_early(
    interpreter, tmp_path, monkeypatch, cores
):
    monkeypatch.setattr(upload.os, "cpu_count", lambda: cores)
    gpu, tensors = interpreter(), {"w": random_blocks("Q4_K", 1600, 256)}
    weight = gpu.load(make_artifact(tmp_path, tensors))["w"]
    assert gpu.device.pinned_bytes == (cores + 2) * manifest.CHUNK_BYTES
    assert gpu.device.peak == weight.nbytes + 2 * gpu.device.pinned_bytes
    assert same_bits(weight.raw_blocks(), tensors["w"].data)


@pytest.mark.parametrize("chunk_bytes", [4 * limits.MIB, limits.MAX_CHUNK_BYTES])
def test_staging_stays_within_256_mib_for_any_valid_chunk(tmp_path, chunk_bytes):
    with Store(make_artifact(tmp_path, TENSORS)) as store:
        tensor = replace(store.tensor("first"), chunks=manifest.Chunks(1 << 40, chunk_bytes))
        size = upload.RingSize.of([Planner(store.manifest, Gpu(90)).place(Part.of(tensor))], 512)
    assert size.slots >= 2 and size.buffer_bytes == chunk_bytes
    assert size.device_bytes + size.slots * size.buffer_bytes <= 256 * limits.MIB


@pytest.fixture
def bad_scales(tmp_path):
    tensors = TENSORS | {"second": random_blocks("Q4_K", 320, 256)}
    tensors["second"].data.view(np.float16)[[70, 300], [1, 0]] = np.inf, np.nan
    return write_gguf(tmp_path / "model.gguf", tensors)


@pytest.mark.parametrize(
    "shards, row", [(None, 70), ({"*": qpack.Shard("rows", 1, 2)}, 300)], ids=["whole", "shard"]
)
def test_a_plain_gguf_s_bad_scale_is_named_by_the_load(gpu, bad_scales, shards, row):
    with pytest.raises(qpack.DamageError, match=f"'second' has a scale .* first in row {row},"):
        gpu.load(bad_scales, shards=shards)
    assert list(gpu.load(bad_scales, only="first")) == ["first"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", ["gguf", "unseen", "weightless", "compressed", *LAYOUT_OPTIONS])
def test_every_load_refuses_a_bad_scale_unless_it_is_allowed(gpu, bad_scales, kind, device):
    path = bad_scales
    with warnings.catch_warnings(action="ignore", category=qpack.QpackWarning):
        if kind == "unseen":
            path = forge.write_unseen(path, path.with_name("future"))
        elif kind != "gguf":
            path = convert(path, chunk_bytes=5000, **(LAYOUT_OPTIONS | MODE_OPTIONS)[kind])
    with (
        warnings.catch_warnings(action="ignore", category=qpack.FallbackWarning),
        pytest.raises(qpack.DamageError, match=r"'second'.* row 70.*allow_nonfinite=True"),
    ):
        qpack.load(path, device)
    with pytest.warns(qpack.QpackWarning) as caught:
        qpack.load(path, device, allow_nonfinite=True)["second"].raw_blocks()
    assert [str(w.message) for w in caught if w.category is qpack.QpackWarning] == [
        "tensor 'second' has a scale that is not finite, first in row 70"
    ]


def test_a_second_scale_that_is_not_finite_is_refused_too(tmp_path):
    scales = Blocks("F32", np.float32([1, 2, np.inf]).view(np.uint8))
    path = write_gguf(tmp_path / "model.gguf", TENSORS | {"second.scale": scales})
    with pytest.raises(qpack.DamageError, match=r"'second\.scale' has a scale that is not finite"):
        qpack.load(path, "cpu")


@pytest.fixture
def model_with_a_bad_scale(tmp_path):
    path = shutil.copy(ROOT / "fixtures/tiny-llama-Q4_K_M.gguf", tmp_path / "model.gguf")
    reader = gguf.GGUFReader(path, "r+")
    embedding = next(tensor for tensor in reader.tensors if tensor.name == "token_embd.weight")
    embedding.data[-1] = 0xFF
    reader.data.flush()
    return path


def test_from_pretrained_refuses_a_bad_scale_unless_it_is_allowed(model_with_a_bad_scale):
    pytest.importorskip("transformers")
    with pytest.raises(qpack.DamageError, match=r"token_embd\.weight"):
        qpack.hf.from_pretrained(model_with_a_bad_scale, "cpu")
    with pytest.warns(qpack.QpackWarning, match="not finite"):
        qpack.hf.from_pretrained(model_with_a_bad_scale, "cpu", allow_nonfinite=True)


def test_a_command_names_a_way_to_load_a_bad_scale_that_works(model_with_a_bad_scale, monkeypatch):
    pytest.importorskip("transformers")
    command = ("generate", model_with_a_bad_scale, "-p", "a", "-n", 1, "--device", "cpu")
    error = run(*command, status=2).stderr.splitlines()[-1]
    assert "'token_embd.weight'" in error and "allow_nonfinite=" not in error
    monkeypatch.setenv(*error.split()[-1].split("="))
    with pytest.warns(qpack.QpackWarning, match="not finite"):
        qpack.load(model_with_a_bad_scale, "cpu")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["model.gguf", "model.qpack"])
def test_a_load_reports_its_progress_on_the_callers_thread(gpu, tmp_path, name, device):
    make_artifact(tmp_path, TENSORS)
    calls = []

    def progress(done, total):
        calls.append((done, total, threading.current_thread()))

    qpack.load(tmp_path / name, device, progress=progress)
    assert len(calls) > 1 and calls == sorted(calls)
    assert calls[-1] == (WEIGHT_BYTES, WEIGHT_BYTES, threading.current_thread())


def test_a_load_that_a_bad_scale_stops_gives_its_memory_back(interpreter, bad_scales):
    gpu = interpreter()
    with pytest.raises(qpack.DamageError, match="not finite"):
        gpu.load(bad_scales)
    assert gpu.device.peak > WEIGHT_BYTES and gpu.device.used == 0
