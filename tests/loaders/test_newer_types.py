"""The types that the gguf package lacks, against values that `tools.ggml_values` recorded."""

import json
import re

import numpy as np
import pytest

import qpack
from qpack.format_spec.artifact import manifest
from qpack.format_spec.base.errors import DamageError, QpackWarning
from qpack.format_spec.layouts import ggml_types
from qpack.format_spec.layouts.ggml_types import GgmlType, decode, type_by_id
from qpack.format_spec.store import Store
from testing.engines import all_logits, open_engine
from testing.models import Blocks, random_blocks, write_gguf
from testing.products import (
    EXACT,
    ROUNDED,
    activations,
    make_artifact,
    random_ids,
    relative_error,
    true_product,
)
from tests.support.commands import ROOT, run, run_json
from tests.support.cpu import LIMITS, worst_error
from tests.support.llama_cpp import Tiny

RECORDED = json.loads((ROOT / "fixtures/ggml_values.json").read_text(encoding="utf-8"))
types = pytest.mark.parametrize("kind", ["Q2_0", "F8_E4M3"])


def recorded(kind):
    """Two rows of blocks, and ggml's values of them."""
    data = np.frombuffer(bytes.fromhex(RECORDED[kind]["blocks"]), np.uint8).reshape(2, -1)
    values = np.frombuffer(bytes.fromhex(RECORDED[kind]["float32"]), "<f4").reshape(2, -1)
    return Blocks(kind, data), values


def assert_same_numbers(found, expected):
    """Down to the sign of zero, but not that of NaN."""
    assert np.array_equal(found, expected, equal_nan=True)
    assert np.array_equal(np.signbit(found[found == 0]), np.signbit(expected[expected == 0]))


@types
def test_numpy_decodes_as_ggml(kind):
    facts = RECORDED[kind]
    known = type_by_id(facts["id"])
    sizes = (facts["block_weights"], facts["block_bytes"])
    assert known == GgmlType(facts["id"], facts["name"].upper(), *sizes)
    blocks, values = recorded(kind)
    assert_same_numbers(decode(known, blocks.data), values.ravel())
    assert_same_numbers(blocks.values, values)


@types
def test_the_cpu_decodes_as_ggml_and_multiplies(tmp_path, kind):
    blocks, values = recorded(kind)
    matrix = random_blocks(kind, 37, 704)
    path = make_artifact(tmp_path, {"recorded": blocks, "w": matrix})
    for mode, limit in LIMITS.items():
        model = qpack.load(path, "cpu", activations=mode)
        assert {tensor.home for tensor in model.report.tensors} == {"mapped"}
        assert model["w"].nbytes == matrix.data.nbytes
        assert_same_numbers(model["recorded"].rows([0, 1]), values)
        for batch in (1, 3, 25):
            x = activations(batch, 704, dtype="float32")
            assert worst_error(model["w"].matmul(x), true_product(x, matrix.values)) < limit


@types
def test_the_gpu_decodes_as_ggml(gpu, tmp_path, kind):
    blocks, values = recorded(kind)
    weight = gpu.load(write_gguf(tmp_path / "m.gguf", {"w": blocks}))["w"]
    assert weight.nbytes == blocks.data.nbytes
    assert_same_numbers(gpu.get(weight.dequantize()), values)


def test_tensor_cores_take_each_8_bit_float_exactly(gpu, tmp_path):
    _, values = recorded("F8_E4M3")
    codes = np.arange(256)
    data = np.zeros((256, 32), np.uint8)
    data[codes, codes % 32] = codes
    weight = gpu.load(write_gguf(tmp_path / "m.gguf", {"w": Blocks("F8_E4M3", data)}))["w"]
    found = gpu.get(weight.matmul(gpu.put(np.ones((1, 32), np.float16)), dtype="float32"))
    assert any("f8_e4m3_raw_tensorcore" in name for name in gpu.launched)
    assert np.array_equal(found.ravel(), values.ravel(), equal_nan=True)


@pytest.mark.parametrize(
    "cols, batch, dtype",
    [(96, 3, "bfloat16"), (96, 70, "float16"), (75, 2, "float16"), (96, 2, "float32")],
)
def test_the_gpu_multiplies_8_bit_floats_and_their_experts(gpu, tmp_path, cols, batch, dtype):
    experts = random_blocks("F8_E4M3", 3, 20, cols)
    weight = gpu.load(write_gguf(tmp_path / "m.gguf", {"w": experts}))["w"]
    x = activations(batch, cols, dtype=dtype)
    expected = np.stack([true_product(x, values) for values in experts.values], 1)
    limit = EXACT if batch <= 16 else ROUNDED[dtype]
    found = weight[1].matmul(gpu.put(x), dtype="float32")
    assert relative_error(gpu.get(found), expected[:, 1]) < limit
    ids = random_ids(batch, 2, 3)
    found = weight.matmul(gpu.put(x), dtype="float32", experts=gpu.put(ids))
    assert relative_error(gpu.get(found), np.take_along_axis(expected, ids[..., None], 1)) < limit


