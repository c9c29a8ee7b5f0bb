"""Hypothesis strategies for GGUF files, contracts and damage."""

import math

import numpy as np
from hypothesis import strategies as st

from qpack.format_spec.layouts.contracts import Contract, Field, Piece, Plane
from qpack.format_spec.layouts.ggml_types import type_by_name
from . import raw_gguf
from .artifacts import LAYOUT_OPTIONS, MODE_OPTIONS

_TYPES = ["Q4_K", "Q5_K", "Q6_K", "Q5_0", "Q8_0", "Q4_0", "Q2_K", "F32", "F16", "I8"]
_names = st.text(max_size=8) | st.binary(max_size=4)


def _as_bytes(name):
    return name.encode() if isinstance(name, str) else name


def _arrays_of(kind, items):
    return st.lists(items, max_size=3).map(lambda found: raw_gguf.array(kind, found))


_KINDS = {
    raw_gguf.STRING: _names.map(lambda text: raw_gguf.value(raw_gguf.STRING, text)),
    **{k: st.integers(0, 127).map(lambda n, k=k: raw_gguf.value(k, n)) for k in raw_gguf.CODES},
}
_flat_arrays = st.sampled_from(list(_KINDS)).flatmap(lambda kind: _arrays_of(kind, _KINDS[kind]))
_values = st.one_of(*_KINDS.values(), _flat_arrays, _arrays_of(raw_gguf.ARRAY, _flat_arrays))


@st.composite
def ggufs(draw):
    """The bytes of a valid GGUF, with tensors in any order and noise between them."""
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    alignment = draw(st.sampled_from([1, 8, 32, 256]))
    tensors = []
    offset = 0
    for name in draw(st.lists(_names, max_size=5, unique_by=_as_bytes)):
        kind = type_by_name(draw(st.sampled_from(_TYPES)))
        outer = draw(st.lists(st.integers(0, 3), max_size=2))
        rows = draw(st.lists(st.integers(0, 70), max_size=1))
        blocks = draw(st.integers(0, 3))
        data = rng.bytes(math.prod([*outer, *rows, blocks]) * kind.block_bytes)
        offset += -offset % alignment + alignment * draw(st.integers(0, 2))
        type_id = draw(st.sampled_from([kind.id] * 9 + [153]))
        shape = (*outer, *rows, blocks * kind.block_weights)
        tensors.append(raw_gguf.RawTensor(name, type_id, shape, data, offset))
        offset += len(data)
    keys = draw(st.lists(_names, max_size=3, unique_by=_as_bytes))
    metadata = [(key, draw(_values)) for key in keys]
    metadata.append(("general.alignment", raw_gguf.value(raw_gguf.UINT32, alignment)))
    content = raw_gguf.build(
        draw(st.permutations(tensors)),
        metadata,
        version=draw(st.sampled_from([2, 3])),
        alignment=alignment,
        filler=draw(st.binary(min_size=1, max_size=1)),
        pad_end=draw(st.booleans()),
    )
    return content + draw(st.binary(max_size=5))


options = st.builds(
    lambda layout, mode, chunk_bytes: layout | mode | {"chunk_bytes": chunk_bytes},
    st.sampled_from(list(LAYOUT_OPTIONS.values())),
    st.sampled_from(list(MODE_OPTIONS.values())),
    st.sampled_from([500, 10_000, 1 << 22]),
)


@st.composite
def _contract(draw, fields, rows, plane_count, spare):
    """Each field's bits are cut in two boxes. Each box takes its modes in any order."""
    pieces = [[] for _ in range(plane_count)]
    ends = [0] * plane_count
    boxes = []
    for field in fields:
        cut = draw(st.integers(1, field.bits))
        boxes += [
            (field, low, high - low) for low, high in [(0, cut), (cut, field.bits)] if high > low
        ]
    for field, low, bits in draw(st.permutations(boxes)):
        digits = [("b", bits)]
        for axis, size in (("n", rows), ("k", field.count)):
            factor = draw(st.sampled_from([f for f in range(1, size + 1) if size % f == 0]))
            digits += [(axis, factor), (axis, size // factor)]
        strides = {}
        stride = 1
        for index in draw(st.permutations(range(len(digits)))):
            strides[index] = stride
            stride *= digits[index][1]
        modes = " ".join(f"{axis}:{size}:{strides[i]}" for i, (axis, size) in enumerate(digits))
        plane = draw(st.integers(0, plane_count - 1))
        at = ends[plane] + draw(st.integers(0, spare))
        pieces[plane].append(Piece(field.name, at, modes, (0, 0, low)))
        ends[plane] = at + stride
    planes = []
    for held, end in zip(pieces, ends, strict=True):
        strips = draw(st.integers(0, 3)) if spare else 0
        nbytes = max(1, -(-end // 8))
        planes.append(
            Plane(nbytes + -nbytes % strips, tuple(held), "columns", strips)
            if strips
            else Plane(nbytes, tuple(held))
        )
    return Contract("T", fields, rows, 8, tuple(planes), rows, 1)


@st.composite
def contract_pairs(draw):
    """A raw block of an invented type, and a tile of it."""
    sizes = st.tuples(st.sampled_from([8, 16, 24]), st.integers(1, 9))
    found = draw(st.lists(sizes, min_size=1, max_size=3))
    fields = tuple(Field(f"f{i}", *size) for i, size in enumerate(found))
    rows = draw(st.integers(1, 8))
    planes = draw(st.integers(1, 3))
    spare = draw(st.sampled_from([0, 9]))
    return draw(_contract(fields, 1, 1, 0)), draw(_contract(fields, rows, planes, spare))


_EDGES = [0, 1, 2, 3, 8, 9, 12, 16, 31, 32, 255, 256, 4096, *(2**n - 1 for n in (31, 32, 62, 64))]


@st.composite
def mutated(draw, content, within):
    """`content` with a few changes, in its first `within` bytes."""
    data = bytearray(content)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, within))
        width = draw(st.sampled_from([1, 4, 8]))
        number = draw(st.sampled_from(_EDGES)).to_bytes(8, "little")[:width]
        noise = draw(st.binary(min_size=1, max_size=1))
        stop, new = draw(
            st.sampled_from(
                [(at + width, number)] * 4 + [(at + 1, noise)] * 4 + [(at, noise), (None, b"")]
            )
        )
        data[at:stop] = new
    return bytes(data)


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def mutate_json(draw, tree):
    """Change a value somewhere: to another of the tree's own, to an edge, or a little."""
    places = list(_places(tree))
    node, key = places[draw(st.integers(0, len(places) - 1))]
    old = node[key]
    choices = [None, True, "", "raw", "x" * 300, [], {}, -1, 0.5, 1 << 70]
    if isinstance(old, int):
        choices += [*_EDGES, *[old - 1, old + 1, old * 2, old // 2] * 4]
    elif isinstance(old, list):
        choices += [old[1:], old[:-1], old[::-1], old * 2] * 4
    elif isinstance(old, str):
        choices += [n[k] for n, k in places if k == key and isinstance(n[k], str)]
    node[key] = draw(st.sampled_from(choices))
