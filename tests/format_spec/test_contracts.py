"""Layout contracts: that they mean what ggml means, and that the derived code follows them."""

import gguf
import numpy as np
import pytest
from msgspec.structs import replace

from qpack.format_spec.artifact.scales import first_bad_scale
from qpack.format_spec.base import limits
from qpack.format_spec.base.errors import FormatError
from qpack.format_spec.layouts import moves
from qpack.format_spec.layouts.contracts import Contract, Field, Piece, Plane, bit_addresses
from qpack.format_spec.layouts.ggml_types import decode, type_by_id, type_by_name
from qpack.format_spec.layouts.shipped import LAYOUTS, RAW, find_layout, recognise
from testing.models import random_blocks
from tests.support.files.forge import unseen_contract
from tests.support.oracle import pack_bit_by_bit, weights_of_tile

TILED = {name: layout.contract for name, layout in LAYOUTS.items() if layout.variant != RAW}
UNSEEN = {f"{name}/unseen": unseen_contract(name) for name in ("Q4_K", "Q6_K", "Q8_0")}


def raw_of(contract):
    return find_layout(contract.type, RAW).contract


@pytest.mark.parametrize("name", [*TILED, *{name.split("/")[0] + "/raw": 0 for name in TILED}])
def test_fields_give_the_values_that_gguf_gives(name):
    contract = LAYOUTS[name].contract
    blocks = random_blocks(contract.type, contract.rows, contract.cols)
    tile = blocks.data.ravel()
    if name in TILED:
        tile = moves.pack(raw_of(contract), contract, blocks.data)
    np.testing.assert_array_equal(weights_of_tile(contract, tile), blocks.values)


def test_a_contract_with_scales_and_mins_swapped_round_trips_but_means_something_else():
    contract, swap = TILED["q4_k/mma16"], {"scale": "min", "min": "scale"}
    pieces = tuple(replace(p, field=swap.get(p.field, p.field)) for p in contract.planes[0].pieces)
    swapped = replace(contract, planes=(replace(contract.planes[0], pieces=pieces),))
    blocks = random_blocks("Q4_K", 16, 256)
    tile = moves.pack(raw_of(swapped), swapped, blocks.data)
    assert np.array_equal(moves.unpack(raw_of(swapped), swapped, tile, 1), blocks.data)
    assert not np.array_equal(weights_of_tile(contract, tile), blocks.values)
    assert recognise(swapped) is None


@pytest.mark.parametrize(("tile_rows", "blocks"), [(1, 1), (3, 1), (1, 5), (2, 18)])
@pytest.mark.parametrize("name", TILED | UNSEEN)
def test_derived_moves_agree_with_the_oracle(name, tile_rows, blocks):
    tiled = (TILED | UNSEEN)[name]
    raw = raw_of(tiled)
    shape = (tile_rows * tiled.rows, blocks * raw.tile_bytes)
    rows = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    expected = pack_bit_by_bit(raw, tiled, rows)
    np.testing.assert_array_equal(moves.pack(raw, tiled, rows), expected)
    np.testing.assert_array_equal(moves.unpack(raw, tiled, expected, blocks), rows)


def test_rows_too_long_for_the_word_gather_agree_with_the_oracle():
    tiled, blocks = TILED["q6_k/row32"], 160
    assert blocks * tiled.tile_bytes > limits.MIB
    rows = random_blocks("Q6_K", 32, blocks * 256).data
    expected = pack_bit_by_bit(raw_of(tiled), tiled, rows)
    np.testing.assert_array_equal(moves.pack(raw_of(tiled), tiled, rows), expected)
    np.testing.assert_array_equal(moves.unpack(raw_of(tiled), tiled, expected, blocks), rows)


@pytest.mark.parametrize("name", TILED)
def test_no_byte_is_shared_between_two_rows(name):
    addresses = np.hstack([a.reshape(len(a), -1) for a in bit_addresses(TILED[name]).values()])
    owned = [np.unique(row >> 3) for row in addresses]
    assert sum(map(len, owned)) == len(np.unique(np.concatenate(owned)))


@pytest.mark.parametrize("name", TILED)
def test_only_wide_scales_take_more_room_or_split_a_byte(name):
    tiled, wide = TILED[name], name.endswith("-wide")
    assert tiled.tile_bytes == tiled.rows * (raw_of(tiled).tile_bytes + 4 * wide)
    assert (moves.derive_moves(raw_of(tiled), tiled, True).mask == 0xFF).all() != wide


