"""Each row of the loading table: the path taken, what is said about it, and the values."""

import itertools
import sys
import warnings
from pathlib import Path

import gguf
import msgspec
import numpy as np
import pytest

import qpack
from qpack.format_spec.artifact import manifest
from qpack.format_spec.layouts.contracts import Contract
from qpack.format_spec.layouts.shipped import LAYOUTS
from qpack.loaders.gpu import discovery
from qpack.loaders.gpu.launch.repack import Repacker
from testing.interpreted_device import InterpretedDevice
from testing.models import Blocks, forget_kernels, random_blocks, write_gguf
from testing.products import (
    EXACT,
    ROUNDED,
    activations,
    make_artifact,
    relative_error,
    same_bits,
    true_product,
)
from tests.support.files import forge

TENSORS = {
    "a": random_blocks("Q4_K", 70, 512),
    "b": random_blocks("Q6_K", 2, 35, 256),
    "norm": random_blocks("F32", 16),
}
GOLDEN = sorted((Path(__file__).parents[2] / "fixtures" / "golden").rglob("*.qpack"))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Raw chunks then end inside tiles, and there are more chunks than the ring has slots."""
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 2000)


def assert_loaded(gpu, model, path, variant, tensors=TENSORS):
    for tensor in model.report.tensors:
        weight, blocks = model[tensor.name], tensors[tensor.name]
        assert weight.reason
        assert same_bits(gpu.get(weight.dequantize()), blocks.values)
        assert same_bits(gpu.get(weight.raw_blocks()), blocks.data)
        if blocks.type == "F32":
            assert weight.path == "dense"
            continue
        assert (weight.path, tensor.layout) == (path, f"{blocks.type.lower()}/{variant}")
        weight, values = (
            (weight[1], blocks.values[1]) if weight.shape[2:] else (weight, blocks.values)
        )
        x = activations(2, values.shape[1])
        y = gpu.get(weight.matmul(gpu.put(x), dtype="float32"))
        assert relative_error(y, true_product(x, values)) < EXACT


@pytest.mark.parametrize("compress", [False, True])
def test_a_matching_artifact_loads_packed(gpu, tmp_path, compress):
    model = gpu.load(make_artifact(tmp_path, TENSORS, compress=compress), on_mismatch="error")
    assert_loaded(gpu, model, "packed", "mma16")
    assert model.report.nbytes == sum(weight.nbytes for weight in model.values())
    assert "packed" in str(model.report) and model.report.seconds > 0


def test_a_packed_load_moves_no_bytes_on_the_device(gpu, tmp_path):
    path = make_artifact(tmp_path, TENSORS)
    gpu.load(path)
    assert qpack.load(path)["a"].path == "packed"
    assert gpu.launched == []


def test_a_weightless_artifact_is_replayed(gpu, tmp_path):
    assert_loaded(
        gpu, gpu.load(make_artifact(tmp_path, TENSORS, weightless=True)), "replayed", "mma16"
    )


def test_a_plain_gguf_is_replayed_into_the_device_s_family(gpu, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", TENSORS)
    assert_loaded(gpu, gpu.load(path), "replayed", "mma16")
    assert_loaded(gpu, gpu.load(path, arch="sm_70"), "replayed", "row32")


@pytest.mark.parametrize("weightless", [False, True])
def test_wide_scales_join_from_several_chunks(gpu, tmp_path, weightless):
    tensors = {"a": TENSORS["a"], "stack": random_blocks("Q4_K", 2, 35, 256)}
    path = make_artifact(tmp_path, tensors, arch="sm_70", scales="wide", weightless=weightless)
    model = gpu.load(path, arch="sm_70")
    assert_loaded(gpu, model, "replayed" if weightless else "packed", "row32-wide", tensors)
    assert "over the file's size in a" in str(model.report)


def test_a_moved_source_is_named_or_missed(gpu, tmp_path):
    path = make_artifact(tmp_path, TENSORS, weightless=True)
    moved = (tmp_path / "model.gguf").rename(tmp_path / "blob")
    with pytest.raises(qpack.QpackError, match=r"no .*model\.gguf.*source="):
        gpu.load(path)
    assert_loaded(gpu, gpu.load(path, source=moved), "replayed", "mma16")


@pytest.mark.parametrize("weightless", [False, True])
def test_a_mismatch_falls_back_with_one_warning(gpu, tmp_path, weightless):
    path = make_artifact(tmp_path, TENSORS, weightless=weightless)
    with pytest.warns(qpack.FallbackWarning) as caught:
        model = gpu.load(path, arch="sm_70")
    (warning,) = caught
    assert "mma16 needs sm_75" in str(warning.message)
    assert f"qpack convert {tmp_path}/model.qpack --arch sm_70" in str(warning.message)
    assert_loaded(gpu, model, "raw", "raw")
    assert [w.nbytes for w in model.values()] == [t.data.nbytes for t in TENSORS.values()]


@pytest.mark.parametrize("weightless", [False, True])
def test_a_mismatch_is_repacked_on_request(gpu, tmp_path, weightless):
    path = make_artifact(tmp_path, TENSORS, weightless=weightless)
    assert_loaded(gpu, gpu.load(path, arch="sm_70", on_mismatch="repack"), "replayed", "row32")


def test_a_mismatch_raises_on_request_before_any_upload(interpreter, tmp_path):
    gpu = interpreter(70)
    with pytest.raises(qpack.QpackError, match="mma16 needs sm_75"):
        gpu.load(make_artifact(tmp_path, TENSORS), on_mismatch="error")
    assert (gpu.device.uploaded, gpu.device.peak) == (0, 0)


def test_a_slower_family_runs_with_a_warning_or_is_repacked(gpu, tmp_path):
    path = make_artifact(tmp_path, TENSORS, arch="sm_70")
    with pytest.warns(qpack.FallbackWarning, match="mma16 is faster"):
        assert_loaded(gpu, gpu.load(path, on_mismatch="error"), "packed", "row32")
    assert_loaded(gpu, gpu.load(path, on_mismatch="repack"), "replayed", "mma16")


@pytest.mark.parametrize("variant", ["future8", "mma16"])
@pytest.mark.parametrize("weightless", [False, True])
def test_an_unseen_layout_loads_from_its_contract_whatever_its_name(
    gpu, tmp_path, variant, weightless
):
    source = write_gguf(tmp_path / "model.gguf", TENSORS)
    path = forge.write_unseen(source, tmp_path / "model.qpack", variant, weightless=weightless)
    with pytest.warns(qpack.FallbackWarning, match=f"no kernel for the layout 'q4_k/{variant}'"):
        assert_loaded(gpu, gpu.load(path), "raw", "raw")
    assert_loaded(gpu, gpu.load(path, on_mismatch="repack"), "replayed", "mma16")
    with qpack.load(path, "cpu") as model:
        assert same_bits(model["b"].dequantize(), TENSORS["b"].values)


def test_swapped_scales_and_mins_are_not_taken_for_the_shipped_layout(gpu, tmp_path):
    def swapped(type_name):
        text = msgspec.json.encode(LAYOUTS["q4_k/mma16"].contract)
        for old, new in [("scale", "?"), ("min", "scale"), ("?", "min")]:
            text = text.replace(f'"field":"{old}"'.encode(), f'"field":"{new}"'.encode())
        return msgspec.json.decode(text, type=Contract)

    source = write_gguf(tmp_path / "model.gguf", {"a": TENSORS["a"]})
    path = forge.write_unseen(source, tmp_path / "model.qpack", "mma16", swapped)
    with pytest.warns(qpack.FallbackWarning, match="no kernel"):
        assert_loaded(gpu, gpu.load(path), "raw", "raw")


def test_a_newer_minor_version_loads_and_a_newer_major_does_not(gpu, tmp_path):
    path = make_artifact(tmp_path, TENSORS)
    forge.rewrite_manifest(path, version=[1, 7], annotations={"mood": "calm"})
    assert_loaded(gpu, gpu.load(path), "packed", "mma16")
    with pytest.raises(qpack.QpackError, match="telepathy"):
        gpu.load(forge.rewrite_manifest(path, requires=["telepathy"]))
    with pytest.raises(qpack.QpackError, match=r"version 2\.0"):
        gpu.load(forge.rewrite_manifest(path, requires=[], version=[2, 0]))


def test_skipping_a_replay_step_gives_a_wrong_product(gpu, tmp_path, monkeypatch):
    blocks, x = random_blocks("Q4_K", 32, 256), activations(1, 256)
    path = make_artifact(tmp_path, {"w": blocks}, weightless=True)
    assert gpu.load(path)["w"].path == "replayed"

    def copy_unchanged(self, stream, tiling, raw, rows, tiles):
        start, nbytes = rows.start * tiling.row_bytes, len(rows) * tiling.row_bytes
        stream.device.copy(stream.handle, tiles + start, raw, nbytes)

    monkeypatch.setattr(Repacker, "apply", copy_unchanged)
    y = gpu.get(gpu.load(path)["w"].matmul(gpu.put(x), dtype="float32"))
    assert not relative_error(y, true_product(x, blocks.values)) < 0.1


def test_tensors_left_unpacked_stay_quantized_without_a_warning(gpu, tmp_path):
    tensors = TENSORS | {"c": random_blocks("Q4_0", 5, 64)}
    model = gpu.load(make_artifact(tmp_path, tensors, only="a"), on_mismatch="error")
    assert [model[name].path for name in "abc"] == ["packed", "raw", "raw"]
    assert "--only" in model["b"].reason


@pytest.mark.parametrize("kind", ["Q2_K", "Q4_1"])
def test_a_type_without_kernels_is_expanded_with_a_warning(gpu, tmp_path, monkeypatch, kind):
    forget_kernels(monkeypatch, kind)
    blocks, x = random_blocks(kind, 40, 256), activations(2, 256)
    with pytest.warns(qpack.FallbackWarning, match=f"{kind} has no kernels"):
        weight = gpu.load(make_artifact(tmp_path, {"w": blocks}))["w"]
    assert (weight.path, weight.nbytes) == ("dense", 40 * 256 * 2)
    y = gpu.get(weight.matmul(gpu.put(x), dtype="float32"))
    assert relative_error(y, true_product(x, blocks.values)) < ROUNDED["float16"]
    assert same_bits(gpu.get(weight.dequantize()), blocks.values)
    assert same_bits(gpu.get(weight.raw_blocks()), blocks.data)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_unknown_type_raises_only_when_used(gpu, tmp_path, device):
    odd = Blocks("Q8_0", random_blocks("Q8_0", 16, 32).data)
    source = write_gguf(tmp_path / "model.gguf", {"odd": odd, "a": TENSORS["a"]})
    content = bytearray(source.read_bytes())
    content[content.index(b"odd") + 3 + 4 + 16] = 153
    source.write_bytes(content)
    with pytest.warns(qpack.QpackWarning, match="153"):
        qpack.convert(source, tmp_path / "model.qpack")
    for path in (source, tmp_path / "model.qpack"):
        with pytest.warns(qpack.QpackWarning, match="153") as caught:
            model = qpack.load(path, device)
        assert len(caught) == 1 and model["odd"].path == "unsupported"
        get = np.asarray if device == "cpu" else gpu.get
        assert same_bits(get(model["a"].dequantize()), TENSORS["a"].values)
        assert same_bits(get(model["odd"].raw_blocks()), odd.data.ravel())
        with pytest.raises(qpack.QpackError, match="'odd' cannot be used: type 153"):
            model["odd"].dequantize()


@pytest.mark.parametrize("options", [{}, {"weightless": True}, {"arch": "sm_70", "scales": "wide"}])
def test_the_cpu_loads_tiles_without_a_warning(tmp_path, options):
    with qpack.load(
        make_artifact(tmp_path, TENSORS, **options), "cpu", on_mismatch="error"
    ) as model:
        path = "replayed" if options else "packed"
        assert [weight.path for weight in model.values()] == [path, path, "dense"]
        for name, blocks in TENSORS.items():
            assert same_bits(model[name].dequantize(), blocks.values)
            assert same_bits(model[name].raw_blocks(), blocks.data)
        assert same_bits(model["b"][1].rows([34, 0, 20]), TENSORS["b"].values[1, [34, 0, 20]])


@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.stem)
def test_golden_artifacts_load(gpu, path):
    stored = forge.read_manifest(path)
    expected = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type)
        for source in stored["sources"]
        for tensor in gguf.GGUFReader(path.with_name(source["name"])).tensors
    }
    with warnings.catch_warnings(action="ignore", category=qpack.FallbackWarning):
        model = gpu.load(path, arch="sm_70" if stored["target"]["family"] == "row32" else None)
    cpu_model = qpack.load(path, "cpu")
    for tensor, report in zip(stored["tensors"], model.report.tensors, strict=True):
        if tensor["transforms"]:
            assert report.path == ("replayed" if stored["storage"] == "weightless" else "packed")
            assert report.layout == tensor["layout"]
        values = expected[tensor["name"]].astype(np.float32)
        assert same_bits(gpu.get(model[tensor["name"]].dequantize()), values)
        assert same_bits(cpu_model[tensor["name"]].dequantize(), values)


def test_the_first_releases_tiles_get_the_shared_ring(interpreter):
    gpu = interpreter()
    with warnings.catch_warnings(action="ignore", category=qpack.FallbackWarning):
        model = gpu.load(GOLDEN[0].with_name("mma16.qpack"))
    packed = [w for w in model.values() if w.path == "packed" and len(w.shape) == 2]
    for weight, batch in itertools.product(packed, (1, 16)):
        x = activations(batch, weight.shape[1])
        expected = true_product(x, weight.dequantize())
        assert relative_error(weight.matmul(x, dtype="float32"), expected) < EXACT
        assert ("_ring" if batch == 1 else "_staged") in gpu.launched[-1]
    assert packed


def test_only_loads_some_tensors(gpu, tmp_path):
    path = make_artifact(tmp_path, TENSORS)
    assert list(gpu.load(path, only="[ab]")) == ["a", "b"]
    with pytest.raises(qpack.QpackError, match="'c' matches no tensor"):
        gpu.load(path, only=["a", "c"])


@pytest.mark.parametrize(
    "options, message",
    [
        ({"device": "tpu"}, "device is 'tpu'"),
        ({"on_mismatch": "shrug"}, "on_mismatch is 'shrug'"),
        ({"arch": "volta"}, "not a GPU architecture"),
        ({"arch": "sm_999"}, "newer than"),
    ],
)
def test_bad_options(gpu, tmp_path, options, message):
    with pytest.raises(qpack.QpackError, match=message):
        qpack.load(make_artifact(tmp_path, TENSORS), **options)


def test_cuda_without_cupy_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    path = make_artifact(tmp_path, TENSORS)
    for call in (lambda: qpack.load(path), lambda: qpack.convert(path, arch="native")):
        with pytest.raises(
            qpack.QpackError, match=r"needs CuPy.*pip install 'cupy-cuda1[23]x\[ctk\]"
        ):
            call()


def test_native_asks_the_gpu(gpu, tmp_path):
    path = make_artifact(tmp_path, TENSORS, arch="native")
    assert forge.read_manifest(path)["target"]["arch"] == f"sm_{gpu.device.arch}"


def test_auto_takes_a_gpu_if_there_is_one(gpu, tmp_path):
    assert qpack.load(make_artifact(tmp_path, TENSORS), "auto")["a"].path == "packed"


@pytest.mark.parametrize("cause", ["needs CuPy", "the kernels need sm_70"])
def test_auto_takes_the_cpu_with_a_warning_if_not(tmp_path, monkeypatch, cause):
    if "CuPy" in cause:
        monkeypatch.setitem(sys.modules, "cupy", None)
    else:
        monkeypatch.setattr(discovery, "open_gpu", lambda index: InterpretedDevice(61))
    with pytest.warns(qpack.FallbackWarning, match=f"using the CPU.*{cause}"):
        model = qpack.load(make_artifact(tmp_path, TENSORS), "auto")
    assert (model.device, model["a"].path) == ("cpu", "packed")
