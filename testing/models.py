"""Small GGUF models with random weights, written by the gguf package, and their true values."""

from dataclasses import dataclass

import gguf
import ml_dtypes
import numpy as np

from qpack.format_spec.layouts.ggml_types import type_by_name
from qpack.format_spec.layouts.shipped import LAYOUTS
from qpack.format_spec.layouts.types import RECORDS

# Where each type keeps its fp16 scales. Random bytes there would often be NaN or huge.
SCALE_BYTES = {
    name: slice(offsets[0], offsets[-1] + 2)
    for name in RECORDS
    if (offsets := type_by_name(name).scale_offsets)
}


@dataclass(frozen=True)
class Blocks:
    """A tensor's bytes, shaped [..., row bytes]."""

    type: str
    data: np.ndarray

    @property
    def values(self):
        if self.type == "Q1_0":
            # The gguf package cannot decode it yet. test_more_types.py compares with llama.cpp.
            blocks = self.data.reshape(-1, 18)
            signs = (blocks[:, 2:, None] >> np.arange(8) & 1).reshape(-1, 128) * 2 - 1
            values = np.float32(signs) * blocks[:, :2].copy().view(np.float16)
            return values.reshape(*self.data.shape[:-1], self.data.shape[-1] // 18 * 128)
        # test_newer_types.py compares these two with ggml.
        if self.type == "Q2_0":
            blocks = self.data.reshape(-1, 18)
            codes = (blocks[:, 2:, None] >> np.arange(0, 8, 2) & 3).reshape(-1, 64)
            values = np.float32(codes - 1) * blocks[:, :2].copy().view(np.float16)
            return values.reshape(*self.data.shape[:-1], self.data.shape[-1] // 18 * 64)
        if self.type == "F8_E4M3":
            return self.data.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        return gguf.dequantize(self.data, gguf.GGMLQuantizationType[self.type])


def random_blocks(type_name, *shape, seed=0):
    """Scales take both signs, and some are subnormal, as in real models."""
    rng = np.random.default_rng([seed, *shape])
    if type_name == "F8_E4M3":
        values = 30 * rng.standard_normal(shape, np.float32)
        return Blocks(type_name, values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8))
    if type_name not in RECORDS:
        kind = gguf.GGMLQuantizationType[type_name]
        values = rng.standard_normal(shape, np.float32)
        return Blocks(type_name, gguf.quantize(values, kind).view(np.uint8))
    weights = type_by_name(type_name).block_weights
    size = type_by_name(type_name).block_bytes
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // weights, size), np.uint8)
    if type_name in SCALE_BYTES:
        scales = blocks[..., SCALE_BYTES[type_name]]
        halves = rng.uniform(-3e-4, 1e-3, (*scales.shape[:-1], scales.shape[-1] // 2))
        scales[...] = halves.astype(np.float16).view(np.uint8)
    elif type_name == "MXFP4":
        blocks[..., 0] = 117 + blocks[..., 0] % 5
    elif type_name == "NVFP4":
        blocks[..., :4] &= 0x8F
    elif type_name == "IQ1_M":
        blocks[..., 55] &= 0x8F
    return Blocks(type_name, blocks.reshape(*shape[:-1], shape[-1] // weights * size))


def forget_kernels(monkeypatch, type_name):
    """Makes it like a type that a later gguf package decodes, and that qpack does not know."""
    for name in [name for name, layout in LAYOUTS.items() if layout.contract.type == type_name]:
        monkeypatch.delitem(LAYOUTS, name)


def add_blocks(writer, name, blocks):
    """Given bytes of any other dtype than uint8, the writer needs to know nothing of the type."""
    kind = type_by_name(blocks.type)
    data = blocks.data.view(np.int8)
    *outer, row_bytes = data.shape
    shape = (*outer, row_bytes // kind.block_bytes * kind.block_weights)
    writer.add_tensor(name, data, raw_shape=shape, raw_dtype=kind.id)


def write_gguf(path, tensors, architecture="llama", **strings):
    """`tensors` maps names to Blocks, and `strings` adds metadata."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in strings.items():
        writer.add_string(key, value)
    for name, blocks in tensors.items():
        add_blocks(writer, name, blocks)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
