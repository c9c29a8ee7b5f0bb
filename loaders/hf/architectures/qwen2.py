"""Qwen2 and Qwen2.5, whose Q, K and V always have biases."""

from . import llama
from .record import Architecture

RECORD = Architecture(
    "qwen2",
    "Qwen2ForCausalLM",
    llama.RECORD.settings,
    biased=("attn_q", "attn_k", "attn_v"),
    blocks=llama.RECORD.blocks,
    plain_layers=True,
)
