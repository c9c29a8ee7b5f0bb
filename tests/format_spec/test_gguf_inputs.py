"""Each kind of GGUF that people have: accepted, accepted with a warning, or refused."""

import os
import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest

from qpack.format_spec.gguf import header
from qpack.format_spec.gguf.metadata import Metadata
from tests.support.commands import refusal, run, run_json
from tests.support.files import forge, independent_reader
from tests.support.files.artifacts import names_in
from tests.support.files.raw_gguf import (
    ARRAY,
    CODES,
    FLOAT32,
    LLAMA,
    STRING,
    UINT32,
    RawTensor,
    array,
    build,
    tensor,
    value,
)

UP, GATE = tensor("ffn_up", "Q4_K", 17, 256), tensor("ffn_gate", "Q6_K", 3, 512)
USUAL = build([UP, GATE])


def aligned(alignment):
    metadata = [LLAMA, ("general.alignment", value(UINT32, alignment))]
    return build([UP, GATE], metadata, alignment=alignment)


def with_metadata(*pairs):
    return build([UP], [LLAMA, *pairs])


def every_type():
    sizes = {k.value: size for k, size in gguf.GGML_QUANT_SIZES.items()}
    sizes[gguf.GGMLQuantizationType.Q8_1.value] = (32, 36)
    return [RawTensor(f"t{i}", i, (2, n), b"\1" * 2 * size) for i, (n, size) in sizes.items()]


NESTED = array(ARRAY, [array(STRING, [value(STRING, "a")]), array(UINT32, [])])
ACCEPTED = {
    "version 2": build([UP, GATE], version=2),
    **{f"alignment {n}": aligned(n) for n in (1, 8, 24, 64, 65536)},
    "no final padding": build([UP, GATE], pad_end=False),
    "trailing bytes": USUAL + b"signature",
    "padding that is not zero": build([UP, GATE], filler=b"\xaa"),
    "a gap": build([UP, replace(GATE, offset=9984)], filler=b"\1"),
    "an offset off the alignment": build([UP, replace(GATE, offset=2449)]),
    "tensors out of order": build([replace(UP, offset=4096), replace(GATE, offset=0)]),
    "no tensors": build([]),
    "no tensors and no padding": build([], pad_end=False),
    "nothing at all": build([], [], pad_end=False),
    "no architecture": build([UP], []),
    "a numeric architecture": build([UP], [("general.architecture", value(UINT32, 7))]),
    "a token that is not UTF-8": with_metadata(("tokens", array(STRING, [value(STRING, b"\xff")]))),
    "a key that is not UTF-8": with_metadata((b"\xfe", value(STRING, b"\xc3"))),
    "an empty array": with_metadata(("tags", array(STRING, []))),
    "nested arrays": with_metadata(("nested", NESTED)),
    "every scalar": with_metadata(*[(f"key{kind}", value(kind, 1)) for kind in CODES]),
    "a NaN value": with_metadata(("epsilon", value(FLOAT32, np.nan))),
    "split keys on a whole file": with_metadata(("split.no", value(STRING, "none"))),
    "a merged split model": with_metadata(("split.count", value(UINT32, 0))),
    "experts": build([tensor("experts", "Q4_K", 3, 5, 256)]),
    "six dimensions": build([tensor("w", "Q6_K", 2, 1, 2, 1, 3, 256)]),
    "a scalar": build([RawTensor("s", 0, (), b"1234"), UP]),
    "empty tensors": build([RawTensor("a", 12, (0, 256)), UP, RawTensor("b", 12, (4, 0))]),
    "an empty tensor past the end": build([UP, RawTensor("e", 0, (0,), offset=1 << 40)]),
    "a long name": build([replace(UP, name="w" * 1000)]),
    "odd names": build([replace(UP, name=n) for n in ("", "../x", "\0", "名前", b"\xff")]),
    "every type": build(every_type()),
}


