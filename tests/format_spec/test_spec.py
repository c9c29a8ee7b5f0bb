"""The specification says what the code does, and is enough to write a reader from."""

import ast
import json
import sys
from pathlib import Path

import pytest

from qpack.format_spec.base import limits
from qpack.format_spec.layouts.contracts import bit_addresses
from qpack.format_spec.layouts.shipped import LAYOUTS
from tests.support.files import forge, independent_reader
from tests.support.files.artifacts import LAYOUT_OPTIONS, MODE_OPTIONS, convert_mixed
from tests.support.files.raw_gguf import write_mixed
from tools import generated_spec

STALE = "run `python -m tools.generated_spec`"


def test_the_pictures_and_tables_are_current():
    text = generated_spec.SPEC.read_text(encoding="utf-8")
    assert text == generated_spec.current_spec(), STALE
    packed = {one.contract.type for one in LAYOUTS.values() if one.variant != "raw"}
    assert all(name in text for name, one in LAYOUTS.items() if one.contract.type in packed)


def test_every_limit_is_listed():
    listed = {name for names in generated_spec.LIMITS.values() for name in names}
    assert listed == {name for name in vars(limits) if name.startswith("MAX_")}


def test_the_worked_example_is_true():
    assert "= 421" in generated_spec.SPEC.read_text(encoding="utf-8")
    assert bit_addresses(LAYOUTS["q4_k/raw"].contract)["q"][0, 100, 1] == 421


def test_the_schema_is_current():
    assert generated_spec.SCHEMA.read_text(encoding="utf-8") == generated_spec.current_schema(), (
        STALE
    )


def test_the_schema_accepts_a_manifest_and_refuses_a_broken_one(tmp_path):
    import jsonschema  # Here, so that `make gpu-check` can collect the tests without it.

    validator = jsonschema.Draft202012Validator(json.loads(generated_spec.SCHEMA.read_bytes()))
    _, artifact = convert_mixed(tmp_path, arch="sm_70", scales="wide", compress=True)
    manifest = forge.read_manifest(artifact)
    validator.validate(manifest)
    manifest["tensors"][0]["transforms"][0]["op"] = "transpose"
    assert not validator.is_valid(manifest)


def test_the_independent_reader_imports_nothing_of_ours():
    tree = ast.parse(Path(independent_reader.__file__).read_bytes())
    imported = {n.module for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)}
    imported |= {a.name for n in ast.walk(tree) if isinstance(n, ast.Import) for a in n.names}
    assert imported - sys.stdlib_module_names == {"numpy", "xxhash", "zstandard"}


@pytest.mark.parametrize("mode", MODE_OPTIONS)
@pytest.mark.parametrize("layout", LAYOUT_OPTIONS)
def test_the_independent_reader_restores_what_is_written_today(tmp_path, layout, mode):
    model, artifact = convert_mixed(tmp_path, **LAYOUT_OPTIONS[layout], **MODE_OPTIONS[mode])
    assert independent_reader.restore(artifact) == {model.name: model.read_bytes()}


def test_the_independent_reader_restores_an_unseen_layout(tmp_path):
    model = write_mixed(tmp_path / "model.gguf")
    artifact = forge.write_unseen(model, tmp_path / "model.qpack")
    assert independent_reader.restore(artifact) == {model.name: model.read_bytes()}


def test_the_independent_reader_notices_damage(tmp_path):
    _, artifact = convert_mixed(tmp_path)
    forge.flip_bit(artifact, forge.chunk_offset(artifact, "blk.0.attn_q.weight", 1))
    with pytest.raises(ValueError, match="damaged"):
        independent_reader.restore(artifact)
