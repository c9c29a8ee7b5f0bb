"""What this release makes of artifacts from later ones."""

import numpy as np
import pytest

from qpack.format_spec.layouts.shipped import LAYOUTS, recognise
from qpack.format_spec.store import Store
from testing.models import random_blocks
from tests.support.commands import refusal, run, run_json
from tests.support.files import forge
from tests.support.files.artifacts import MODE_OPTIONS, chunks_of, convert_mixed, unpacked
from tests.support.files.raw_gguf import write_mixed


def test_a_newer_minor_version_is_read(tmp_path):
    model, artifact = convert_mixed(tmp_path)

    def add_keys(manifest):
        manifest["provenance"] = {"tool": "later"}
        manifest["tensors"][0]["importance"] = [1, 2]

    forge.rewrite_manifest(artifact, add_keys, version=[1, 99])
    assert unpacked(artifact) == model.read_bytes()
    assert run_json("inspect", artifact)["version"] == "1.99"


def test_an_unknown_annotation_is_ignored(tmp_path):
    model, artifact = convert_mixed(tmp_path)
    nested = None
    for _ in range(62):
        nested = [nested]
    forge.rewrite_manifest(artifact, annotations={"tuning": nested, "é": True})
    assert unpacked(artifact) == model.read_bytes()


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_a_newer_major_version_is_refused_by_name_whatever_else_it_holds(tmp_path, command):
    _, artifact = convert_mixed(tmp_path)
    forge.rewrite_manifest(artifact, version=[2, 3], tensors="rearranged")
    assert "format version 2.3 is newer" in refusal(command, artifact)


def test_an_unknown_requirement_is_refused_by_name(tmp_path):
    _, artifact = convert_mixed(tmp_path, compress=True)
    forge.rewrite_manifest(artifact, requires=["sparsity", "zstd"], tensors="rearranged")
    assert "requires sparsity, which" in refusal("unpack", artifact, "-o", tmp_path / "out.gguf")


@pytest.mark.parametrize("mode", MODE_OPTIONS)
@pytest.mark.parametrize("variant", ["future8", "mma16"])
def test_an_unseen_layout_is_undone_from_its_contract_whatever_its_name(tmp_path, variant, mode):
    model = write_mixed(tmp_path / "model.gguf")
    with chunks_of(5000):
        artifact = forge.write_unseen(model, tmp_path / "m.qpack", variant, **MODE_OPTIONS[mode])
    with Store(artifact) as store:
        assert recognise(store.manifest.layouts[f"q4_k/{variant}"]) is None
    assert unpacked(artifact) == model.read_bytes()
    run("verify", artifact, "--source", model)
    found = run_json("inspect", artifact, "--tensor", "blk.0.attn_q.weight", "--at", "41,300")
    assert np.float32(found["weight"]["value"]) == random_blocks("Q4_K", 64, 512).values[41, 300]


def test_a_shipped_layout_is_recognised_under_another_name(tmp_path):
    def shipped(type_name):
        return LAYOUTS[f"{type_name.lower()}/mma16"].contract

    model = write_mixed(tmp_path / "model.gguf")
    with Store(forge.write_unseen(model, tmp_path / "m.qpack", "renamed", shipped)) as store:
        assert recognise(store.manifest.layouts["q6_k/renamed"]) == LAYOUTS["q6_k/mma16"]


def test_a_packed_type_that_this_release_does_not_know_still_unpacks(tmp_path):
    model, artifact = convert_mixed(tmp_path)

    def rename_type(manifest):
        manifest["tensors"][0]["type"] |= {"id": 200, "name": "Q6_LATER"}
        for name in ("q6_k/raw", "q6_k/mma16"):
            manifest["layouts"][name]["type"] = "Q6_LATER"

    forge.rewrite_manifest(artifact, rename_type)
    assert unpacked(artifact) == model.read_bytes()
    message = refusal("inspect", artifact, "--tensor", "token_embd.weight", "--at", "0,0")
    assert "Q6_LATER, which cannot be decoded" in message
