"""Contracts interpreted one bit at a time: slow, plain, and the judge of the derived moves."""

import gguf
import msgspec
import numpy as np

from qpack.format_spec.layouts.contracts import bit_addresses
from qpack.format_spec.layouts.types import RECORDS
from .files.independent_reader import bit_addresses as addresses_from_json


def _addresses(contract):
    return addresses_from_json(msgspec.to_builtins(contract))


def pack_bit_by_bit(raw, tiled, rows):
    """Lay out [whole tiles of rows, row bytes] as one matrix."""
    blocks = rows.reshape(len(rows) // tiled.rows, tiled.rows, -1, raw.tile_bytes).swapaxes(1, 2)
    field_bits = np.unpackbits(blocks, axis=3, bitorder="little")[..., _addresses(raw)[0]]
    tile_bits = np.zeros((*blocks.shape[:2], 8 * tiled.tile_bytes), np.uint8)
    tile_bits[:, :, _addresses(tiled)] = field_bits
    tiles = np.packbits(tile_bits, axis=2, bitorder="little")
    planes = []
    at = 0
    for plane in tiled.planes:
        share = tiles[:, :, at : at + plane.nbytes]
        if plane.order == "columns":
            share = share.reshape(*share.shape[:2], plane.strips, -1).transpose(1, 2, 0, 3)
        planes.append(share.ravel())
        at += plane.nbytes
    return np.concatenate(planes)


def weights_of_tile(contract, tile):
    """Read each field through the contract, and apply the published formula."""
    bits = np.unpackbits(tile, bitorder="little").astype(np.int64)
    fields = {}
    for name, addresses in bit_addresses(contract).items():
        found = bits[addresses] @ (1 << np.arange(addresses.shape[2]))
        if name in ("d", "dmin", "m"):
            found = found.astype(np.uint16).view(np.float16)
        elif (contract.type, name) in [("Q6_K", "scale"), ("Q8_0", "q")]:
            found = found.astype(np.uint8).view(np.int8)
        fields[name] = found.astype(np.float32).repeat(contract.cols // found.shape[1], axis=1)
    if "codebook" in (formula := RECORDS[contract.type].formula):
        source = gguf.quants.MXFP4 if contract.type == "MXFP4" else gguf.quants.IQ4_NL
        fields |= {"codebook": np.float32(source.kvalues), "q": fields["q"].astype(int)}
    return eval(formula, fields)
