"""The container and its manifest: what they hold, and each way in which they can be wrong."""

import json

import pytest
import safetensors
import zstandard

from qpack.format_spec.artifact.container import frame_header
from qpack.format_spec.base.digests import canonical_json, digest
from qpack.format_spec.base.errors import DamageError, FormatError
from qpack.format_spec.store import Store
from tests.support.files import forge, raw_gguf
from tests.support.files.artifacts import MODE_OPTIONS, convert, convert_mixed, unpacked


@pytest.fixture
def artifact(tmp_path):
    return convert_mixed(tmp_path)[1]


@pytest.mark.parametrize("mode", MODE_OPTIONS)
def test_the_stock_library_opens_it(tmp_path, mode):
    _, artifact = convert_mixed(tmp_path, **MODE_OPTIONS[mode])
    with safetensors.safe_open(artifact, "numpy") as file:
        manifest = json.loads(file.metadata()["qpack.manifest"])
        names = set(file.keys())
        stored = {name: file.get_tensor(name).tobytes() for name in names}
    assert manifest["version"] == [1, 0]
    if mode == "weightless":
        assert not names
    else:
        assert {f"tensor/{tensor['name']}" for tensor in manifest["tensors"]} < names
        assert any(name.startswith("padding/") for name in names)
    if mode == "self-contained":
        assert stored["tensor/output_norm.weight"] == raw_gguf.tensor("", "F32", 256).data


def test_the_stock_library_opens_empty_tensors_and_awkward_names(tmp_path):
    names = ["__metadata__", "rest/0", "padding/0", "", '"\\\n\0']
    tensors = [raw_gguf.RawTensor(name, 0, (0, 4)) for name in names]
    model = raw_gguf.write(tmp_path / "m.gguf", [*tensors, raw_gguf.tensor("w", "Q4_K", 1, 256)])
    with safetensors.safe_open(convert(model), "numpy") as file:
        assert all(file.get_tensor(f"tensor/{name}").size == 0 for name in names)


def test_packed_tensors_are_aligned_in_the_file(artifact):
    packed = [t["name"] for t in forge.read_manifest(artifact)["tensors"] if t["transforms"]]
    assert len(packed) == 6
    assert all(forge.chunk_offset(artifact, name) % 32 == 0 for name in packed)


def test_the_manifest_records_target_contracts_and_transforms(tmp_path):
    _, artifact = convert_mixed(tmp_path, arch="sm_90")
    manifest = forge.read_manifest(artifact)
    assert manifest["architecture"] == "llama"
    assert manifest["target"] == {"arch": "sm_90", "family": "mma16"}
    assert manifest["layouts"]["q4_k/mma16"]["rows"] == 16
    assert manifest["metadata"]["general.architecture"]["digest"] == digest(raw_gguf.LLAMA[1])
    tensors = {tensor["name"]: tensor for tensor in manifest["tensors"]}
    change = {"op": "change_layout", "source": "q4_k/raw", "target": "q4_k/mma16"}
    assert tensors["blk.0.attn_q.weight"]["transforms"] == [change]
    experts = tensors["blk.0.ffn_up_exps.weight"]
    assert experts["transforms"] == [{"op": "pad_rows", "rows": 32}, change]
    assert (experts["shape"], experts["padded_shape"]) == ([3, 20, 256], [3, 32, 256])
    assert tensors["output_norm.weight"]["transforms"] == []
    assert str(tmp_path) not in json.dumps(manifest)


def setting(*path_and_value):
    *path, last, new = path_and_value

    def edit(node):
        for key in path:
            node = node[key]
        node[last] = new

    return edit


def first(*path_and_value):
    """Edit the first tensor: 50 rows of Q6_K, padded to 64, in two chunks."""
    return setting("tensors", 0, *path_and_value)


