"""The pre-tokenizers that a GGUF can name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Splitting:
    """How a byte-level vocabulary cuts text into words, which a file gives only by name."""

    patterns: tuple[str, ...]
    prefers_whole_words: bool = False
    adds_bos: bool = False


_SUFFIX = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s+(?!\S)|\s+"
_LINES = rf"\s*[\r\n]+|{_BLANKS}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_SUFFIX}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_BLANKS}"
_LLAMA3 = rf"(?i:{_SUFFIX})|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_LINES}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_LINES}"
)
SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 mpt olmo phi-2": Splitting((_GPT2,)),
        "smollm starcoder refact": Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 pixtral": Splitting((_LLAMA3,), True, True),
        "smaug-bpe dbrx": Splitting((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen megrez": Splitting((_QWEN2,)),
        "tekken": Splitting((_TEKKEN,), True, True),
    }.items()
    for name in names.split()
}
