"""`qpack verify`."""

import hashlib
import os
import shutil
from dataclasses import replace

import pytest

from qpack.converter.verify import verify
from qpack.format_spec.artifact import container
from qpack.format_spec.base.digests import digest
from tests.support.commands import ROOT, refusal, run, run_json
from tests.support.files import forge, raw_gguf
from tests.support.files.artifacts import MODE_OPTIONS, chunks_of, convert, convert_mixed, names_in


def small_model(folder):
    tensors = [raw_gguf.tensor("bias", "F16", 3), raw_gguf.tensor("w", "Q5_0", 1, 64)]
    return raw_gguf.write(folder / "m.gguf", tensors)


def unnoticed_bytes(path, check):
    missed = []
    for offset in range(path.stat().st_size):
        forge.flip_bit(path, offset, offset % 8)
        missed += [offset] * check().ok
        forge.flip_bit(path, offset, offset % 8)
    assert check().ok
    return missed


@pytest.mark.parametrize("mode", MODE_OPTIONS)
def test_a_changed_byte_is_found_anywhere(tmp_path, mode):
    artifact = convert(small_model(tmp_path), **MODE_OPTIONS[mode])
    header, _ = forge.split_artifact(artifact)
    assert mode == "weightless" or any(name.startswith("padding/") for name in header)
    assert unnoticed_bytes(artifact, lambda: verify(artifact)) == []


@pytest.mark.parametrize("mode", MODE_OPTIONS)
def test_a_changed_byte_is_found_anywhere_in_the_source(tmp_path, mode):
    model = small_model(tmp_path)
    artifact = convert(model, **MODE_OPTIONS[mode])
    assert unnoticed_bytes(model, lambda: verify(artifact, model)) == []


def test_an_intact_artifact_passes(tmp_path):
    model, artifact = convert_mixed(tmp_path)
    assert run("verify", artifact).stdout == f"OK: {artifact} is intact\n"
    assert "matches its source" in run("verify", artifact, "--source", model).stdout
    assert run_json("verify", artifact) == {"ok": True, "problems": [], "source_checked": False}


@pytest.mark.parametrize("with_source", [False, True])
@pytest.mark.parametrize("compress", [False, True])
def test_every_damaged_tensor_and_chunk_is_named(tmp_path, compress, with_source):
    model, artifact = convert_mixed(tmp_path, compress=compress)
    damaged = [("token_embd.weight", 1), ("blk.0.attn_q.weight", 0), ("output_norm.weight", 0)]
    for name, index in damaged:
        forge.flip_bit(artifact, forge.chunk_offset(artifact, name, index) + 9)
    flags = ["--source", model] * with_source
    problems = run_json("verify", artifact, *flags, status=1)["problems"]
    for problem, (name, index) in zip(problems, damaged, strict=True):
        assert f"chunk {index} of tensor {name!r}" in problem
    assert run("verify", artifact, *flags, status=1).stdout.endswith("FAILED: 3 problems\n")


def test_damaged_padding_is_found_with_a_source_too(tmp_path):
    model, artifact = convert_mixed(tmp_path)
    forge.flip_bit(artifact, forge.chunk_offset(artifact, "blk.0.attn_q.weight") - 1)
    assert "the padding at byte" in run("verify", artifact, "--source", model, status=1).stdout


def test_a_truncated_artifact_names_the_tensor_that_was_cut(tmp_path):
    _, artifact = convert_mixed(tmp_path)
    size, cut = artifact.stat().st_size, forge.chunk_offset(artifact, "blk.0.attn_k.weight") + 5
    os.truncate(artifact, cut)
    expected = f"truncated in 'tensor/blk.0.attn_k.weight': {cut} bytes found, {size} needed"
    assert expected in run("verify", artifact, status=1).stdout
    assert expected in refusal("inspect", artifact)
    os.truncate(artifact, 500)
    assert "header is truncated" in run("verify", artifact, status=1).stdout