@types
def test_a_model_with_second_scales_gives_the_logits_of_its_values(tmp_path, kind):
    tiny = Tiny("qwen3_moe")
    expanded = {}

    def quantize(tensors):
        for seed, (name, values) in enumerate(list(tensors.items())):
            if re.search(r"(attn_[qkv]|_exps)\.weight", name):
                blocks = random_blocks(kind, *values.shape, seed=seed)
                scale = np.float32(values.std() / blocks.values.std())
                expanded[name] = blocks.values * scale
                tensors[name] = blocks
                tensors[name.replace("weight", "scale")] = np.full(values.shape[:-2] or 1, scale)

    path = tiny.changed(tmp_path / "blocks", change=quantize)
    reference = tiny.changed(tmp_path, change=lambda tensors: tensors.update(expanded))
    assert expanded
    found, expected = (all_logits(open_engine(file), [1, 5, 9]) for file in (path, reference))
    assert worst_error(found, expected) < 1e-4


TABLE = "per_layer_token_embd.weight"
# None fills a multiple of GGUF's alignment, so a writer that lacks the types keeps padding too.
PADDED = {
    "q": random_blocks("Q2_0", 37, 192),
    "f": random_blocks("F8_E4M3", 21, 75),
    TABLE: random_blocks("F8_E4M3", 101, 30),
    "last": random_blocks("Q8_0", 16, 32),
}


def convert_without_the_types(monkeypatch, source, target, **options):
    older = {key: kind for key, kind in ggml_types._known_types().items() if key < 42}
    with monkeypatch.context() as patch, pytest.warns(QpackWarning, match="is unknown"):
        patch.setattr(ggml_types, "_known_types", lambda: older)
        patch.setattr(manifest, "CHUNK_BYTES", 1000)
        qpack.convert(source, target, **options)
    return target


@pytest.fixture(params=[{}, {"weightless": True}, {"compress": True}], ids=str)
def older_artifact(request, tmp_path, monkeypatch):
    source = write_gguf(tmp_path / "m.gguf", PADDED)
    return convert_without_the_types(monkeypatch, source, tmp_path / "m.qpack", **request.param)


def test_an_artifact_from_before_the_types_runs(older_artifact):
    model = qpack.load(older_artifact, "cpu")
    for name, blocks in PADDED.items():
        for _ in range(2):
            assert np.array_equal(model[name].rows(np.arange(len(blocks.data))), blocks.values)
    x = activations(2, 192, dtype="float32")
    assert worst_error(model["q"].matmul(x), true_product(x, PADDED["q"].values)) < LIMITS["exact"]


def test_an_artifact_from_before_the_types_loads_on_a_gpu(gpu, older_artifact):
    model = gpu.load(older_artifact)
    for name, blocks in PADDED.items():
        assert np.array_equal(gpu.get(model[name].dequantize()), blocks.values)


def test_the_commands_take_an_artifact_from_before_the_types(older_artifact, tmp_path):
    source = tmp_path / "m.gguf"
    run("verify", older_artifact)
    run("unpack", older_artifact, "-o", tmp_path / "again.gguf")
    assert (tmp_path / "again.gguf").read_bytes() == source.read_bytes()
    assert run_json("diff", older_artifact, source)["same"]
    for path in (older_artifact, source):
        assert run_json("check", path, "--arch", "sm_80")["fallbacks"] == []
        listed = {tensor["name"]: tensor["type"] for tensor in run_json("inspect", path)["tensors"]}
        assert listed == {name: blocks.type for name, blocks in PADDED.items()}
        for name in ("q", "f"):
            shown = run_json("inspect", path, "--tensor", name, "--at", "20,70")
            assert shown["weight"]["value"] == PADDED[name].values[20, 70]


def test_damage_to_an_artifact_from_before_the_types_is_found(tmp_path, monkeypatch):
    source = write_gguf(tmp_path / "m.gguf", PADDED)
    path = convert_without_the_types(monkeypatch, source, tmp_path / "m.qpack")
    with Store(path) as store:
        offset = store.offset_of(store.tensor("q")) + 1500
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
    with pytest.raises(DamageError, match="chunk 1 of tensor 'q'"):
        qpack.load(path, "cpu")
