"""Recognizes what kind of file an input is, by its first bytes."""

from .input_file import InputFile

_HEAD_BYTES = 256
# Either mark is enough, so that an artifact with one damaged byte is still recognised.
_ARTIFACT_MARKS = (b'{"__metadata__":{"qpack.digest":"', b'","qpack.manifest":"')


def head_of(file: InputFile) -> bytes:
    return file.read(0, min(file.size, _HEAD_BYTES))


def is_artifact(file: InputFile) -> bool:
    head = head_of(file)
    return not head.startswith(b"GGUF") and any(mark in head for mark in _ARTIFACT_MARKS)


def describe_foreign(file: InputFile) -> str:
    """Why a file without GGUF's magic is refused, and what to do about it."""
    head = head_of(file)
    if not head:
        return "the file is empty; download or copy it again"
    if b"GGUF".startswith(head):
        return f"truncated: {file.size} bytes found, at least 24 needed; download it again"
    return f"not a GGUF file{_guess_format(file, head)}"


def _guess_format(file: InputFile, head: bytes) -> str:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if is_artifact(file):
        return ": it is a qpack artifact; `qpack unpack` gives back its GGUF"
    if text.startswith(b"version https://git-lfs"):
        return ": it is a Git LFS pointer; run `git lfs pull` to fetch the model"
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<!--")):
        return ": it is an HTML page; download the model by its direct link, signed in if need be"
    if head.startswith((b"lmgg", b"fmgg", b"tjgg")):
        return ": it is in the older GGML format; use llama.cpp's convert_llama_ggml_to_gguf.py"
    if head[8:10] == b'{"':
        return (
            ": it looks like safetensors; use llama.cpp's convert_hf_to_gguf.py, or if it is an "
            "adapter, give it to --lora"
        )
    if head.startswith((b"PK\3\4", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")):
        return ": it is an archive or a PyTorch checkpoint; extract or convert it first"
    return f": it starts with {head[:4]!r}, not b'GGUF'"
