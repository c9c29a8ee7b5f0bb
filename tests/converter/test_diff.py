"""`qpack diff`."""

from dataclasses import replace
from xml.etree import ElementTree

import gguf
import numpy as np
import pytest

from qpack.cli import diff as command
from qpack.cli.output.figure import new_figure
from qpack.converter.diff import diff
from qpack.format_spec.base.workers import JOBS_AHEAD
from qpack.format_spec.store import Store
from testing.models import random_blocks
from tests.support.commands import measure, refusal, run, run_json
from tests.support.files import forge
from tests.support.files.artifacts import chunks_of, convert, convert_mixed
from tests.support.files.raw_gguf import (
    LLAMA,
    STRING,
    UINT32,
    RawTensor,
    array,
    tensor,
    value,
    write,
)


def floats(name, values):
    values = np.asarray(values, np.float32)
    return RawTensor(name, 0, values.shape, values.tobytes())


def tokens(*words):
    return "tokens", array(STRING, [value(STRING, word) for word in words])


@pytest.fixture
def pair(tmp_path):
    same, tuned = tensor("same", "Q6_K", 5, 256), tensor("tuned", "Q4_K", 33, 512)
    before = [
        same,
        tuned,
        tensor("removed", "F32", 4),
        tensor("reshaped", "Q4_K", 2, 512),
        tensor("retyped", "Q4_K", 20, 256),
    ]
    after = [
        tensor("added", "F32", 4),
        tensor("retyped", "Q6_K", 20, 256),
        replace(before[3], shape=(4, 256)),
        tensor("tuned", "Q4_K", 33, 512, seed=1),
        same,
    ]
    return (
        write(tmp_path / "a.gguf", before, [LLAMA, tokens("a", "b"), ("old", value(UINT32, 1))]),
        write(tmp_path / "b.gguf", after, [tokens("a", "c"), LLAMA, ("new", value(STRING, "x"))]),
    )


@pytest.mark.parametrize("packed", ["", "a", "b", "ab"])
def test_each_kind_of_change_is_told_apart(pair, packed):
    a = convert(pair[0], "a.qpack", compress=True) if "a" in packed else pair[0]
    b = convert(pair[1], "b.qpack", arch="sm_70", weightless=True) if "b" in packed else pair[1]
    found = run_json("diff", a, b, "--values", status=1)
    assert found["metadata"] == [
        {"name": "new", "a": None, "b": "x"},
        {"name": "old", "a": "1", "b": None},
        {"name": "tokens", "a": "[2 values]", "b": "[2 values]"},
    ]
    assert (found["added"], found["removed"], found["changed"]) == (
        ["added"],
        ["removed"],
        ["tuned"],
    )
    assert found["reshaped"] == [{"name": "reshaped", "a": [2, 512], "b": [4, 256]}]
    assert found["retyped"] == [{"name": "retyped", "a": "Q4_K", "b": "Q6_K"}]
    assert (found["packing"] is not None) == (packed == "ab")

    values = {change["name"]: change for change in found["values"]}
    assert values.keys() == {"tuned", "reshaped", "retyped"}
    assert values["reshaped"]["note"] == "the shapes differ"
    for name, x, y in [
        ("tuned", random_blocks("Q4_K", 33, 512), random_blocks("Q4_K", 33, 512, seed=1)),
        ("retyped", random_blocks("Q4_K", 20, 256), random_blocks("Q6_K", 20, 256)),
    ]:
        error = y.values.astype(np.float64) - x.values
        assert values[name]["largest"] == np.abs(error).max()
        relative = np.linalg.norm(error) / np.linalg.norm(x.values.astype(np.float64))
        assert values[name]["relative_rms"] == pytest.approx(relative, rel=1e-12)


def test_the_summary_has_a_section_for_each(pair):
    lines = [
        " ".join(x.split()) for x in run("diff", *pair, "--values", status=1).stdout.splitlines()
    ]
    for title, first_row in {
        "Metadata (3)": "new (none) -> x",
        "Added tensors (1)": "added",
        "Removed tensors (1)": "removed",
        "Reshaped tensors (1)": "reshaped 2 x 512 -> 4 x 256",
        "Retyped tensors (1)": "retyped Q4_K -> Q6_K",
        "Changed weights (1)": "tuned",
        "Values": "tensor largest relative RMS",
    }.items():
        assert lines[lines.index(title) + 1] == first_row
    assert "tokens [2 values] (the contents or the type changed)" in lines
    assert lines[2] == "metadata: DIFFERENT, weights: DIFFERENT, packing: not compared"
    assert lines[-1].endswith("qpack eval {} {} --text FILE".format(*pair))


