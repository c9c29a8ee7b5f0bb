"""A file past a limit is refused by name, within 256 MiB. `refusal_times` holds it to a second."""

from dataclasses import replace

import pytest

import qpack
from qpack.format_spec.base import limits
from tests.support.commands import measure
from tests.support.files.artifacts import convert, names_in, unpacked
from tests.support.files.past_limits import (
    ARTIFACTS,
    GGUFS,
    artifact_after,
    gguf_past,
    nest_without_end,
    nested,
)
from tests.support.files.raw_gguf import RawTensor, tensor, write


def assert_refused_cheaply(limit, *args):
    result, peak_mib = measure(*args)
    assert result.returncode == 2
    assert limit in result.stderr
    assert "over the limit of" in result.stderr
    assert peak_mib <= 256


@pytest.mark.parametrize("limit", GGUFS)
def test_a_gguf_past_a_limit(tmp_path, limit):
    model = gguf_past(limit, tmp_path)
    assert_refused_cheaply(limit, "convert", model, "-o", tmp_path / "out")
    assert names_in(tmp_path) == ["model.gguf"]
    model.unlink()


@pytest.mark.parametrize("limit", ARTIFACTS)
def test_an_artifact_past_a_limit(tmp_path, limit):
    artifact = artifact_after(ARTIFACTS[limit], tmp_path)
    assert_refused_cheaply(limit, "inspect", artifact)
    artifact.unlink()


def test_a_manifest_nested_without_end(tmp_path):
    result, peak_mib = measure("inspect", artifact_after(nest_without_end, tmp_path))
    assert (result.returncode, peak_mib <= 256) == (2, True)
    assert "invalid manifest: maximum recursion depth" in result.stderr


def test_a_name_rank_and_nesting_at_their_limits_are_accepted(tmp_path):
    longest = RawTensor("w" * limits.MAX_NAME_BYTES, 0, (1,) * limits.MAX_RANK, b"1234")
    model = write(tmp_path / "model.gguf", [longest], [("k", nested(limits.MAX_NESTING))])
    assert unpacked(convert(model)) == model.read_bytes()


def test_the_most_tensors_allowed_fit_the_limits_of_a_manifest(tmp_path):
    one = tensor("", "Q8_0", 2, 1, 32)
    tensors = [replace(one, name=f"blk.{i}.ffn_up_exps.weight") for i in range(limits.MAX_TENSORS)]
    model = write(tmp_path / "model.gguf", tensors)
    (group,) = qpack.convert(model, tmp_path / "out", compress=True, dry_run=True).groups
    assert (group.layout, len(group.tensors)) == ("q8_0/mma16", limits.MAX_TENSORS)