def test_wide_scales_are_whole_bytes_ordered_by_group_and_then_row():
    tiled, blocks = TILED["q4_k/row32-wide"], random_blocks("Q4_K", 64, 512)
    matrix = moves.pack(raw_of(tiled), tiled, blocks.data)
    side_plane = matrix[4 * tiled.planes[0].nbytes :].reshape(16, 64, 2)
    scales, mins = gguf.quants.Q4_K.get_scale_min(blocks.data.reshape(-1, 144)[:, 4:16].copy())
    np.testing.assert_array_equal(side_plane[..., 0], scales.reshape(64, 16).T)
    np.testing.assert_array_equal(side_plane[..., 1], mins.reshape(64, 16).T)


def tiny(*pieces, plane=None, **changes):
    """Two rows of four 2-bit values."""
    pieces = pieces or (Piece("q", 0, "b:2:1 k:4:2 n:2:8"),)
    planes = (replace(Plane(2, pieces), **plane or {}),)
    return replace(Contract("T", (Field("q", 4, 2),), 2, 4, planes, 2, 1), **changes)


def test_the_contract_that_the_broken_ones_start_from_is_valid():
    assert bit_addresses(tiny())["q"].ravel().tolist() == list(range(16))


BROKEN = {
    "a bit has no address": tiny(Piece("q", 0, "b:2:1 k:4:2")),
    "two bits share an address": tiny(Piece("q", 0, "b:2:1 k:4:2 n:2:7")),
    "a bit has two addresses": tiny(Piece("q", 0, "b:2:1"), Piece("q", 4, "k:4:2")),
    "outside its plane": tiny(Piece("q", 1, "b:2:1 k:4:2 n:2:8")),
    "lies outside its plane": tiny(Piece("q", -1, "b:2:1 k:4:2 n:2:8")),
    "outside 'q'": tiny(Piece("q", 0, "b:2:1 k:5:2")),
    "lies outside 'q'": tiny(Piece("q", 0, "b:2:1", (0, -1, 0))),
    "unknown field 'r'": tiny(Piece("r", 0, "b:2:1")),
    "'x:2:1' is not axis:size:stride": tiny(Piece("q", 0, "x:2:1")),
    "'b:2:-1' is not axis:size:stride": tiny(Piece("q", 1, "b:2:-1")),
    "number of modes": tiny(Piece("q", 0, " ".join(["b:1:0"] * 25))),
    "number of pieces": tiny(*[Piece("q", 0, "b:1:0")] * 257),
    "number of planes": tiny(planes=tiny().planes * 5),
    "size of a tile": tiny(plane={"nbytes": limits.MAX_TILE_BYTES + 1}),
    "rows of a tile": tiny(rows=257),
    "row multiple": tiny(row_multiple=258),
    "bits of a field": tiny(fields=(Field("q", 1, 65),)),
    "the alignment is 8,192": tiny(alignment=8192),
    "power of two": tiny(alignment=24),
    "not whole tiles": tiny(row_multiple=3),
    "not positive": tiny(rows=0),
    "too small": tiny(plane={"nbytes": 1}),
    "strips are unequal": tiny(plane={"order": "columns", "strips": 3}),
    "strips need column order": tiny(plane={"strips": 2}),
    "a field has no piece": tiny(fields=()),
    "share a name": tiny(*tiny().planes[0].pieces * 2, fields=(Field("q", 2, 2),) * 2),
}


@pytest.mark.parametrize("problem", BROKEN)
def test_a_broken_contract_is_refused(problem):
    with pytest.raises(FormatError, match=problem):
        bit_addresses(BROKEN[problem])


def test_q8_1_has_ggmls_block_size():
    assert type_by_name("Q8_1").block_bytes == 2 + 2 + 32


ALL_TYPES = [type_by_id(kind.value) for kind in gguf.GGML_QUANT_SIZES]
# The other quantized types keep their scales in 8 bits.
HALF_SCALED = [k for k in ALL_TYPES if k.decodable and k.block_weights > 1 and "FP4" not in k.name]


@pytest.mark.parametrize("kind", HALF_SCALED, ids=lambda kind: kind.name)
def test_bad_scales_are_found_in_exactly_the_blocks_that_decode_badly(kind):
    blocks = np.random.default_rng(0).integers(0, 256, (400, kind.block_bytes), np.uint8)
    is_bad = ~np.isfinite(decode(kind, blocks)).reshape(400, -1).all(axis=1)
    assert first_bad_scale(kind, blocks) == np.flatnonzero(is_bad)[0]
    assert [first_bad_scale(kind, block) == 0 for block in blocks] == is_bad.tolist()


def test_mxfp4_scales_are_bad_where_a_weight_of_a_block_can_overflow():
    blocks = np.full((256, 17), 0x77, np.uint8)
    blocks[:, 0], kind = np.arange(256), type_by_name("MXFP4")
    is_bad = ~np.isfinite(decode(kind, blocks)).reshape(256, -1).all(axis=1)
    assert [first_bad_scale(kind, block) == 0 for block in blocks] == is_bad.tolist()
