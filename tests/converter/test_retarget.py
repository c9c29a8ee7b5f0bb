"""`qpack convert` of an artifact gives what converting its GGUF gives."""

import os
import warnings
from pathlib import Path

import pytest

import qpack
from tests.support.commands import ROOT, refusal, run, run_json
from tests.support.files import forge, raw_gguf
from tests.support.files.artifacts import (
    LAYOUT_OPTIONS,
    MODE_OPTIONS,
    convert,
    convert_mixed,
    names_in,
)

OPTIONS = LAYOUT_OPTIONS | MODE_OPTIONS | {"only": {"only": "*attn*"}}


@pytest.mark.parametrize("before", OPTIONS)
@pytest.mark.parametrize("after", OPTIONS)
def test_any_options_lead_to_any_others(tmp_path, before, after):
    model, artifact = convert_mixed(tmp_path, chunk_bytes=3000, **OPTIONS[before])
    expected = convert(model, "expected", 7000, **OPTIONS[after]).read_bytes()
    if before != "weightless":
        model.unlink()
    assert convert(artifact, "found", 7000, **OPTIONS[after]).read_bytes() == expected


def test_a_split_model_and_a_layout_from_the_future(tmp_path):
    tensors = [raw_gguf.tensor(name, "Q4_K", 17, 256, seed=i) for i, name in enumerate("abc")]
    shards = raw_gguf.write_shards(tmp_path, [[], tensors[:2], tensors[2:]])
    future = forge.write_unseen(shards[0], tmp_path / "future")
    forge.rewrite_manifest(future, version=[1, 7], annotations={"by": "a later release"})
    assert convert(future, "found").read_bytes() == convert(shards[0]).read_bytes()


def test_released_artifacts(tmp_path):
    golden = ROOT / "fixtures" / "golden"
    artifacts = sorted(golden.rglob("*.qpack"))
    assert artifacts
    with warnings.catch_warnings(action="ignore", category=qpack.QpackWarning):
        for artifact in artifacts:
            source = golden / forge.read_manifest(artifact)["sources"][0]["name"]
            qpack.convert(source, tmp_path / "expected", arch="sm_70", force=True)
            qpack.convert(artifact, tmp_path / "found", arch="sm_70", force=True, source=golden)
            assert (tmp_path / "found").read_bytes() == (tmp_path / "expected").read_bytes()
            run("verify", artifact, "--source", source)


def test_the_weights_are_read_once(tmp_path, monkeypatch):
    model = raw_gguf.write(tmp_path / "m.gguf", [raw_gguf.tensor("w", "Q4_K", 4000, 256)])
    artifact, counts, preadv = convert(model, chunk_bytes=30_000), [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *a: counts.append(n := preadv(*a)) or n)
    convert(artifact, "other", 20_000, arch="sm_70")
    assert 1 <= sum(counts) / artifact.stat().st_size < 1.01


def test_the_default_name_has_the_architecture_and_a_source_can_be_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, artifact = convert_mixed(tmp_path, weightless=True)
    expected = convert(model, "expected", arch="sm_70")
    model.rename("elsewhere")
    assert "is missing" in refusal("convert", artifact, "--arch", "sm_70")
    found = run_json("convert", artifact, "--arch", "sm_70", "--source", "elsewhere")
    assert found["output"] == "model-sm_70.qpack"
    assert found["source_bytes"] == Path("elsewhere").stat().st_size
    assert Path(found["output"]).read_bytes() == expected.read_bytes()
    assert "is the input" in refusal("convert", expected, "-o", expected, "--force")


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: forge.flip_bit(path, forge.chunk_offset(path, "output_norm.weight")),
        lambda path: forge.rewrite_manifest(
            path, lambda m: m["tensors"][-1].update(digest="0" * 32)
        ),
        lambda path: forge.rewrite_manifest(
            path, lambda m: m["tensors"][-1].update(shape=[1, 256], padded_shape=[1, 256])
        ),
    ],
    ids=["a chunk", "the last tensor's digest", "a shape"],
)
def test_damage_is_never_given_fresh_digests(tmp_path, damage):
    _, artifact = convert_mixed(tmp_path)
    assert "'output_norm.weight'" in refusal("convert", damage(artifact), "-o", tmp_path / "out")
    assert names_in(tmp_path) == ["model.gguf", "model.qpack"]