@pytest.mark.parametrize("mode", MODE_OPTIONS)
def test_a_fine_tune_of_the_same_size_and_header_is_another_model(tmp_path, mode):
    _, artifact = convert_mixed(tmp_path, **MODE_OPTIONS[mode])
    tuned = raw_gguf.write_mixed(tmp_path / "tuned.gguf", seed=1)
    problems = run_json("verify", artifact, "--source", tuned, status=1)["problems"]
    assert problems
    assert all("tensor 'token_embd.weight'" in problem for problem in problems)


def test_a_source_of_another_size_is_another_model(tmp_path):
    model, artifact = convert_mixed(tmp_path)
    model.write_bytes(model.read_bytes() + b"\0")
    assert "is not the source of" in run("verify", artifact, "--source", model, status=1).stdout


def test_a_source_proves_the_packing_and_not_only_the_digests(tmp_path):
    model = small_model(tmp_path)
    artifact = convert(model)
    start = forge.chunk_offset(artifact, "w")
    stored = forge.flip_bit(artifact, start).read_bytes()[start:]
    forge.rewrite_manifest(
        artifact, lambda m: m["tensors"][1]["chunks"].update(digests=[digest(stored)])
    )
    run("verify", artifact)
    assert "tensor 'w'" in run("verify", artifact, "--source", model, status=1).stdout


def test_a_weightless_artifact_fails_without_its_gguf(tmp_path):
    model, artifact = convert_mixed(tmp_path, weightless=True)
    model.unlink()
    assert run("verify", artifact, status=1).stdout.endswith("FAILED: 1 problem\n")
    result = run_json("verify", artifact, status=1)
    assert not result["ok"] and not result["source_checked"]
    assert model.name in result["problems"][0]
    assert "is missing" in refusal("verify", artifact, "--source", model)


