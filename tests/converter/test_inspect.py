"""`qpack inspect`."""

import json
import sys

import gguf
import numpy as np
import pytest

from qpack.format_spec.layouts.shipped import LAYOUTS
from qpack.format_spec.layouts.types import RECORDS
from qpack.loaders.vllm import requirements
from testing.models import random_blocks
from testing.products import make_artifact
from tests.support.commands import ROOT, refusal, run, run_json
from tests.support.files import forge, raw_gguf
from tests.support.files.artifacts import LAYOUT_OPTIONS, chunks_of, convert, convert_mixed
from tests.support.language_models import write_model

MATRICES = {
    "token_embd.weight": ("Q6_K", 50, 256),
    "blk.0.attn_q.weight": ("Q4_K", 64, 512),
    "blk.0.attn_k.weight": ("Q5_K", 16, 256),
    "blk.0.attn_v.weight": ("Q5_0", 17, 576),
    "blk.0.attn_output.weight": ("Q8_0", 3, 576),
    "blk.0.ffn_up_exps.weight": ("Q4_K", 3, 20, 256),
}


def squeezed(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_an_artifact_shows_model_target_bytes_and_transforms(tmp_path):
    _, artifact = convert_mixed(tmp_path, arch="sm_90")
    found = run_json("inspect", artifact)
    assert (found["name"], found["architecture"]) == ("mixed", "llama")
    assert found["target"] == {"arch": "sm_90", "family": "mma16"}
    q4_k = found["groups"][0]
    assert (q4_k["type"], q4_k["layout"]) == ("Q4_K", "q4_k/mma16")
    assert (q4_k["source_bytes"], q4_k["layout_bytes"]) == ((128 + 60) * 144, (128 + 96) * 144)
    assert found["tensors"][0]["transforms"][0] == {"op": "pad_rows", "rows": 64}

    lines = squeezed(run("inspect", artifact))
    assert "target sm_90, mma16 tiles" in lines
    at = lines.index("Q6_K, transforms: pad_rows(64), change_layout(q6_k/raw -> q6_k/mma16)")
    assert lines[at + 1] == "token_embd.weight 50 x 256 13.1 KiB"


def test_a_gguf_has_the_same_keys_and_no_target(tmp_path):
    model, artifact = convert_mixed(tmp_path)
    found = run_json("inspect", model)
    assert found.keys() == run_json("inspect", artifact).keys()
    assert (found["kind"], found["target"]) == ("gguf", None)
    assert {tensor["layout"] for tensor in found["tensors"]} == {"raw"}
    assert "contents 9 tensors, 2 metadata keys" in squeezed(run("inspect", model))


def test_a_weightless_artifact_is_described_without_its_source(tmp_path):
    model, artifact = convert_mixed(tmp_path, weightless=True)
    model.unlink()
    assert run_json("inspect", artifact)["sources"] == ["model.gguf"]
    assert run_json("inspect", artifact, "--tensor", "token_embd.weight")["layout"] == "q6_k/mma16"
    assert "missing" in refusal("inspect", artifact, "--tensor", "token_embd.weight", "--at", "0,0")


@pytest.mark.parametrize("options", [None, {}, {"weightless": True}])
def test_a_key_prints_its_whole_value(tmp_path, options):
    template, words = "{{ 東 }}\t" * 30 + "\r\nend\n", [f"w{i}" for i in range(300)]
    keys = {
        "tokenizer.chat_template": raw_gguf.value(raw_gguf.STRING, template),
        "tokens": raw_gguf.array(
            raw_gguf.STRING, [raw_gguf.value(raw_gguf.STRING, w) for w in words]
        ),
        "count": raw_gguf.value(raw_gguf.UINT32, 0),
    }
    file = raw_gguf.write(tmp_path / "m.gguf", [], [raw_gguf.LLAMA, *keys.items()])
    args = ("inspect", file if options is None else convert(file, **options), "--key")
    assert run(*args, "tokenizer.chat_template").stdout_bytes.decode() == template
    assert json.loads(run(*args, "tokens").stdout) == run_json(*args, "tokens")["value"] == words
    assert run(*args, "count").stdout == "0\n"
    assert "is it 'tokenizer.chat_template'?" in refusal(*args, "chat_template")


def test_running_and_being_served_are_two_answers(tmp_path, monkeypatch):
    lines = squeezed(run("inspect", ROOT / "fixtures" / "tiny-llama-Q4_K_M.gguf"))
    assert {"runs in transformers yes", "can be served yes", "served by builtin"} <= set(lines)
    path = write_model(tmp_path, "gpt2").path
    monkeypatch.setattr(requirements, "installed_vllm", lambda: f"{requirements.VERSION}+cpu")
    assert run_json("inspect", ROOT / "fixtures" / "tiny-llama-Q4_K_M.gguf")["served_by"] == "vllm"
    assert run_json("inspect", path)["served_by"] == "builtin"
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    found = run_json("inspect", path)
    assert (found["servable"], found["can_be_served"]) == (True, False)
    assert f"can be served no: {found['why_not_served']}" in squeezed(run("inspect", path))
    assert "can be served no" in squeezed(run("inspect", convert_mixed(tmp_path)[0]))


def test_a_tensor_shows_its_contract(tmp_path):
    _, artifact = convert_mixed(tmp_path, **LAYOUT_OPTIONS["row32-wide"])
    args = ("inspect", artifact, "--tensor", "blk.0.attn_q.weight")
    found = run_json(*args)
    assert found["contract"] == forge.read_manifest(artifact)["layouts"]["q4_k/row32-wide"]
    assert found["contract_digest"] == LAYOUTS["q4_k/row32-wide"].contract.digest
    lines = squeezed(run(*args))
    assert "Plane 1: 512 bytes a tile, tiles ordered by columns, in 8 strips" in lines
    assert "min 0,0,0 8 b:6:1 n:32:16 k:8:512" in lines


def bits_at(content, places):
    value = 0
    for place in reversed(places):
        run_of_bytes = int.from_bytes(content[place["byte"] : place["byte"] + 9], "little")
        value = value << place["bits"] | run_of_bytes >> place["bit"] & (1 << place["bits"]) - 1
    return value


@pytest.mark.parametrize("kind", [*LAYOUT_OPTIONS, "unseen", "weightless", "gguf"])
def test_the_bits_at_the_places_shown_give_the_weights_true_value(tmp_path, kind):
    options = LAYOUT_OPTIONS.get(kind, {"weightless": True})
    model, file = convert_mixed(tmp_path, **options)
    if kind == "unseen":
        with chunks_of(10_000):
            forge.write_unseen(model, file)
    holder = model if kind in ("weightless", "gguf") else file
    content, rng = holder.read_bytes(), np.random.default_rng(0)
    for name, (type_name, *shape) in MATRICES.items():
        values = random_blocks(type_name, *shape).values.reshape(-1, shape[-1])
        for row, col in [np.array(values.shape) - 1, *rng.integers(values.shape, size=(2, 2))]:
            args = (model if kind == "gguf" else file, "--tensor", name, "--at", f"{row},{col}")
            weight = run_json("inspect", *args)["weight"]
            assert (weight["value"], weight["offsets_in"]) == (values[row, col], str(holder))
            fields = {}
            for field, found in weight["fields"].items():
                bits = bits_at(content, found["places"])
                is_half = field in ("d", "dmin")
                assert bits == (
                    np.float16(found["value"]).view("u2") if is_half else found["value"] % 256
                )
                fields[field] = np.float32(found["value"])
            assert eval(weight["formula"], fields) == values[row, col]


@pytest.mark.parametrize("kind", [name for name, record in RECORDS.items() if record.pieces])
def test_every_type_shows_its_value_and_any_formula_gives_it(tmp_path, kind):
    file = make_artifact(tmp_path, {"w": (blocks := random_blocks(kind, 3, 256))})
    weight = run_json("inspect", file, "--tensor", "w", "--at", "2,201")["weight"]
    assert weight["value"] == blocks.values[2, 201]
    assert bool(weight["formula"]) == bool(weight["fields"]) == bool(RECORDS[kind].families)
    if weight["formula"]:
        fields = {name: found["value"] for name, found in weight["fields"].items()}
        codebook = RECORDS[kind].codebook and RECORDS[kind].codebook_values
        found = eval(weight["formula"], fields | {"codebook": codebook})
        assert found == pytest.approx(weight["value"], rel=1e-6)


def test_a_weight_reads_well_as_text(tmp_path):
    model = raw_gguf.write(tmp_path / "m.gguf", [raw_gguf.tensor("w", "Q4_K", 1, 256)])
    lines = squeezed(run("inspect", model, "--tensor", "w", "--at", "0, 255"))
    block = model.read_bytes().index(random_blocks("Q4_K", 1, 256).data.tobytes())
    assert f"value {random_blocks('Q4_K', 1, 256).values[0, 255]:.9g}" in lines
    assert lines[-1].startswith("q ")
    assert lines[-1].endswith(f" {block + 143} 4-7")


def test_a_weight_in_a_compressed_chunk_has_no_place_in_the_file(tmp_path):
    _, artifact = convert_mixed(tmp_path, compress=True)
    found = run_json("inspect", artifact, "--tensor", "blk.0.attn_output.weight", "--at", "2,575")
    assert found["weight"]["offsets_in"] == "the decompressed chunk"
    assert found["weight"]["value"] == random_blocks("Q8_0", 3, 576).values[2, 575]


def test_a_float_that_is_not_finite_is_null_in_json(tmp_path):
    data = np.array([1.5, np.nan], np.float32).tobytes()
    artifact = convert(
        raw_gguf.write(tmp_path / "m.gguf", [raw_gguf.RawTensor("w", 0, (2,), data)])
    )
    first, second = (
        run_json("inspect", artifact, "--tensor", "w", "--at", at) for at in ("0,0", "0,1")
    )
    assert (first["weight"]["value"], second["weight"]["value"]) == (1.5, None)
    assert second["weight"]["block_offset"] == forge.chunk_offset(artifact, "w") + 4
    assert "value nan" in squeezed(run("inspect", artifact, "--tensor", "w", "--at", "0,1"))


def test_bad_arguments_are_named(tmp_path):
    _, artifact = convert_mixed(tmp_path)
    tensor = ("inspect", artifact, "--tensor", "token_embd.weight")
    assert "has no tensor 'lost'" in refusal("inspect", artifact, "--tensor", "lost")
    assert "50 rows of 256" in refusal(*tensor, "--at", "50,0")
    assert "50 rows of 256" in refusal(*tensor, "--at", "0,256")
    assert "is not ROW,COL" in run(*tensor, "--at", "-1,0", status=2).stderr
    assert "--at needs --tensor" in run("inspect", artifact, "--at", "0,0", status=2).stderr


def test_the_summary_comes_first():
    model = ROOT / "fixtures" / "tiny-llama-Q4_K_M.gguf"
    reader = gguf.GGUFReader(model)
    count = sum(int(tensor.n_elements) for tensor in reader.tensors)
    bits = 8 * sum(int(tensor.n_bytes) for tensor in reader.tensors) / count
    context = reader.fields["llama.context_length"].contents()
    tokens = len(reader.fields["tokenizer.ggml.tokens"].data)
    found = run_json("inspect", model)
    assert (found["parameters"], found["bits_per_weight"]) == (count, bits)
    lines = squeezed(run("inspect", model))
    assert f"{count:,}" in lines[2]
    assert lines[3:8] == [
        f"bits a weight {bits:.2f}",
        f"context length {context:,} tokens",
        f"vocabulary {tokens:,} tokens",
        "chat template yes",
        "runs in transformers yes",
    ]


def test_a_model_that_states_nothing_has_a_summary_too(tmp_path):
    assert squeezed(run("inspect", raw_gguf.write(tmp_path / "m", [], [])))[:5] == [
        "parameters 0",
        "context length not stated",
        "vocabulary not stated",
        "chat template no",
        "runs in transformers no: its metadata has no 'general.architecture'",
    ]


def test_layers_share_a_line_only_where_they_are_alike(tmp_path):
    kinds = [("Q4_K", 2)] * 11 + [("Q6_K", 2)] * 2 + [("Q4_K", 4)]
    tensors = [raw_gguf.tensor(f"blk.{i}.q4.weight", *kind, 256) for i, kind in enumerate(kinds)]
    model = raw_gguf.write(tmp_path / "m", tensors)
    assert [line for line in squeezed(run("inspect", model)) if line.startswith("blk.")] == [
        "blk.*.q4.weight x 11 2 x 256 288 B each",
        "blk.13.q4.weight 4 x 256 576 B",
        "blk.*.q4.weight x 2 2 x 256 420 B each",
    ]
    words = run("inspect", model, "--all").stdout.split()
    assert {"general.architecture", *(tensor.name for tensor in tensors)} <= set(words)