def convert_and_unpack(folder, content, *flags):
    """Returns the warnings."""
    model, artifact = folder / "model.gguf", folder / "model.qpack"
    model.write_bytes(content)
    warnings = run("convert", model, "-o", artifact, *flags).stderr
    run("unpack", artifact, "-o", folder / "out.gguf")
    assert (folder / "out.gguf").read_bytes() == content
    assert independent_reader.restore(artifact) == {model.name: content}
    run("verify", artifact, "--source", model)
    run("diff", artifact, model)
    run("inspect", artifact)
    return warnings


@pytest.mark.parametrize("flags", [[], ["--weightless"]])
@pytest.mark.parametrize("kind", ACCEPTED)
def test_accepted(tmp_path, kind, flags):
    assert convert_and_unpack(tmp_path, ACCEPTED[kind], *flags) == ""


@pytest.mark.parametrize("step", [1, 7, 50])
def test_a_header_means_the_same_wherever_its_reads_end(tmp_path, monkeypatch, step):
    tokens = ("tokens", array(STRING, [value(STRING, "x" * length) for length in range(60)]))
    model = tmp_path / "model.gguf"
    model.write_bytes(with_metadata(tokens, ("nested", NESTED), tokens))
    run("convert", model, "-o", tmp_path / "at-once")
    monkeypatch.setattr(header, "_READ_BYTES", step)
    run("convert", model, "-o", tmp_path / "in-steps")
    assert (tmp_path / "in-steps").read_bytes() == (tmp_path / "at-once").read_bytes()


def with_scale(source, block, half):
    data = bytearray(source.data)
    data[block * 144 : block * 144 + 2] = np.float16(half).tobytes()
    return replace(source, data=bytes(data))


FORK = RawTensor("fork", 153, (4, 256), b"\7" * 500)
WARNED = {
    "'general.architecture' is repeated": with_metadata(LLAMA),
    "type 153 is unknown; 'fork'": build([UP, FORK, GATE]),
    "type 153 is unknown; 'fork' and 1 more": build([FORK, UP, replace(FORK, name="last")]),
    "'ffn_up' has a scale that is not finite, first in row 5": build(
        [with_scale(with_scale(UP, 9, np.nan), 5, np.nan)]
    ),
    "'experts' has a scale that is not finite, first in row 1 of expert 2": build(
        [with_scale(tensor("experts", "Q4_K", 3, 5, 512), 23, -np.inf)]
    ),
}


@pytest.mark.parametrize("flags", [[], ["--weightless"]])
@pytest.mark.parametrize("message", WARNED)
def test_accepted_with_a_warning(tmp_path, message, flags):
    (line,) = convert_and_unpack(tmp_path, WARNED[message], *flags).splitlines()
    assert line.startswith("warning: ")
    assert message in line


def test_a_bad_scale_is_placed_correctly_in_a_later_chunk(tmp_path):
    content = build([with_scale(tensor("w", "Q4_K", 30_000, 256), 29_500, np.inf)])
    (tmp_path / "m.gguf").write_bytes(content)
    assert "row 29500" in run("convert", tmp_path / "m.gguf", "-o", tmp_path / "m.qpack").stderr


def test_an_unknown_type_is_carried_up_to_the_next_tensor_and_the_rest_is_packed(tmp_path):
    convert_and_unpack(tmp_path, build([UP, FORK, GATE]))
    tensors = forge.read_manifest(tmp_path / "model.qpack")["tensors"]
    assert [t["layout"] for t in tensors] == ["q4_k/mma16", "raw", "q6_k/mma16"]
    assert (tensors[1]["nbytes"], tensors[1]["reason"]) == (512, "type 153 is unknown")


