"""The tiny models of each architecture, which `make models` builds."""

import pytest

from .inputs import TINY, missing

DENSE_AND_MOE = [
    "llama", "qwen3", "ministral3", "phi3", "granite", "smollm3", "gemma2", "gemma3_text",
    "gemma4_text", "mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "gpt_oss", "deepseek_v3",
    "glm4_moe", "gemma4_moe",
]  # fmt: skip
HYBRIDS = ["lfm2", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"]


def tiny_file(name, kind="F32"):
    if not (path := TINY / f"{name}-{kind}.gguf").parent.is_dir():
        pytest.skip(missing("the tiny models"))
    return path
