"""`qpack convert`, its options, and `qpack unpack`."""

import filecmp
import shutil
from pathlib import Path

import pytest

import qpack
from qpack.converter.unpack import unpack
from qpack.format_spec.base.errors import QpackWarning, UsageError
from qpack.format_spec.base.sizes import parse_size
from tests.support.commands import finish, measure, refusal, run, run_json, start
from tests.support.files import forge, raw_gguf
from tests.support.files.artifacts import (
    LAYOUT_OPTIONS,
    MODE_OPTIONS,
    convert,
    convert_mixed,
    names_in,
    unpacked,
)
from tests.support.files.raw_gguf import RawTensor, tensor, write_mixed


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_mixed(tmp_path / "model.gguf")


def tensors_of(artifact, key):
    return {tensor["name"]: tensor[key] for tensor in forge.read_manifest(artifact)["tensors"]}


@pytest.mark.parametrize("mode", MODE_OPTIONS)
@pytest.mark.parametrize("layout", LAYOUT_OPTIONS)
def test_every_layout_and_mode_round_trips(tmp_path, layout, mode):
    model, artifact = convert_mixed(tmp_path, **LAYOUT_OPTIONS[layout], **MODE_OPTIONS[mode])
    assert tensors_of(artifact, "layout")["blk.0.attn_q.weight"] == f"q4_k/{layout}"
    assert unpacked(artifact) == model.read_bytes()


@pytest.mark.parametrize("rows", [1, 15, 16, 17, 50_257])
def test_any_row_count_is_packed(tmp_path, rows):
    model = raw_gguf.write(tmp_path / "m.gguf", [tensor("w", "Q6_K", rows, 256)])
    artifact = convert(model)
    assert tensors_of(artifact, "layout") == {"w": "q6_k/mma16"}
    assert tensors_of(artifact, "padded_shape") == {"w": [-(-rows // 16) * 16, 256]}
    assert unpacked(artifact) == model.read_bytes()


@pytest.mark.parametrize("flags", [[], ["--compress"], ["--weightless"]])
def test_the_same_input_gives_the_same_bytes_anywhere(model, tmp_path, flags):
    (tmp_path / "elsewhere").mkdir()
    copy = shutil.copy(model, tmp_path / "elsewhere")
    run("convert", model, "-o", "a.qpack", *flags)
    other = start("convert", copy, "-o", "b.qpack", *flags, env={"PYTHONHASHSEED": "7"})
    assert finish(other).returncode == 0
    assert filecmp.cmp("a.qpack", "b.qpack", shallow=False)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("m.Q4_K_M.gguf", "m.Q4_K_M.qpack"), ("M.GGUF", "M.qpack"), ("sha256-1f", "sha256-1f.qpack")],
)
def test_the_default_output_is_in_the_current_folder(model, tmp_path, name, expected):
    (tmp_path / "in").mkdir()
    result = run_json("convert", model.rename(tmp_path / "in" / name))
    assert (result["output"], names_in(tmp_path)) == (expected, sorted(["in", expected]))
    assert result["artifact_bytes"] == Path(expected).stat().st_size
    assert result["target"] == {"arch": "sm_80", "family": "mma16"}


def test_the_summary_says_what_was_packed_what_was_not_and_why(model):
    result = run("convert", model)
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert lines[0] == "Wrote model.qpack"
    assert any(line.startswith("runs on sm_75 and later") for line in lines)
    assert any(line.startswith("packed 6 of 9 tensors") for line in lines)
    assert any(line.startswith("Q4_K q4_k/mma16 2 31.5 KiB") for line in lines)
    assert "kept as it is: TQ2_0 has no mma16 layout" in result.stdout
    assert "kept as it is: F32 is not quantized" in result.stdout
    assert "5.1 KiB over raw" in result.stdout
    assert result.stderr == ""


def test_tensors_that_are_no_matrices_are_carried_with_the_reason(tmp_path):
    tensors = [
        tensor("vector", "Q4_K", 256),
        RawTensor("empty", 12, (0, 256)),
        tensor("long", "Q8_0", 1, 1 << 19),
    ]
    model = raw_gguf.write(tmp_path / "m.gguf", tensors)
    artifact = convert(model, chunk_bytes=100_000)
    assert tensors_of(artifact, "reason") == {
        "vector": "it is not a matrix",
        "empty": "it is empty",
        "long": "its rows are over 524,288 bytes",
    }
    assert unpacked(artifact) == model.read_bytes()


@pytest.mark.parametrize("card", ["4090", "Tesla V100", "RTX 4070 Ti", "a100-80gb"])
def test_a_card_is_the_target_that_check_takes_it_for(model, card):
    checked = run_json("check", model, "--arch", card)["arch"]
    assert run_json("convert", model, "--arch", card)["target"]["arch"] == checked


@pytest.mark.parametrize("arch", [70, 72, 75, 80, 86, 89, 90, "90a", 100, 120])
def test_each_architecture_gets_its_fastest_family(model, arch):
    family = "row32" if arch in (70, 72) else "mma16"
    result = run_json("convert", model, "--arch", f"sm_{arch}")
    assert result["target"] == {"arch": f"sm_{arch}", "family": family}
    assert tensors_of("model.qpack", "layout")["token_embd.weight"] == f"q6_k/{family}"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--arch", "hopper"], "write it like sm_80"),
        (["--arch", "sm_61"], "too old"),
        (["--weightless", "--compress"], "no weights to --compress"),
        (["--scales", "compact", "--budget", "1M"], "--budget limits --scales wide"),
        (["--budget", "lots"], "'lots' is not a size"),
        (["--only", "*.nothing"], "'*.nothing' matches no tensor"),
        (["-o", "missing/out.qpack"], "the folder missing does not exist"),
        (["-o", ".", "--force"], "is a folder"),
        (["-o", "x" * 300], "File name too long"),
    ],
)
def test_bad_options_are_refused_before_any_output(model, tmp_path, flags, cause):
    assert cause in refusal("convert", model, *flags)
    assert names_in(tmp_path) == ["model.gguf"]


