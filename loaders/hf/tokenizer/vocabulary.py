"""The tokens that a GGUF gives a role."""

from gguf import TokenType

from ..header import Header

# Chat models end a turn with one of these, though many files name only one of them as eos.
_ENDINGS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>")
# Older SentencePiece files leave these unsaid.
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


def special_id(header: Header, role: str, count: int) -> int | None:
    """None too for an id outside the `count` tokens: files write -1 to say that there is none."""
    is_sentencepiece = header.get("tokenizer.ggml.model", str, None) == "llama"
    default = _SENTENCEPIECE_IDS.get(role, -1) if is_sentencepiece else -1
    index: int = header.get(f"tokenizer.ggml.{role}_token_id", int, default)
    return index if 0 <= index < count else None


def stop_ids(header: Header, count: int) -> list[int]:
    """The tokens that end a text, with the file's eos first."""
    tokens = header.get("tokenizer.ggml.tokens", list[str], [])[:count]
    types = header.get("tokenizer.ggml.token_type", list[int], [])
    named = [special_id(header, role, count) for role in ("eos", "eot", "eom")]
    spelled = [
        index
        for index, (token, kind) in enumerate(zip(tokens, types, strict=False))
        if token in _ENDINGS and kind == TokenType.CONTROL
    ]
    return [index for index in dict.fromkeys([*named, *spelled]) if index is not None]
