"""Record ggml's values for blocks of the types that the gguf package lacks.

    python -m tools.ggml_values PATH/libggml-base.so fixtures/ggml_values.json

The library must be of a llama.cpp that has these types.
"""

import argparse
import ctypes
import json
from pathlib import Path

import numpy as np

from qpack.format_spec.layouts.types import RECORDS

_BLOCKS = 8
# Scales of both signs: zero, a subnormal, ordinary ones and the largest.
_SCALES = np.array([0, 6e-8, -3e-5, 0.0123, -1, 1.5, 333, 65504], np.float16)


def _record(ggml: ctypes.CDLL, name: str, type_id: int) -> dict[str, object]:
    """The sizes are ggml's too. A type of one byte gets each of its values."""
    weights = ggml.ggml_blck_size(type_id)
    nbytes = ggml.ggml_type_size(type_id)
    if nbytes == 1:
        blocks = np.arange(256, dtype=np.uint8)[:, None]
    else:
        blocks = np.random.default_rng(0).integers(0, 256, (_BLOCKS, nbytes), np.uint8)
        blocks[:, :2] = _SCALES[:, None].view(np.uint8)
    values = np.empty(len(blocks) * weights, "<f4")
    dequantize = getattr(ggml, f"dequantize_row_{name.lower()}")
    dequantize.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
    dequantize(blocks.ctypes.data, values.ctypes.data, values.size)
    ggml.ggml_type_name.restype = ctypes.c_char_p
    return {
        "id": type_id,
        "name": ggml.ggml_type_name(type_id).decode(),
        "block_weights": weights,
        "block_bytes": nbytes,
        "blocks": blocks.tobytes().hex(),
        "float32": values.tobytes().hex(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    ggml = ctypes.CDLL(str(arguments.library))
    records = {
        name: _record(ggml, name, record.type_id)
        for name, record in RECORDS.items()
        if record.type_id is not None
    }
    arguments.output.write_text(json.dumps(records, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