def test_python_callers_get_a_usage_error(model):
    with pytest.raises(UsageError, match="'compact' or 'wide'"):
        qpack.convert(model, scales="narrow")


def test_only_packs_what_matches_and_carries_the_rest(model):
    run("convert", model, "--only", "*.attn_[qk].*", "--only", "token_embd.weight")
    packed = {name for name, steps in tensors_of("model.qpack", "transforms").items() if steps}
    assert packed == {"blk.0.attn_q.weight", "blk.0.attn_k.weight", "token_embd.weight"}
    assert tensors_of("model.qpack", "reason")["blk.0.attn_v.weight"] == "left out by --only"
    assert unpacked("model.qpack") == model.read_bytes()


@pytest.mark.parametrize("flags", [[], ["--weightless"], ["--arch", "sm_70", "--scales", "wide"]])
def test_a_dry_run_writes_nothing_and_predicts_everything(model, tmp_path, flags):
    assert "Would write model.qpack" in run("convert", model, "--dry-run", *flags).stdout
    predicted = run_json("convert", model, "--dry-run", *flags)
    assert names_in(tmp_path) == ["model.gguf"]
    assert predicted == run_json("convert", model, *flags) | {"dry_run": True}


def test_compression_frames_only_the_chunks_that_shrink(tmp_path):
    noise = tensor("", "Q8_0", 32, 4096).data[:8192]
    model = raw_gguf.write(
        tmp_path / "m.gguf", [RawTensor("w", 0, (2, 1024), noise[:4096] + bytes(4096))]
    )
    artifact = convert(model, compress=True, chunk_bytes=4096)
    plain, framed = tensors_of(artifact, "chunks")["w"]["frames"]
    assert (plain, framed < 100) == (4096, True)
    assert forge.read_manifest(artifact)["requires"] == ["zstd"]
    assert unpacked(artifact) == model.read_bytes()


def test_wide_scales_in_a_family_without_them_say_so(model):
    result = run("convert", model, "--scales", "wide")
    assert "warning: mma16 has no wide variant" in result.stderr
    assert tensors_of("model.qpack", "layout")["blk.0.attn_q.weight"] == "q4_k/mma16"
    with pytest.warns(QpackWarning, match="no wide variant"):
        qpack.convert(model, budget="1GiB", force=True)


