"""The tiny models of each architecture, in the folder that QPACK_TEST_ARCHITECTURES names."""

import os
from pathlib import Path

import pytest

DENSE_AND_MOE = [
    "llama", "qwen3", "ministral3", "phi3", "granite", "smollm3", "gemma2", "gemma3_text",
    "gemma4_text", "mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "gpt_oss", "deepseek_v3",
    "glm4_moe",
]  # fmt: skip
HYBRIDS = ["lfm2", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"]


def tiny_file(name, kind="F32"):
    if "QPACK_TEST_ARCHITECTURES" not in os.environ:
        pytest.skip("QPACK_TEST_ARCHITECTURES names no folder of models")
    return Path(os.environ["QPACK_TEST_ARCHITECTURES"]).absolute() / f"{name}-{kind}.gguf"
