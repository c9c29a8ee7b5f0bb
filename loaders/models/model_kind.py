"""Recognizes and refuses GGUFs that cannot generate text, such as adapters and rerankers."""

from qpack.loaders.sources.side_files import declared_kind
from .header import Header

# llama.cpp's pooling types: mean, first token, last token, and rank.
_POOLING = {
    1: "an embedding model",
    2: "an embedding model",
    3: "an embedding model",
    4: "a reranker",
}


def require_language_model(header: Header) -> None:
    if kind := declared_kind(header.metadata):
        header.refuse(f"it is no language model, but {kind}")
    if header.untranslatable:
        header.refuse(
            f"it is in a form of Ollama's that qpack does not know: {header.untranslatable}; "
            "pull it again, or use a GGUF from llama.cpp's converter"
        )
    name = header.get("general.architecture", str, "")
    key = f"{name}.pooling_type"
    pooling = header.get(key, int, 0)
    if pooling in _POOLING:
        header.refuse(
            f"it is {_POOLING[pooling]} ({key!r} is {pooling}), whose text would be noise"
        )
    key = f"{name}.attention.causal"
    if not header.get(key, bool, True):
        header.refuse(f"its attention is not causal ({key!r}), as in an embedding model")
    if "cls.output.weight" in header.tensors:
        header.refuse("it is a reranker, classifier or embedding model: it has 'cls.output.weight'")
    if not header.tensors and "tokenizer.ggml.tokens" in header.metadata:
        header.refuse("it is only a vocabulary, with no tensors")
    for key in header.metadata:
        if "hadamard" in key.lower() and not key.startswith("general."):
            header.refuse(f"its matrices are stored in a rotated basis, by the key {key!r}")