def test_it_opens_with_the_sizes(tmp_path):
    a, b = (write(tmp_path / kind, [tensor("w", kind, 64, 256)]) for kind in ("Q8_0", "Q4_K"))
    assert [" ".join(x.split()) for x in run("diff", a, b, status=1).stdout.splitlines()[:2]] == [
        f"{a} 17.1 KiB 8.50 bits a weight",
        f"{b} 9.1 KiB 4.50 bits a weight",
    ]
    light = convert(b, weightless=True)
    nbytes = light.stat().st_size + b.stat().st_size
    found = run_json("diff", a, light, status=1)["models"][1]
    assert found == {"file": str(light), "bytes": nbytes, "bits_per_weight": 4.5}


def test_a_changed_chat_template_is_a_unified_diff(tmp_path):
    def model(name, last):
        template = "".join(f"{{{{ line {i} of a long template }}}}\n" for i in range(9)) + last
        keys = [LLAMA, ("tokenizer.chat_template", value(STRING, template))]
        return write(tmp_path / f"{name}.gguf", [tensor("w", "Q4_K", 1, 256)], keys)

    a, b = model("a", "  old"), convert(model("b", "  new\x1b"), weightless=True)
    shown = run("diff", a, b, status=1).stdout
    assert f"--- {a}\n+++ {b}\n@@ -7,4 +7,4 @@\n {{{{ line 6" in shown
    assert shown.endswith("-  old\n+  new\\x1b\n")
    (tmp_path / "b.gguf").unlink()
    assert "'tokenizer.chat_template' is not shown" in run("diff", a, b, status=1).stderr


def test_storage_is_not_a_difference(tmp_path):
    model, artifact = convert_mixed(tmp_path)
    for other in (model, convert(model, "z", compress=True), convert(model, "w", weightless=True)):
        assert run_json("diff", artifact, other, "--values")["same"]


def test_packing_is_reported_apart_from_weights(tmp_path):
    model, artifact = convert_mixed(tmp_path)
    other = convert(model, "other", arch="sm_70", only="token_embd.*")
    forge.rewrite_manifest(other, version=[1, 4])
    found = run_json("diff", artifact, other, status=1)
    assert not (found["same"] or found["changed"] or found["metadata"])
    changes = {(c["name"], c["a"], c["b"]): c["tensors"] for c in found["packing"]}
    assert changes["version", "1.0", "1.4"] == changes["target arch", "sm_80", "sm_70"] == []
    assert changes["layout", "q6_k/mma16", "q6_k/row32"] == ["token_embd.weight"]
    step = "change_layout(q5_k/raw -> q5_k/mma16)"
    assert changes["transforms", step, "none"] == ["blk.0.attn_k.weight"]
    summary = run("diff", artifact, other, status=1).stdout
    assert "in blk.0.attn_q.weight and 1 more" in summary
    assert summary.splitlines()[2] == "metadata: same, weights: same, packing: DIFFERENT"
    assert run_json("diff", artifact, other, "--weights-only")["packing"] is None


def test_one_layout_name_over_two_contracts_is_a_difference(tmp_path):
    model, artifact = convert_mixed(tmp_path)
    other = forge.write_unseen(model, tmp_path / "other", "mma16")
    packing = run_json("diff", artifact, other, status=1)["packing"]
    assert "contract of q4_k/mma16" in [change["name"] for change in packing]


def test_two_artifacts_are_compared_from_their_manifests_alone(pair):
    a, b = convert(pair[0], "a.qpack"), convert(pair[1], "b.qpack", weightless=True)
    forge.flip_bit(a, forge.chunk_offset(a, "same"))
    pair[1].unlink()
    assert run_json("diff", a, b, status=1)["changed"] == ["tuned"]
    assert "is missing" in refusal("diff", a, b, "--values")


@pytest.mark.parametrize(
    ("x", "y", "largest", "note"),
    [
        (floats("w", [0, 0]), floats("w", [0, -3]), 3, "the first is all zeros"),
        (floats("w", [1, np.inf]), floats("w", [2, np.inf]), None, "some values are not finite"),
        (RawTensor("w", 153, (2,), b"ab"), floats("w", [0, 1]), None, "type 153 cannot be decoded"),
    ],
)
def test_values_that_have_no_ratio_say_why(tmp_path, x, y, largest, note):
    a, b = write(tmp_path / "a", [x]), write(tmp_path / "b", [y])
    found = run_json("diff", a, b, "--values", status=1)["values"]
    assert found == [{"name": "w", "largest": largest, "relative_rms": None, "note": note}]


def test_values_of_a_large_tensor_are_compared_in_bounded_memory(tmp_path):
    rows = np.tile(random_blocks("Q4_K", 16, 4096).data, (1200, 1))
    assert rows.size // 144 * 256 * 4 > 256 << 20
    a = write(tmp_path / "a", [RawTensor("w", 12, (len(rows), 4096), rows.tobytes())])
    last_row = gguf.dequantize(rows[-1], gguf.GGMLQuantizationType.Q4_K)
    rows[-1] = 0
    b = write(tmp_path / "b", [RawTensor("w", 12, (len(rows), 4096), rows.tobytes())])
    result, peak_mib = measure("diff", convert(a), b, "--values", "--json")
    assert f'"largest": {float(np.abs(last_row).max())}' in result.stdout
    assert peak_mib <= 256


