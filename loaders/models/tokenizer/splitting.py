"""The pre-tokenizers that a GGUF can name."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Splitting:
    """A BPE pre-tokenizer, which a GGUF identifies only by name (`tokenizer.ggml.pre`).

    Each regex further splits the output of the one before it. Without `is_byte_level`, tokens are
    spelled as in SentencePiece.
    """

    patterns: tuple[str, ...]
    prefers_whole_words: bool = False
    adds_bos: bool = False
    is_byte_level: bool = True


def _among(code_points: str) -> str:
    """A regex class of the non-whitespace characters in these hexadecimal code point ranges."""
    ranges = re.sub(r"\w+", r"\\x{\g<0>}", code_points).replace(" ", "")
    return rf"[{ranges}&&\S]"


_SUFFIX = "'s|'t|'re|'ve|'m|'ll|'d"
_ANY_SUFFIX = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s+(?!\S)|\s+"
_LINES = rf"\s*[\r\n]+|{_BLANKS}"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_MARKED_WORD = r"[\p{L}\p{M}]+"

_GPT2 = rf"{_SUFFIX}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_BLANKS}"
_LLAMA3 = rf"{_ANY_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_LINES}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = (
    rf"{_ANY_SUFFIX}|{_LEAD}{_MARKED_WORD}|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_LINES}"
)
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_LINES}"
_GPT4O = rf"(?:{_CASED_WORD})(?:{_ANY_SUFFIX})?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_LINES}"
_TEKKEN_IN_THREES = _TEKKEN.replace(r"|\p{N}|", r"|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|")
_SEED_CODER = _QWEN2.replace(rf"{_SYMBOLS}[\r\n]*", _SYMBOLS)
_WORD_BUT_HAN = _CASED_WORD.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]")
_KIMI = (
    rf"\p{{Han}}+|(?:{_WORD_BUT_HAN})(?:{_ANY_SUFFIX})?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_LINES}"
)
_YOUTU_SCRIPTS = (
    "AC00-D7A3 3131-318E",
    "FF01 2026 201C 201D 2018 2019 2014 FF1A FF1B FF0C 3001-303F FE30-FE4F",
    "3105-312F",
    "4E00-9FA5 3040-30FF",
)
_YOUTU = ("|".join(f"{_among(script)}+" for script in _YOUTU_SCRIPTS), _GPT4O.replace("{1,3}", ""))
_BLOOM = r" ?[^()|.,!?\s\x{2026}\x{3002}\x{FF0C}\x{3001}\x{964}\x{6D4}\x{60C}]+"
_FALCON = (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")
_DEFAULT = (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")

# DeepSeek's regex lists its letters explicitly: roughly the cased letters of an older Unicode.
_DEEPSEEK_LETTER = _among(
    "41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376 377 37B-37D 37F 386 "
    "388-38A 38C 38E-3A1 3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA "
    "1CBD-1CBF 1D00-1D2B 1D6B-1D77 1D79-1D9A 1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 "
    "1F59 1F5B 1F5D 1F5F-1F7D 1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4 1FC6-1FCC 1FD0-1FD3 1FD6-1FDB "
    "1FE0-1FEC 1FF2-1FF4 1FF6-1FFC 2102 2107 210A-2113 2115 2119-211D 2124 2126 2128 212A-212D "
    "212F-2134 2139 213C-213F 2145-2149 214E 2183 2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2 2CF3 "
    "A640-A66D A680-A69B A722-A76F A771-A787 A78B-A78E AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A "
    "FF41-FF5A 10400-1044F 104B0-104D3 104D8-104FB 10C80-10CB2 10CC0-10CF2 118A0-118DF "
    "1E900-1E943"
)
_DEEPSEEK_ASIAN = _among("800-9FA5 AC00-D7FF") + "+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?{_DEEPSEEK_LETTER}+",
    rf"\s?{_among('21-2F 3A-7E FF01-FF0F FF1A-FF5E 2018-201F 3001-3002')}+",
    r"\s+\z",
    _DEEPSEEK_ASIAN,
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, r"\p{N}")
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    _among("4E00-9FA5 3040-30FF") + "+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?{_MARKED_WORD}"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_LINES}",
)

SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 mpt olmo phi-2 granite-docling mellum gigachat trillion a.x-4.0 exaone4": Splitting(
            (_GPT2,)
        ),
        "smollm starcoder refact command-r exaone minerva-7b mellum2": Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 pixtral falcon3 falcon-h1 lfm2 midm-2.0": Splitting(
            (_LLAMA3,), prefers_whole_words=True, adds_bos=True
        ),
        "smaug-bpe dbrx glm4 chatglm-bpe": Splitting((_LLAMA3,)),
        "glm5": Splitting((_LLAMA3,), prefers_whole_words=True),
        "minicpm5": Splitting((r"\p{N}{1,3}", _LLAMA3), prefers_whole_words=True),
        "qwen2 deepseek-r1-qwen megrez stablelm2 solar-open kormo f2llmv2 domyn-edge hunyuan "
        "bailingmoe bailingmoe2": Splitting((_QWEN2,)),
        "qwen35": Splitting((_QWEN35,)),
        "seed-coder": Splitting((_SEED_CODER,)),
        "ufakzeka": Splitting((_QWEN2.removeprefix(f"{_ANY_SUFFIX}|"),)),
        "tekken": Splitting((_TEKKEN,), prefers_whole_words=True, adds_bos=True),
        "tekken-num3": Splitting((_TEKKEN_IN_THREES,), prefers_whole_words=True, adds_bos=True),
        "gpt-4o llama4 kanana2 talkie minimax-m2": Splitting((_GPT4O,)),
        "inkling2": Splitting((_GPT4O,), prefers_whole_words=True),
        "kimi-k2": Splitting((_KIMI,)),
        "youtu": Splitting(_YOUTU, prefers_whole_words=True),
        "default": Splitting(_DEFAULT),
        "falcon": Splitting(_FALCON),
        "bloom poro-chat gpt3-finnish": Splitting((_BLOOM,)),
        "viking": Splitting((_BLOOM, r"\p{N}")),
        "deepseek-llm": Splitting(_DEEPSEEK_LLM),
        "deepseek-coder": Splitting(_DEEPSEEK_CODER),
        "deepseek-v3 joyai-llm hunyuan-dense": Splitting(_DEEPSEEK_V3),
        "gemma4": Splitting((r"\n+",), adds_bos=True, is_byte_level=False),
        "sarvam-moe": Splitting((r"\n+",), is_byte_level=False),
    }.items()
    for name in names.split()
}