UNPADDED = build([UP, GATE], pad_end=False)
REFUSED = {
    "the file is empty": b"",
    "truncated: 2 bytes found": b"GG",
    "truncated in its header: 60 bytes found": USUAL[:60],
    f"truncated in tensor 'ffn_gate': 3000 bytes found, {len(UNPADDED)} needed": UNPADDED[:3000],
    "truncated in tensor 'fork'": build([UP, RawTensor("fork", 153, (4,), offset=1 << 20)]),
    "version 1 is too old": build([UP], version=1),
    "version 4 is unknown": build([UP], version=4),
    "big-endian; convert a copy with `gguf-convert-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "not a GGUF file: it is a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "not a GGUF file: it is an HTML page": b"\n<!DOCTYPE html><html>Sign in</html>",
    "not a GGUF file: it is in the older GGML format": b"tjgg\3\0\0\0",
    "not a GGUF file: it looks like safetensors": struct.pack("<Q", 8) + b'{"a":{}}',
    "not a GGUF file: it is an archive": b"PK\3\4" + bytes(60),
    "not a GGUF file: it starts with b'\\x89PNG'": b"\x89PNG\r\n",
    "'general.architecture' is repeated with another value": with_metadata(
        ("general.architecture", value(STRING, "gpt2"))
    ),
    "unknown type 13": with_metadata(("key", struct.pack("<II", 13, 0))),
    "general.alignment is 0": with_metadata(("general.alignment", value(UINT32, 0))),
    "general.alignment is not a whole": with_metadata(("general.alignment", value(STRING, "8"))),
    "'ffn_up' and 'ffn_gate' overlap": build([UP, replace(GATE, offset=2432)]),
    "two tensors are named 'ffn_up'": build([UP, UP]),
    "rows of 576, which is not whole Q4_K blocks": build([replace(UP, shape=(4, 576))]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(tmp_path, message):
    model = tmp_path / "model.gguf"
    model.write_bytes(REFUSED[message])
    assert message in refusal("convert", model, "-o", tmp_path / "model.qpack")
    assert message in refusal("inspect", model)
    assert names_in(tmp_path) == ["model.gguf"]


def test_what_is_not_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("nowhere")
    assert "is a directory" in refusal("inspect", tmp_path)
    assert "is a pipe or device" in refusal("inspect", tmp_path / "pipe")
    assert "No such file" in refusal("inspect", tmp_path / "link")


@pytest.mark.parametrize("name", ["mon modèle (1).gguf", "sha256-6a0746", "m.qpack", "[b]*.txt"])
def test_a_file_is_known_by_its_content_under_any_name(tmp_path, name):
    model, artifact = tmp_path / name, tmp_path / "artefact à moi.gguf"
    model.write_bytes(USUAL)
    run("convert", model, "-o", artifact, "--weightless")
    assert run_json("inspect", model)["kind"] == "gguf"
    assert run_json("inspect", artifact)["kind"] == "weightless"
    assert run_json("verify", artifact)["source_checked"]


def test_the_inputs_folder_is_never_written_to(tmp_path, monkeypatch):
    folder = tmp_path / "read-only"
    folder.mkdir()
    (folder / "model.gguf").write_bytes(USUAL)
    # Root ignores the mode, but any entry made or removed would change the time.
    os.utime(folder, ns=(0, 0))
    folder.chmod(0o555)
    monkeypatch.chdir(tmp_path)
    run("convert", folder / "model.gguf")
    run("verify", "model.qpack", "--source", folder / "model.gguf")
    assert folder.stat().st_mtime_ns == 0


def test_metadata_decodes_to_python_values():
    pairs = [
        ("epsilon", value(FLOAT32, 0.5)),
        ("ids", array(UINT32, [value(UINT32, 3), value(UINT32, 4)])),
        ("nested", NESTED),
        ("token", value(STRING, b"\xff")),
    ]
    assert dict(Metadata(with_metadata(*pairs))) == {
        "general.architecture": "llama",
        "epsilon": 0.5,
        "ids": [3, 4],
        "nested": [["a"], []],
        "token": "\udcff",
    }