@pytest.fixture
def layered(tmp_path):
    """Layer i of "w" is off by i / 8, "same" is not, and the head is doubled."""

    def model(name, off):
        tensors = [floats(f"blk.{i}.w", [4 + off * i / 2]) for i in range(12)]
        tensors += [floats(f"blk.{i}.same", [1]) for i in range(11)]
        return write(tmp_path / name, [*tensors, floats("$head^{$", [1 + off])])

    return model("a.gguf", 0), model("b.gguf", 1)


def test_layers_share_a_line_with_their_worst_figures(layered):
    lines = [
        " ".join(x.split()) for x in run("diff", *layered, "--values", status=1).stdout.splitlines()
    ]
    assert lines[4:7] == ["Changed weights (12)", "blk.*.w x 11", "$head^{$"]
    assert lines[-4:-2] == ["blk.*.w x 11 5.5 1.38 at worst, in blk.11.w", "$head^{$ 1 1"]


def test_any_difference_takes_under_50_lines_unless_all_is_asked_for(tmp_path):
    def side(seed, kind):
        tensors = [
            made
            for i in range(60)
            for made in (
                tensor(f"only{seed}_{i}", "F32", 1),
                tensor(f"changed{i}", "F32", 1, seed=seed),
                tensor(f"reshaped{i}", "Q4_K", 1 + seed * i, 256),
                tensor(f"retyped{i}", kind, 1, 256),
            )
        ]
        keys = [(f"key{i}", value(UINT32, seed)) for i in range(60)]
        path = write(tmp_path / f"{seed}.gguf", tensors, keys)
        return convert(path, f"{seed}.qpack", arch=["sm_70", "sm_80"][seed])

    args = ("diff", side(0, "Q4_K"), side(1, "Q6_K"), "--values")
    short, whole = run(*args, status=1).stdout, run(*args, "--all", status=1).stdout
    assert len(short.splitlines()) < 50 and short.count("more; --all lists them") == 8
    assert " more" not in whole
    assert {"key59", "only0_59", "only1_59", "changed59", "reshaped59", "retyped59"} <= set(
        whole.split()
    )


def test_the_plot_has_each_error_at_its_layer_and_tensor(layered, tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(
        command, "new_figure", lambda p: figures.append(new_figure(p)) or figures[0]
    )
    assert not run_json("diff", *layered, "--values", "--plot", tmp_path / "e.svg", status=1)[
        "same"
    ]
    layers, others, _ = figures[0].axes
    assert [label.get_text() for label in layers.get_yticklabels()] == ["blk.*.same", "blk.*.w"]
    assert layers.collections[0].get_array().tolist() == [
        [0] * 11 + [None],
        [i / 8 for i in range(12)],
    ]
    assert [bar.get_width() for bar in others.patches] == [1]
    assert {"blk.*.w", "$head^{$"} <= set(
        ElementTree.parse(tmp_path / "e.svg").getroot().itertext()
    )


@pytest.mark.parametrize("tensors", [[], [floats("w", [1])], [floats("blk.0.名", [np.nan])]])
def test_a_plot_of_no_difference_says_so(tmp_path, tensors):
    model = write(tmp_path / "a", tensors)
    assert run("diff", model, model, "--values", "--plot", tmp_path / "e.svg").stderr == ""
    assert "no values differ" in (tmp_path / "e.svg").read_text()


def test_a_plot_that_cannot_be_made_is_refused(layered, tmp_path):
    a, b = layered[0], layered[1].rename(tmp_path / "b.svg")
    assert "--plot needs --values" in run("diff", a, b, "--plot", "e.svg", status=2).stderr
    assert "is the input" in refusal("diff", a, b, "--values", "--plot", b)
    assert "does not exist" in refusal(
        "diff", a, b, "--values", "--plot", tmp_path / "no" / "e.svg"
    )


def test_ctrl_c_waits_for_a_few_chunks_and_not_for_a_tensor(tmp_path, monkeypatch):
    model = write(tmp_path / "a", [floats("w", np.ones((1000, 64)))])
    read_chunk, reads = Store.read_chunk, []
    monkeypatch.setattr(Store, "read_chunk", lambda *a: reads.append(a) or read_chunk(*a))

    def interrupt(*_):
        raise KeyboardInterrupt

    with chunks_of(256), Store(model) as store, pytest.raises(KeyboardInterrupt):
        diff(store, store, values=True, weights_only=False, progress=interrupt)
    assert 0 < len(reads) <= JOBS_AHEAD
