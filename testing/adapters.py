"""Random LoRA adapters in llama.cpp's format, for tests and benchmarks."""

import gguf
import numpy as np

from qpack.loaders.models.header import Header

_NOT_MULTIPLIED = ("_embd.weight", "conv.weight", "conv1d.weight", "gate_inp_shexp.weight")


def random_factors(model, rank, wanted=lambda name: True, size=0.3):
    """`lora_a` and `lora_b` for the wanted matrices, whose products are about `size` of theirs."""
    random = np.random.default_rng(0)
    tensors = {}
    for name, tensor in Header.read(model, None).tensors.items():
        is_matrix = len(tensor.shape) > 1 and name.endswith(".weight")
        if is_matrix and wanted(name) and not name.endswith(_NOT_MULTIPLIED):
            *experts, rows, cols = tensor.shape
            a = random.standard_normal((*experts, rank, cols), np.float32)
            b = random.standard_normal((*experts, rows, rank), np.float32)
            tensors[f"{name}.lora_a"] = a * cols**-0.5
            tensors[f"{name}.lora_b"] = b * size * rank**-0.5
    return tensors


def write_adapter(path, model, tensors, kind="F32", keys=None):
    """`keys` lie over the usual ones, and None leaves one out. Short rows stay F32."""
    architecture = Header.read(model, None).metadata["general.architecture"]
    usual = {"general.type": "adapter", "adapter.type": "lora"}
    keys = {"general.architecture": architecture} | usual | (keys or {})
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"))
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        own = gguf.GGMLQuantizationType[kind]
        if values.shape[-1] % gguf.GGML_QUANT_SIZES[own][0]:
            own = gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
