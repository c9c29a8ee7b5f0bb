"""GGUF files built byte by byte, for the kinds that the gguf package will not write."""

import struct
from dataclasses import dataclass

from qpack.format_spec.layouts.ggml_types import type_by_name
from testing.models import random_blocks

UINT8 = 0
UINT16 = 2
UINT32 = 4
INT32 = 5
FLOAT32 = 6
STRING = 8
ARRAY = 9
UINT64 = 10
CODES = {
    0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d",
}  # fmt: skip


def counted(text):
    data = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(data)) + data


def value(kind, payload):
    """A metadata value, starting at its type."""
    body = counted(payload) if kind == STRING else struct.pack(f"<{CODES[kind]}", payload)
    return struct.pack("<I", kind) + body


def array(kind, values):
    return struct.pack("<IIQ", ARRAY, kind, len(values)) + b"".join(v[4:] for v in values)


LLAMA = ("general.architecture", value(STRING, "llama"))


@dataclass(frozen=True)
class RawTensor:
    """`offset` is in the data section. Without one, the tensor follows the one before."""

    name: str | bytes
    type_id: int
    shape: tuple
    data: bytes = b""
    offset: int | None = None


def tensor(name, type_name, *shape, seed=0):
    data = random_blocks(type_name, *shape, seed=seed).data.tobytes()
    return RawTensor(name, type_by_name(type_name).id, shape, data)


def build(tensors=(), metadata=(LLAMA,), version=3, alignment=32, filler=b"\0", pad_end=True):
    """Another `alignment` must also be in `metadata`."""
    header = [struct.pack("<4sIQQ", b"GGUF", version, len(tensors), len(metadata))]
    header += [counted(key) + encoded for key, encoded in metadata]
    data = bytearray()
    for t in tensors:
        offset = len(data) + -len(data) % alignment if t.offset is None else t.offset
        if t.data:
            data += filler * (offset - len(data))
            data[offset : offset + len(t.data)] = t.data
        place = struct.pack(f"<I{len(t.shape)}QIQ", len(t.shape), *t.shape[::-1], t.type_id, offset)
        header.append(counted(t.name) + place)
    head = b"".join(header)
    if pad_end:
        data += filler * (-len(data) % alignment)
    return head + filler * (-len(head) % alignment if data or pad_end else 0) + data


def write(path, *args, **kwargs):
    path.write_bytes(build(*args, **kwargs))
    return path


def write_mixed(path, seed=0):
    """Each packed type, padded rows, experts, carried types, and a gap that needs padding."""
    tensors = [
        tensor("token_embd.weight", "Q6_K", 50, 256, seed=seed),
        tensor("blk.0.attn_norm.weight", "F16", 7),
        tensor("blk.0.attn_q.weight", "Q4_K", 64, 512),
        tensor("blk.0.attn_k.weight", "Q5_K", 16, 256),
        tensor("blk.0.attn_v.weight", "Q5_0", 17, 576),
        tensor("blk.0.attn_output.weight", "Q8_0", 3, 576),
        tensor("blk.0.ffn_up_exps.weight", "Q4_K", 3, 20, 256),
        tensor("blk.0.ffn_down.weight", "TQ2_0", 5, 256),
        tensor("output_norm.weight", "F32", 256),
    ]
    return write(path, tensors, [LLAMA, ("general.name", value(STRING, "mixed"))])


def write_shards(folder, groups, stem="model", tensors_in_all=None):
    """One shard for each list of tensors, as llama-gguf-split writes them."""
    paths = []
    for number, tensors in enumerate(groups):
        metadata = [
            *([LLAMA] if number == 0 else []),
            ("split.no", value(UINT16, number)),
            ("split.count", value(UINT16, len(groups))),
            ("split.tensors.count", value(INT32, tensors_in_all or sum(map(len, groups)))),
        ]
        name = f"{stem}-{number + 1:05}-of-{len(groups):05}.gguf"
        paths.append(write(folder / name, tensors, metadata))
    return paths
