"""Models in several shards become one artifact, and come back as the same shards."""

import os

import pytest

from tests.support.commands import refusal, run, run_json
from tests.support.files import forge, independent_reader
from tests.support.files.artifacts import convert, names_in
from tests.support.files.raw_gguf import tensor, write, write_shards

A, B, C, D = (tensor(name, "Q4_K", 17, 256, seed=i) for i, name in enumerate("abcd"))
GROUPS = [[A], [B, C], [D]]


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    return write_shards(tmp_path / "in", GROUPS)


def contents(paths):
    return {path.name: path.read_bytes() for path in paths}


@pytest.mark.parametrize("flags", [[], ["--compress"], ["--weightless"]])
def test_any_shard_names_the_set_and_unpack_restores_each(shards, tmp_path, flags):
    made = [shard.with_suffix(".qpack") for shard in shards]
    for shard, artifact in zip(shards, made, strict=True):
        run("convert", shard, "-o", artifact, *flags)
    assert len(set(contents(made).values())) == 1
    run("unpack", made[0], "-o", "out")
    assert contents((tmp_path / "out").iterdir()) == contents(shards)
    assert independent_reader.restore(made[0]) == contents(shards)
    assert run_json("verify", made[0], "--source", shards[2])["source_checked"]


def test_the_default_name_leaves_out_the_shard_number(shards):
    assert run_json("convert", shards[1])["output"] == "model.qpack"


def test_a_first_shard_may_hold_only_metadata(tmp_path):
    shards = write_shards(tmp_path, [[], [A, B]])
    found = run_json("inspect", convert(shards[1]))
    assert (found["architecture"], len(found["tensors"])) == ("llama", 2)


def test_siblings_are_found_before_links_are_resolved(shards, tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, shard in enumerate(shards):
        shard.symlink_to(shard.rename(tmp_path / "blobs" / f"9f{number}"))
    assert run_json("convert", shards[1])["sources"] == [shard.name for shard in shards]
    assert "its name does not lead to the others" in refusal("inspect", tmp_path / "blobs" / "9f1")


def test_a_link_to_one_shard_leads_to_the_set(shards, tmp_path):
    (tmp_path / "latest").symlink_to(shards[0])
    assert run_json("inspect", "latest")["sources"] == [shard.name for shard in shards]


def test_a_missing_shard_is_named(shards, tmp_path):
    shards[2].unlink()
    assert f"shard 3 of 3 is missing: {shards[2]}" in refusal("convert", shards[0])
    assert names_in(tmp_path) == ["in"]


@pytest.mark.parametrize(
    ("groups", "taken"),
    [
        ([[A], [B, C, D]], 1),
        ([[A], [B], [D]], 1),
        (GROUPS, 2),
        ([[D], [A, B], [C]], 1),
        ([[A, B], [C], [D]], 1),
    ],
    ids=["another count", "another model", "another number", "a tensor twice", "another cut"],
)
def test_a_foreign_shard_is_named(shards, tmp_path, groups, taken):
    write_shards(tmp_path, groups)[taken].replace(shards[1])
    message = refusal("convert", shards[0])
    assert "foreign" in message
    assert shards[1].name in message


def test_a_whole_model_under_a_shards_name_is_foreign(shards):
    write(shards[1], [B, C])
    assert f"{shards[1]} is a foreign shard" in refusal("convert", shards[0])


def test_a_weightless_artifact_notices_a_shard_of_a_fine_tune(shards, tmp_path):
    artifact = convert(shards[0], weightless=True)
    write_shards(tmp_path, [[A], [B, tensor("c", "Q4_K", 17, 256)], [D]])[1].replace(shards[1])
    (problem,) = run_json("verify", artifact, status=1)["problems"]
    assert problem.startswith(f"{shards[1]} is not the source")
    assert "tensor 'c'" in problem


def test_a_failed_unpack_leaves_no_shard_and_no_folder(shards, tmp_path):
    artifact = convert(shards[0])
    forge.flip_bit(artifact, forge.chunk_offset(artifact, "d"))
    assert "tensor 'd'" in refusal("unpack", artifact, "-o", "out")
    assert names_in(tmp_path) == ["in"]


def test_no_shard_is_overwritten_by_its_own_artifact(shards):
    assert "is the input" in refusal("convert", shards[0], "-o", shards[2], "--force")


def test_a_split_model_has_the_weights_of_the_whole_one(shards, tmp_path):
    found = run_json("diff", write(tmp_path / "whole.gguf", [A, B, C, D]), shards[1], status=1)
    assert not (found["added"] or found["removed"] or found["changed"])
    assert all(change["name"].startswith("split.") for change in found["metadata"])


@pytest.mark.parametrize("flags", [[], ["--weightless"]])
def test_names_that_are_not_utf8_are_found_and_restored(tmp_path, flags):
    shards = write_shards(tmp_path, GROUPS, os.fsdecode(b"caf\xe9"))
    artifact = tmp_path / "m.qpack"
    assert run_json("convert", shards[0], "-o", artifact, *flags)["source_is_beside"]
    run("unpack", artifact, "-o", f"{tmp_path}/out/")
    assert contents((tmp_path / "out").iterdir()) == contents(shards)
    assert run_json("verify", artifact, "--source", tmp_path / "out")["source_checked"]
    assert convert(artifact, "again").read_bytes() == convert(shards[0]).read_bytes()
    forge.rewrite_manifest(artifact, lambda m: m["sources"][0].update(name_hex=b"../x".hex()))
    assert "another name_hex" in refusal("unpack", artifact, "-o", tmp_path / "other")
