"""Tiny models in NVFP4, with the second scales that llama.cpp's converter writes."""

import re

import gguf
import numpy as np

from testing.models import random_blocks

# K is left out, so that a matrix without a scale is fused with two that have one.
LAYERS = r"blk\.\d+\.(attn|ffn|ssm)_(?!gate_inp|conv|k$)\w+"
# A tiny model, and the pattern of its tensors that are in NVFP4.
IN_NVFP4 = {
    "llama": ("llama", f"{LAYERS}|output"),
    "granite": ("granite", LAYERS),
    "some experts": ("qwen3_moe", r"blk\.(0\.ffn_up|1\.ffn_\w+)_exps"),
    "gpt_oss": ("gpt_oss", LAYERS),
    "gemma4": ("gemma4_moe", LAYERS),
    "qwen35": ("other/qwen3_5_text", LAYERS),
}


def in_nvfp4(tiny, folder, pattern, keys=None, change=lambda tensors: None):
    """A file as the converter writes it, and one with the same weights in F32.

    `keys` and `change` first alter the model, as in `Tiny.changed`.
    """
    expanded = {}

    def quantize(tensors):
        change(tensors)
        for seed, (name, values) in enumerate(list(tensors.items())):
            stem = name.removesuffix(".weight")
            if not re.fullmatch(pattern, stem) or values.ndim < 2 or values.shape[-1] % 64:
                continue
            blocks = random_blocks("NVFP4", *values.shape, seed=seed)
            # Block scales near E4M3's largest, as a calibration leaves them.
            blocks.data.reshape(-1, 36)[:, :4] = blocks.data.reshape(-1, 36)[:, :4] & 0xF | 0x68
            spread = np.random.default_rng(seed).uniform(0.5, 1.5, values.shape[:-2] or 1)
            scales = np.float32(spread * values.std() / blocks.values.std())
            expanded[name] = blocks.values * scales.reshape(-1, *[1] * (values.ndim - 1))
            # It folds Gemma 4's own scale for each expert into this one.
            tensors[f"{stem}.scale"] = scales * tensors.get(f"{stem}.scale", np.float32(1))
            tensors[f"{stem}.input_scale"] = np.full_like(scales, 0.01)
            tensors[name] = blocks.data, gguf.GGMLQuantizationType.NVFP4

    def expand(tensors):
        change(tensors)
        tensors.update(expanded)

    path = tiny.changed(folder / "blocks", keys, quantize)
    assert expanded
    return path, tiny.changed(folder, keys, expand)
