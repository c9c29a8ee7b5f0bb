"""Small GGUF models with random weights, written by the gguf package, and their true values."""

from dataclasses import dataclass

import gguf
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
        return gguf.dequantize(self.data, gguf.GGMLQuantizationType[self.type])


def random_blocks(type_name, *shape, seed=0):
    """Scales take both signs, and some are subnormal, as in real models."""
    rng = np.random.default_rng([seed, *shape])
    kind = gguf.GGMLQuantizationType[type_name]
    if type_name not in RECORDS:
        values = rng.standard_normal(shape, np.float32)
        return Blocks(type_name, gguf.quantize(values, kind).view(np.uint8))
    weights, size = gguf.GGML_QUANT_SIZES[kind]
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


def write_gguf(path, tensors, architecture="llama", **strings):
    """`tensors` maps names to Blocks, and `strings` adds metadata."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in strings.items():
        writer.add_string(key, value)
    for name, blocks in tensors.items():
        writer.add_tensor(name, blocks.data, raw_dtype=gguf.GGMLQuantizationType[blocks.type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