def test_a_gguf_passes_only_while_it_is_whole(tmp_path):
    model = raw_gguf.write_mixed(tmp_path / "m.gguf")
    assert run("verify", model).stdout == f"OK: {model} is whole, and its scales are finite\n"
    for size, place in [(model.stat().st_size // 2, "tensor"), (30, "its header")]:
        os.truncate(model, size)
        (problem,) = run_json("verify", model, status=1)["problems"]
        assert f"truncated in {place}" in problem


def spoiled(tensor, offset):
    return replace(tensor, data=tensor.data[:offset] + b"\0\x7c" + tensor.data[offset + 2 :])


def test_a_ggufs_bad_scales_are_named(tmp_path):
    tensors = [
        spoiled(raw_gguf.tensor("experts", "Q8_0", 3, 20, 64), (47 * 2 + 1) * 34),
        raw_gguf.tensor("good", "Q4_K", 2, 256),
        spoiled(raw_gguf.tensor("norm", "F16", 8), 6),
    ]
    with chunks_of(1000):
        result = run("verify", raw_gguf.write(tmp_path / "m.gguf", tensors), status=1)
    experts, norm, verdict = result.stdout.splitlines()
    assert experts.endswith("'experts' has a scale that is not finite, first in row 7 of expert 2")
    assert "'norm' has a value that is not finite" in norm
    assert verdict == "FAILED: 2 problems"


@pytest.mark.parametrize("mode", MODE_OPTIONS)
def test_the_sha256_is_that_of_the_gguf(tmp_path, mode):
    model, artifact = convert_mixed(tmp_path, **MODE_OPTIONS[mode])
    expected = hashlib.sha256(model.read_bytes()).hexdigest()
    for file in (model, artifact):
        assert run("verify", file, "--sha256").stdout.startswith(f"{expected}  model.gguf\nOK")
    model.unlink()
    if mode == "weightless":
        assert "is missing" in refusal("verify", artifact, "--sha256")
    else:
        assert run_json("verify", artifact, "--sha256")["sha256"] == {"model.gguf": expected}
        forge.flip_bit(artifact, forge.chunk_offset(artifact, "token_embd.weight"))
        assert "sha256" not in run_json("verify", artifact, "--sha256", status=1)


def test_each_shard_is_hashed_and_needed(tmp_path):
    shards = sorted(ROOT.glob("fixtures/golden/split-*.gguf"))
    expected = {one.name: hashlib.sha256(one.read_bytes()).hexdigest() for one in shards}
    for file in (shards[1], ROOT / "fixtures/golden/mma16-split.qpack"):
        assert run_json("verify", file, "--sha256")["sha256"] == expected
    alone = shutil.copy(shards[0], tmp_path)
    assert "shard 2 of 2 is missing" in run("verify", alone, status=1).stdout


def test_what_is_no_model_is_an_error_and_not_damage(tmp_path):
    model = small_model(tmp_path)
    assert "has no source" in refusal("verify", model, "--source", model)
    assert "version 1" in refusal("verify", raw_gguf.write(model, version=1))
    model.write_text("<html>")
    assert "HTML page" in refusal("verify", model)
    assert "No such file" in refusal("verify", tmp_path / "lost.qpack")


@pytest.mark.parametrize("mode", MODE_OPTIONS)
def test_one_wrong_bit_stops_unpack_and_inspect_with_the_tensors_name(tmp_path, mode):
    model, artifact = convert_mixed(tmp_path, **MODE_OPTIONS[mode])
    name = "token_embd.weight"
    if mode == "weightless":
        forge.flip_bit(model, forge.read_manifest(artifact)["tensors"][0]["offset"])
    else:
        forge.flip_bit(artifact, forge.chunk_offset(artifact, name))
    assert repr(name) in refusal("unpack", artifact, "-o", tmp_path / "out.gguf")
    assert repr(name) in refusal("inspect", artifact, "--tensor", name, "--at", "1,1")
    assert names_in(tmp_path) == ["model.gguf", "model.qpack"]


def swap(key, first, second):
    def edit(manifest):
        a, b = manifest["tensors"][first], manifest["tensors"][second]
        a[key], b[key] = b[key], a[key]

    return edit


LIES = {
    "names": swap("name", 0, 1),
    "a name": lambda m: m["tensors"][0].update(name="c"),
    "a digest": lambda m: m["tensors"][0].update(digest="0" * 32),
    "an empty one's digest": lambda m: m["tensors"][2].update(digest="0" * 32),
    "a shape": lambda m: m["tensors"][0].update(shape=[8, 2], padded_shape=[8, 2]),
    "a type": lambda m: m["tensors"][0]["type"].update(id=30, name="BF16"),
    "a type's name": lambda m: m["tensors"][0]["type"].update(name="BF16"),
    "one too few": lambda m: m["tensors"].pop(),
    "the architecture": lambda m: m.update(architecture="other"),
    "a key's digest": lambda m: m["metadata"]["general.architecture"].update(digest="0" * 32),
    "a key's preview": lambda m: m["metadata"]["general.architecture"].update(preview="other"),
    "the header's size": lambda m: m["sources"][0].update(header_bytes=30),
}


@pytest.mark.parametrize("weightless", [False, True])
@pytest.mark.parametrize("lie", LIES)
def test_a_manifest_that_misstates_its_gguf_is_damage(tmp_path, lie, weightless):
    tensors = [raw_gguf.tensor(name, "F16", 2, 8, seed=i) for i, name in enumerate("ab")]
    model = raw_gguf.write(tmp_path / "m.gguf", [*tensors, raw_gguf.RawTensor("none", 0, (0,))])
    artifact = forge.rewrite_with_entries(convert(model, weightless=weightless), LIES[lie])
    run("inspect", artifact)
    for flags in ([], ["--source", model]):
        assert run_json("verify", artifact, *flags, status=1)["problems"]


def test_a_header_that_the_stock_reader_refuses_is_a_problem(tmp_path, monkeypatch):
    header_json = container.header_json
    monkeypatch.setattr(container, "header_json", lambda *a: header_json(*a).replace(b"U8", b"U9"))
    (problem,) = run_json("verify", convert(small_model(tmp_path)), status=1)["problems"]
    assert "the safetensors library cannot open it" in problem