WRONG = {
    "two tensors share a name": first("name", "output_norm.weight"),
    "names no source file": first("file", 1),
    "overlap or overrun": first("offset", 1 << 40),
    "lies in the header": first("offset", 0),
    "does not match its shape": first("nbytes", 210),
    "partial block": first("shape", [50, 255]),
    "no block size": first("type", "block_weights", 0),
    "Expected `int` >= 0": first("offset", -1),
    "Invalid value 'transpose'": first("transforms", 0, "op", "transpose"),
    "unknown field `order`": first("transforms", 0, "order", 1),
    "end in no layout": first("transforms", [{"op": "pad_rows", "rows": 64}]),
    "not what its layout needs": first("transforms", 0, "rows", 80),
    "has no contract": first("transforms", 1, "target", "q6_k/lost"),
    "not for the type": first("transforms", 1, "target", "q4_k/mma16"),
    "not a raw block": first("transforms", 1, "source", "q6_k/mma16"),
    "do not give its layout": first("layout", "raw"),
    "layout and padded shape": first("padded_shape", [50, 256]),
    "do not cover it": first("chunks", "nbytes", 3360),
    "not whole rows": first("chunks", "chunk_bytes", 6721),
    "chunk size of tensor": first("chunks", "chunk_bytes", 3360 << 20),
    "one checksum for each chunk": first("chunks", "digests", []),
    "but the artifact is not": first("chunks", "frames", [6720, 6720]),
    "layout 'q6_k/mma16'.*outside its plane": setting(
        "layouts", "q6_k/mma16", "planes", 0, "pieces", 3, "at", 1 << 40
    ),
    "unknown field `swizzle`": setting("layouts", "q6_k/mma16", "swizzle", 3),
    "missing or repeated": lambda manifest: manifest["sources"].extend(manifest["sources"]),
    "missing required field `tensors`": lambda manifest: manifest.pop("tensors"),
    "no format version 0.9": setting("version", [0, 9]),
}


@pytest.mark.parametrize("problem", WRONG)
def test_a_wrong_manifest_is_refused(artifact, problem):
    forge.rewrite_manifest(artifact, WRONG[problem])
    with pytest.raises(FormatError, match=problem):
        Store(artifact)


@pytest.mark.parametrize("name", ["../up.gguf", "/abs.gguf", "a/b", "..", ".", "", "a\0b"])
def test_a_source_name_is_never_a_path(artifact, name):
    forge.rewrite_manifest(artifact, setting("sources", 0, "name", name))
    with pytest.raises(FormatError, match="not a plain file name"):
        Store(artifact)


@pytest.mark.parametrize("start", [b'{"annotations":{},', b"{ "])
def test_a_manifest_that_repeats_a_key_or_is_not_canonical_is_refused(artifact, start):
    forge.replace_manifest_text(artifact, start + canonical_json(forge.read_manifest(artifact))[1:])
    with pytest.raises(FormatError, match="not canonical JSON, or repeats a key"):
        Store(artifact)


def test_a_header_that_repeats_an_entry_is_refused(artifact):
    header, data = forge.split_artifact(artifact)
    again = canonical_json({"rest/0": header["rest/0"]})
    text = canonical_json(header)[:-1] + b"," + again[1:]
    artifact.write_bytes(frame_header(text, 65536) + data)
    with pytest.raises(DamageError, match="not the one that its manifest describes"):
        Store(artifact)


def test_bytes_after_the_last_tensor_are_damage(artifact):
    artifact.write_bytes(artifact.read_bytes() + b"\0")
    with pytest.raises(DamageError, match="1 stray bytes"):
        Store(artifact)


def test_a_wrong_tensor_digest_stops_unpacking(artifact):
    forge.rewrite_manifest(artifact, first("digest", digest(b"")))
    with pytest.raises(DamageError, match=r"'token_embd\.weight' does not unpack to its checksum"):
        unpacked(artifact)


def bomb(size):
    """A frame of `size` bytes in all that would expand to 64 MiB."""
    frame = zstandard.compress(bytes(64 << 20))
    return frame.ljust(size, b"\0")[:size]


@pytest.mark.parametrize(
    ("forged", "problem"), [(bomb, "does not decompress to its"), (bytes, "not a zstd frame")]
)
def test_a_frame_must_decompress_to_its_chunk(tmp_path, forged, problem):
    model = raw_gguf.write(tmp_path / "m.gguf", [raw_gguf.tensor("w", "Q4_K", 1, 4096)])
    artifact = convert(model, compress=True)
    (size,) = forge.read_manifest(artifact)["tensors"][0]["chunks"]["frames"]
    frame = forged(size)
    artifact.write_bytes(artifact.read_bytes()[:-size] + frame)
    forge.rewrite_manifest(artifact, first("chunks", "digests", [digest(frame)]))
    with pytest.raises(FormatError, match=problem):
        unpacked(artifact)
