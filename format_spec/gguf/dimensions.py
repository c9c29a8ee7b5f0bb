"""A model's sizes, from the GGUF keys that all architectures share. Only a manifest is needed."""

import re
from typing import NamedTuple

from qpack.format_spec.artifact.manifest import Manifest
from qpack.format_spec.base.errors import UsageError


class AttentionSizes(NamedTuple):
    layers: int
    kv_heads: int
    key_size: int
    value_size: int


def context_length(manifest: Manifest) -> int | None:
    return _number(manifest, "context_length")


def vocabulary_size(manifest: Manifest) -> int | None:
    """The number of tokens in the tokenizer, or without one, of rows in the embedding."""
    tokens = manifest.metadata.get("tokenizer.ggml.tokens")
    if tokens and (count := re.fullmatch(r"\[([0-9]{1,20}) values\]", tokens.preview)):
        return int(count[1])
    rows = (tensor.rows for tensor in manifest.tensors if tensor.name == "token_embd.weight")
    return next(rows, _number(manifest, "vocab_size"))


def attention_sizes(manifest: Manifest) -> AttentionSizes:
    """The sizes that shape a KV cache, for an architecture that qpack does not know."""

    def need(key: str, fallback: int | None = None) -> int:
        name = f"{manifest.architecture}.{key}"
        value = _number(manifest, key) if name in manifest.metadata else fallback
        if not value:
            raise UsageError(f"cannot size the cache: the model has no positive number at {name!r}")
        return value

    layers = need("block_count")
    heads = need("attention.head_count")
    key_size = need("attention.key_length", (_number(manifest, "embedding_length") or 0) // heads)
    value_size = need("attention.value_length", key_size)
    return AttentionSizes(layers, need("attention.head_count_kv", heads), key_size, value_size)


def _number(manifest: Manifest, key: str) -> int | None:
    entry = manifest.metadata.get(f"{manifest.architecture}.{key}")
    return int(entry.preview) if entry and re.fullmatch("[0-9]{1,20}", entry.preview) else None