@pytest.mark.parametrize(
    ("budget", "widened"),
    [(0, []), (255, ["small"]), (383, ["output.weight"]), (1 << 30, ["output.weight", "small"])],
)
def test_a_budget_is_spent_on_matrices_that_every_token_reads(tmp_path, budget, widened):
    tensors = [
        tensor("token_embd.weight", "Q4_K", 128, 256),
        tensor("experts", "Q4_K", 4, 32, 256),
        tensor("small", "Q4_K", 32, 256),
        tensor("output.weight", "Q4_K", 64, 256),
    ]
    model = raw_gguf.write(tmp_path / "m.gguf", tensors)
    result = qpack.convert(model, tmp_path / "m.qpack", arch="sm_70", scales="wide", budget=budget)
    layouts, reasons = (tensors_of(result.output, key) for key in ("layout", "reason"))
    assert sorted(name for name in layouts if layouts[name].endswith("-wide")) == widened
    assert sum(group.layout_bytes - group.source_bytes for group in result.groups) <= budget
    for name in ("token_embd.weight", "experts"):
        assert reasons[name] == "stayed compact: a token reads only part of it"
    for name in {"small", "output.weight"}.difference(widened):
        assert reasons[name] == "stayed compact: over the budget"


def test_a_budget_counts_a_tied_embedding_as_the_head(tmp_path):
    model = raw_gguf.write(tmp_path / "m.gguf", [tensor("token_embd.weight", "Q4_K", 32, 256)])
    artifact = convert(model, arch="sm_70", budget="1KiB")
    assert tensors_of(artifact, "layout") == {"token_embd.weight": "q4_k/row32-wide"}


def test_the_summary_reports_what_stayed_compact(model):
    summary = run("convert", model, "--arch", "sm_70", "--budget", "1").stdout
    assert "stayed compact: over the budget" in summary


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("0", 0), (500, 500), ("64MB", 64 * 10**6), ("64m", 64 << 20), ("1.5 GiB", 3 << 29)],
)
def test_sizes(text, nbytes):
    assert parse_size(text) == nbytes


def test_progress_rises_to_the_size_of_the_source(tmp_path):
    seen = []
    model, _ = convert_mixed(tmp_path, progress=lambda done, total: seen.append((done, total)))
    assert len(seen) > 9
    assert seen == sorted(seen)
    assert seen[-1] == (model.stat().st_size,) * 2


@pytest.mark.parametrize("command", ["convert", "unpack"])
def test_nothing_is_replaced_without_force(model, command):
    source = model if command == "convert" else convert(model)
    Path("out").write_text("earlier")
    assert "out exists; pass --force" in refusal(command, source, "-o", "out")
    assert Path("out").read_text() == "earlier"
    run(command, source, "-o", "out", "--force")
    assert (
        unpacked("out") if command == "convert" else Path("out").read_bytes()
    ) == model.read_bytes()


def test_a_gguf_is_not_unpacked(model):
    assert "is a GGUF, not an artifact" in refusal("unpack", model, "-o", "again.gguf")


def test_unpack_reports_its_files(model):
    found = run_json("unpack", convert(model), "-o", "out.gguf")
    assert found == {"files": ["out.gguf"], "bytes": model.stat().st_size}


def test_a_weightless_artifact_holds_no_source_bytes(model):
    assert forge.split_artifact(convert(model, weightless=True))[1] == b""


def test_a_moved_source_is_named_with_source(model, tmp_path):
    artifact, content = convert(model, weightless=True), model.read_bytes()
    (tmp_path / "moved").mkdir()
    moved = model.rename(tmp_path / "moved" / model.name)
    assert "there is no" in refusal("unpack", artifact, "-o", "out.gguf")
    assert unpacked(artifact, moved.parent) == content
    run("unpack", artifact, "-o", "out.gguf", "--source", moved.rename(tmp_path / "any name"))
    assert Path("out.gguf").read_bytes() == content


def test_the_summary_says_when_a_weightless_artifact_is_not_beside_its_source(model, tmp_path):
    (tmp_path / "out").mkdir()
    assert "beside its source" in run("convert", model, "--weightless", "-o", "out/m").stdout
    assert "beside its source" not in run("convert", model, "--weightless").stdout


@pytest.mark.real_model
def test_a_real_model_round_trips_within_half_a_percent_of_its_size(tmp_path, real_gguf):
    artifact = tmp_path / "model.qpack"
    result, peak_mib = measure("convert", real_gguf, "-o", artifact)
    assert (result.returncode, peak_mib <= 256) == (0, True)
    assert any(tensors_of(artifact, "transforms").values())
    assert artifact.stat().st_size <= 1.005 * real_gguf.stat().st_size
    (restored,) = unpack(artifact, tmp_path / "model.gguf")
    assert filecmp.cmp(restored, real_gguf, shallow=False)
    artifact.unlink()
    restored.unlink()
