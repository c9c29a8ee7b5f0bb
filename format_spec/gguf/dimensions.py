"""A model's sizes, from the GGUF keys that all architectures share. Only a manifest is needed."""

import re

from qpack.format_spec.artifact.manifest import Manifest
from qpack.format_spec.base.errors import UsageError

_CACHE_ITEM_BYTES = 2


def context_length(manifest: Manifest) -> int | None:
    return _number(manifest, "context_length")


def vocabulary_size(manifest: Manifest) -> int | None:
    """The number of tokens in the tokenizer, or without one, of rows in the embedding."""
    tokens = manifest.metadata.get("tokenizer.ggml.tokens")
    if tokens and (count := re.fullmatch(r"\[([0-9]{1,20}) values\]", tokens.preview)):
        return int(count[1])
    rows = (tensor.rows for tensor in manifest.tensors if tensor.name == "token_embd.weight")
    return next(rows, _number(manifest, "vocab_size"))


def cache_bytes_a_token(manifest: Manifest) -> int:
    """The size of a 16-bit KV cache per token, if every layer attends to the whole context."""

    def need(key: str, fallback: int | None = None) -> int:
        name = f"{manifest.architecture}.{key}"
        if not (value := _number(manifest, key) if name in manifest.metadata else fallback):
            raise UsageError(f"cannot size the cache: the model has no positive number at {name!r}")
        return value

    layers, heads = need("block_count"), need("attention.head_count")
    key_size = need("attention.key_length", (_number(manifest, "embedding_length") or 0) // heads)
    each_head = key_size + need("attention.value_length", key_size)
    return layers * need("attention.head_count_kv", heads) * each_head * _CACHE_ITEM_BYTES


def _number(manifest: Manifest, key: str) -> int | None:
    entry = manifest.metadata.get(f"{manifest.architecture}.{key}")
    return int(entry.preview) if entry and re.fullmatch("[0-9]{1,20}", entry.preview) else None
