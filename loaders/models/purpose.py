"""Recognizes and refuses GGUFs that cannot generate text, such as adapters and rerankers."""

from .header import Header

_GENERAL_TYPES = {
    "adapter": "a LoRA adapter, which only changes another model",
    "imatrix": "an importance matrix, which only guides a quantizer",
    "mmproj": "a multimodal projector, which only encodes images or sound for another model",
}
_ARCHITECTURES = {
    "clip": _GENERAL_TYPES["mmproj"],
    "controlvector": "a control vector, which only steers another model",
}
# Keys that identify older files, which have no `general.type`.
_KEYS = {
    "adapter.type": _GENERAL_TYPES["adapter"],
    "imatrix.chunk_count": _GENERAL_TYPES["imatrix"],
}
_POOLING = {
    **dict.fromkeys((1, 2, 3), "an embedding model"),
    4: "a reranker",
}


def require_language_model(header: Header) -> None:
    kinds = [
        _GENERAL_TYPES.get(header.get("general.type", str, "")),
        _ARCHITECTURES.get(name := header.get("general.architecture", str, "")),
        *(kind for key, kind in _KEYS.items() if key in header.metadata),
    ]
    if kind := next(filter(None, kinds), None):
        header.refuse(f"it is no language model, but {kind}")
    pooling = header.get(key := f"{name}.pooling_type", int, 0)
    if pooling in _POOLING:
        header.refuse(
            f"it is {_POOLING[pooling]} ({key!r} is {pooling}), whose text would be noise"
        )
    if not header.get(key := f"{name}.attention.causal", bool, True):
        header.refuse(f"its attention is not causal ({key!r}), as in an embedding model")
    if "cls.output.weight" in header.tensors:
        header.refuse("it is a reranker, classifier or embedding model: it has 'cls.output.weight'")
    if not header.tensors and "tokenizer.ggml.tokens" in header.metadata:
        header.refuse("it is only a vocabulary, with no tensors")
    for key in header.metadata:
        if "hadamard" in key.lower() and not key.startswith("general."):
            header.refuse(f"its matrices are stored in a rotated basis, by the key {key!r}")
