"""Files that are past a limit, each under the words that its refusal must hold."""

import os
import struct

from qpack.format_spec.base import limits
from qpack.format_spec.base.digests import canonical_json
from . import forge
from .artifacts import convert
from .raw_gguf import (
    ARRAY,
    STRING,
    UINT8,
    UINT32,
    RawTensor,
    array,
    build,
    counted,
    tensor,
    value,
    write,
)


def header(tensors, keys, *parts):
    return struct.pack("<4sIQQ", b"GGUF", 3, tensors, keys) + b"".join(parts)


def array_start(kind, count):
    return struct.pack("<IIQ", ARRAY, kind, count)


def nested(depth):
    inner = array(UINT8, [])
    for _ in range(depth - 1):
        inner = array(ARRAY, [inner])
    return inner


def strings_in_two_arrays():
    """The limit is passed only after walking as many strings as it allows, in a full header."""
    strings = array_start(STRING, limits.MAX_STRINGS) + counted("x" * 30) * limits.MAX_STRINGS
    return header(0, 2, counted("a"), strings, counted("b"), array_start(STRING, 1))


def shard(count, tensors):
    keys = {"split.no": 0, "split.count": count, "split.tensors.count": tensors}
    return build([], [(key, value(UINT32, number)) for key, number in keys.items()])


# Zeros follow each, so that no refusal is for mere truncation.
GGUFS = {
    "the number of tensors is 4,611": lambda: header(1 << 62, 0),
    "the number of tensors is 16,385": lambda: shard(2, limits.MAX_TENSORS + 1),
    "the number of metadata keys": lambda: header(0, limits.MAX_KEYS + 1),
    "the number of shards": lambda: shard(limits.MAX_SHARDS + 1, 1),
    "the length of a name": lambda: header(0, 1, struct.pack("<Q", 1 << 28)),
    "the length of all names": lambda: build(
        [RawTensor(f"{i:060000}", 0, (0,)) for i in range(80)]
    ),
    "the header's size": lambda: header(0, 1, counted("k"), array_start(UINT8, 1 << 28)),
    "the number of strings": strings_in_two_arrays,
    "the number of arrays": lambda: header(0, 1, counted("k"), array_start(ARRAY, 1 << 24)),
    "the nesting of arrays": lambda: build([], [("k", nested(limits.MAX_NESTING + 1))]),
    "the rank of tensor 'w'": lambda: header(1, 0, counted("w"), struct.pack("<I", 1 << 24)),
    "the size of tensor 'w'": lambda: build([RawTensor("w", 0, (1 << 63, 1 << 63))]),
    "the size of the artifact's header": lambda: build(
        [RawTensor(f"{i:\1>250}", 0, (0,)) for i in range(limits.MAX_TENSORS)]
    ),
    "the number of chunks": lambda: build([RawTensor("w", 0, (1 << 19, 1 << 20))]),
}


def huge_header(path):
    path.write_bytes(struct.pack("<Q", 1 << 30) + path.read_bytes()[8:])
    os.truncate(path, 1 << 31)


def edit(change):
    return lambda path: forge.rewrite_manifest(path, change)


def many_tensors(manifest):
    manifest["tensors"] *= limits.MAX_TENSORS + 1


def many_layouts(manifest):
    contract = manifest["layouts"]["q4_k/mma16"]
    manifest["layouts"] |= {str(i): contract for i in range(limits.MAX_LAYOUTS)}


def long_rows(manifest):
    manifest["tensors"][0] |= {"shape": [16, 1 << 20], "nbytes": 16 * 144 << 12}


def many_chunks(manifest):
    rest = manifest["sources"][0]["rest"]
    extra = limits.MAX_CHUNKS
    manifest["sources"][0]["nbytes"] += extra
    rest |= {"nbytes": rest["nbytes"] + extra, "chunk_bytes": 1}
    rest["digests"] *= rest["nbytes"]


ARTIFACTS = {
    "the header is damaged: 1,073,741,824 bytes": huge_header,
    "the number of values": edit(lambda m: m.update(annotations={"a": [{}] * 8_000_000})),
    "the number of tensors": edit(many_tensors),
    "the number of layouts": edit(many_layouts),
    "the number of source files": edit(lambda m: m.update(sources=m["sources"] * 513)),
    "the number of chunks": edit(many_chunks),
    "the row size": edit(long_rows),
    "the chunk size": edit(lambda m: m["tensors"][0]["chunks"].update(chunk_bytes=2304 << 30)),
    "the size of a tile": edit(
        lambda m: m["layouts"]["q4_k/mma16"]["planes"][0].update(nbytes=1 << 40)
    ),
}


def nest_without_end(path):
    text = canonical_json(forge.read_manifest(path))
    deep = b'"annotations":{"a":' + b"[" * 500_000 + b"]" * 500_000 + b"}"
    forge.replace_manifest_text(path, text.replace(b'"annotations":{}', deep))


def gguf_past(limit, folder):
    model = folder / "model.gguf"
    model.write_bytes(GGUFS[limit]())
    os.truncate(model, 3 << 40 if "chunks" in limit else 1 << 29)
    return model


def artifact_after(change, folder):
    artifact = convert(write(folder / "model.gguf", [tensor("w", "Q4_K", 16, 256)]))
    change(artifact)
    return artifact
