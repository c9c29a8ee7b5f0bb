"""Qwen3, which has norms for Q and K."""

from dataclasses import replace

from . import qwen2

RECORD = replace(
    qwen2.RECORD,
    name="qwen3",
    model_class="Qwen3ForCausalLM",
    flags={"attention_bias": "blk.0.attn_q.bias"},
)
