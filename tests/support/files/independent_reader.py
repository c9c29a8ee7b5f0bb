"""A second reader of artifacts, written from format_spec/SPEC.md. It shares no code with qpack.

It moves one bit at a time, and keeps everything in memory.
"""

import json
import math
from pathlib import Path

import numpy as np
import xxhash
import zstandard


def require(condition, problem):
    if not condition:
        raise ValueError(problem)


def digest(data):
    return xxhash.xxh3_128_hexdigest(data)


def canonical(value):
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()


def open_artifact(path):
    """The manifest, and the bytes of each entry."""
    content = Path(path).read_bytes()
    data_start = 8 + int.from_bytes(content[:8], "little")
    require(data_start % 4096 == 0, "the data section is not aligned")
    header = json.loads(content[8:data_start])
    require(canonical(header) == content[8:data_start].rstrip(b" "), "the header is not canonical")
    metadata = header.pop("__metadata__")
    text = metadata["qpack.manifest"].encode()
    require(digest(text) == metadata["qpack.digest"], "the manifest is damaged")

    manifest = json.loads(text)
    require(canonical(manifest) == text, "the manifest is not canonical")
    require(manifest["version"][0] == 1, "unknown major version")
    require(set(manifest["requires"]) <= {"zstd"}, "unknown requirement")
    data = content[data_start:]
    return manifest, {name: data[slice(*entry["data_offsets"])] for name, entry in header.items()}


def read_chunks(stored, chunks):
    """Each chunk, checked and decompressed."""
    total = chunks["nbytes"]
    step = chunks["chunk_bytes"]
    sizes = [min(step, total - start) for start in range(0, total, step)]
    at = 0
    for size, stored_size, expected in zip(
        sizes, chunks["frames"] or sizes, chunks["digests"], strict=True
    ):
        chunk = stored[at : at + stored_size]
        require(digest(chunk) == expected, "a chunk is damaged")
        yield zstandard.decompress(chunk) if stored_size < size else chunk
        at += stored_size


def bit_addresses(contract):
    """Shaped [row, bit of the block], with the fields in order and the planes end to end."""
    table = {
        field["name"]: np.full((contract["rows"], field["count"], field["bits"]), -1)
        for field in contract["fields"]
    }
    plane_start = 0
    for plane in contract["planes"]:
        for piece in plane["pieces"]:
            modes = [word.split(":") for word in piece["modes"].split(" ")]
            all_digits = np.indices([int(size) for _, size, _ in modes])
            position = dict(zip("nkb", piece["origin"], strict=True))
            place_value = dict.fromkeys("nkb", 1)
            address = plane_start + piece["at"]
            for (axis, size, stride), digits in zip(modes, all_digits, strict=True):
                position[axis] = position[axis] + digits * place_value[axis]
                place_value[axis] *= int(size)
                address = address + digits * int(stride)
            table[piece["field"]][position["n"], position["k"], position["b"]] = address
        plane_start += 8 * plane["nbytes"]
    addresses = np.hstack([bits.reshape(contract["rows"], -1) for bits in table.values()])
    require(addresses.min() >= 0, "a bit has no address")
    return addresses


def gather_tiles(matrix, contract, blocks):
    """Shaped [tile row, block, byte of the tile]."""
    tile_rows = len(matrix) // blocks // sum(plane["nbytes"] for plane in contract["planes"])
    planes = []
    at = 0
    for plane in contract["planes"]:
        stored = np.frombuffer(matrix, np.uint8, tile_rows * blocks * plane["nbytes"], at)
        at += len(stored)
        if plane["order"] == "columns":
            stored = stored.reshape(blocks, plane["strips"], tile_rows, -1).transpose(2, 0, 1, 3)
        planes.append(stored.reshape(tile_rows, blocks, -1))
    return np.concatenate(planes, axis=2)


def undo_layout(matrix, source, target, blocks):
    """The rows of raw blocks that one matrix of tiles holds."""
    tile_bits = np.unpackbits(gather_tiles(matrix, target, blocks), axis=2, bitorder="little")
    addresses = bit_addresses(target)
    require(not np.delete(tile_bits, addresses, axis=2).any(), "a spare bit is set")
    field_bits = tile_bits[:, :, addresses].swapaxes(1, 2)
    block_bits = np.zeros_like(field_bits)
    block_bits[..., bit_addresses(source)[0]] = field_bits
    return np.packbits(block_bits, axis=3, bitorder="little").tobytes()


def undo_transforms(chunks, tensor, layouts):
    for step in reversed(tensor["transforms"]):
        *experts, rows, cols = tensor["shape"]
        if step["op"] == "change_layout":
            source = layouts[step["source"]]
            target = layouts[step["target"]]
            chunks = [undo_layout(c, source, target, cols // source["cols"]) for c in chunks]
        else:
            require(step["op"] == "pad_rows", "unknown transform")
            padded = np.frombuffer(b"".join(chunks), np.uint8)
            padded = padded.reshape(math.prod(experts), step["rows"], -1)
            require(not padded[:, rows:].any(), "a padding row is not zero")
            chunks = [padded[:, :rows].tobytes()]
    return b"".join(chunks)


def restore_file(path, manifest, entries, number):
    source = manifest["sources"][number]
    tensors = [tensor for tensor in manifest["tensors"] if tensor["file"] == number]
    places = [slice(tensor["offset"], tensor["offset"] + tensor["nbytes"]) for tensor in tensors]
    is_rest = np.ones(source["nbytes"], bool)
    for place in places:
        is_rest[place] = False

    weightless = manifest["storage"] == "weightless"
    if weightless:
        beside = np.fromfile(Path(path).with_name(source["name"]), np.uint8)
        require(len(beside) == source["nbytes"], "the source has another size")
        entries = {f"rest/{number}": beside[is_rest].tobytes()}
        for tensor, place in zip(tensors, places, strict=True):
            entries["tensor/" + tensor["name"]] = beside[place].tobytes()

    restored = np.zeros(source["nbytes"], np.uint8)
    rest = b"".join(read_chunks(entries[f"rest/{number}"], source["rest"]))
    restored[is_rest] = np.frombuffer(rest, np.uint8)
    for tensor, place in zip(tensors, places, strict=True):
        chunks = read_chunks(entries["tensor/" + tensor["name"]], tensor["chunks"])
        raw = (
            b"".join(chunks) if weightless else undo_transforms(chunks, tensor, manifest["layouts"])
        )
        require(digest(raw) == tensor["digest"], "a tensor does not match its checksum")
        restored[place] = np.frombuffer(raw, np.uint8)
    return restored.tobytes()


def restore(path):
    """The bytes of each source file, by name."""
    manifest, entries = open_artifact(path)
    return {
        source["name"]: restore_file(path, manifest, entries, number)
        for number, source in enumerate(manifest["sources"])
    }
