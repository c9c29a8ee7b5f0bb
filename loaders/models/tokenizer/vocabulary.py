"""A GGUF's vocabulary: its corrected token types, special tokens and stop tokens."""

import re
from functools import cached_property

import numpy as np
from gguf import TokenType
from numpy.typing import NDArray

from qpack.loaders.models.header import Header
from .merges import halves

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
# Chat models end a turn with one of these, though many files name only one of them as eos.
STOP_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<|eot|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>", "<turn|>"),
    *("</s>", "<eos>", "<end_of_turn>", "<end_of_utterance>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]"),
    *(f"<{_BAR}end▁of▁sentence{_BAR}>", "<|content_model_end_sampling|>"),
)
# Spellings of fill-in-the-middle tokens, for files that omit their ids. The last three roles are
# also stop tokens.
_CODE_ROLES = {
    "fim_pre": ("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<|code_prefix|>", "<PRE>"),
    "fim_suf": ("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<|code_suffix|>", "<SUF>"),
    "fim_mid": ("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<|code_middle|>", "<MID>"),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<reponame>", "<REPO>"),
    "fim_sep": ("<|file_sep|>",),
}
_MORE_CODE_MARKERS = (
    *("▁<PRE>", "▁<SUF>", "▁<MID>"),
    *(f"<{_BAR}fim▁{part}{_BAR}>" for part in ("begin", "hole", "end")),
)
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# gpt-oss separates its reasoning from its answer with these, so decoding must keep them.
_CHANNEL_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
# Default ids, which older SentencePiece files omit.
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_MARKER = re.compile(r"[▁_]?(<.+>|\[.+\])")
_BARRED = re.compile(rf"<[|{_BAR}].+>")
# The length of a character in UTF-8, by its first byte.
_CHARACTER_BYTES = np.digitize(np.arange(256), [0, 0xC0, 0xE0, 0xF0]).astype(np.uint8)

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
SPECIAL = (TokenType.UNKNOWN, TokenType.CONTROL)
MATCHED_WHOLE = (*SPECIAL, TokenType.USER_DEFINED)


class Vocabulary:
    """A file's tokens. They may be incomplete, since the user can supply another tokenizer."""

    def __init__(self, header: Header, embedding_rows: int) -> None:
        self._header = header
        self.tokens = header.strings("tokenizer.ggml.tokens", []).first(embedding_rows)
        self._count = len(self.tokens) or embedding_rows
        self._is_sentencepiece = header.get("tokenizer.ggml.model", str, None) == "llama"

    def ids_of(self, indices: NDArray[np.intp]) -> dict[str, int]:
        """Some of the tokens, with their ids. Of those spelled alike, `_ranks` chooses one."""
        ranked = indices[np.argsort(self._ranks[indices], kind="stable")]
        return dict(zip(self.tokens.take(ranked), ranked.tolist(), strict=True))

    @cached_property
    def _ranks(self) -> NDArray[np.int8]:
        """Of tokens that are spelled alike, a text gets the highest, and of equals the last."""
        ranks = np.zeros(len(self.tokens), np.int8)
        ranks[self.types == TokenType.UNUSED] = -1
        ranks[np.isin(self.types, MATCHED_WHOLE)] = 1
        for index in map(self.named, ("bos", "eos")):
            if index is not None and not self.is_text(index):
                ranks[index] = 2
        return ranks

    def named(self, role: str) -> int | None:
        """The id that the file gives a role, such as "bos". One out of range is ignored."""
        default = _SENTENCEPIECE_IDS.get(role, -1) if self._is_sentencepiece else -1
        stated = self._header.get(f"tokenizer.ggml.{role}_token_id", int, -1)
        return next((index for index in (stated, default) if 0 <= index < self._count), None)

    def role(self, role: str) -> int | None:
        """Like `named`, but a missing EOS falls back to the first special stop token.

        So does a padding token that is ordinary text, which would show in a batch's output.
        """
        index = self.named(role)
        if (role == "eos" and index is None) or (role == "padding" and self.is_text(index)):
            return next((stop for stop in self.stops if not self.is_text(stop)), None)
        return index

    def is_text(self, index: int | None) -> bool:
        """Whether the token is ordinary text or an added token, whatever role the file gives it."""
        return index is not None and bool(self.tokens) and self.types[index] not in SPECIAL

    def of_types(self, *types: int) -> dict[int, str]:
        indices = np.flatnonzero(np.isin(self.types, types))
        return dict(zip(indices.tolist(), self.tokens.take(indices), strict=True))

    def are_characters(self) -> NDArray[np.bool_]:
        """Whether each token is a single character."""
        first_bytes = self.tokens.prefixes.astype(np.uint8)
        is_character: NDArray[np.bool_] = self.tokens.lengths() == _CHARACTER_BYTES[first_bytes]
        return is_character

    @cached_property
    def stops(self) -> list[int]:
        """The ids of the stop tokens, with the file's EOS first."""
        found = [*map(self.named, _STOP_ROLES), *self._markers(STOP_TOKENS)]
        # Ollama's converter lists all those of the model's generation_config.json.
        listed = self._header.get("tokenizer.ggml.eos_token_ids", list[int], [])
        found += [index for index in listed if 0 <= index < self._count]
        for role in _STOP_ROLES:
            found += self._unnamed(role)
        stops = [index for index in found if index is not None and index != self._end_of_reasoning]
        # A control token that is spelled like a stop token is the same one to a reader.
        twins = [twin for index in stops for twin in self._control_twins(index)]
        return list(dict.fromkeys(stops + twins))

    def _control_twins(self, index: int) -> list[int]:
        spelling = self.tokens[index] if self.tokens else ""
        alike = self._spelled(spelling) if spelling else []
        return [twin for twin in alike if self._stated_types[twin] == TokenType.CONTROL]

    def _spelled(self, spelling: str) -> list[int]:
        """The ids of all the tokens that are spelled so."""
        if (last := self.tokens.find(spelling)) is None:
            return []
        alike = np.flatnonzero(self.tokens.prefixes == self.tokens.prefixes[last])
        return [index for index in alike.tolist() if self.tokens[index] == spelling]

    @cached_property
    def types(self) -> NDArray[np.int32]:
        """Token types, corrected: converters often mark a control token USER_DEFINED or NORMAL."""
        types = self._stated_types.copy()
        controls = self._markers((*STOP_TOKENS, *_MORE_CODE_MARKERS))
        controls += [index for role in _CODE_ROLES for index in self._unnamed(role)]
        for role in ("bos", "eos", "eot", "eom", "unknown", "padding"):
            # An added token such as <think> must stay visible, even if it is also the padding.
            settled = MATCHED_WHOLE if role in ("unknown", "padding") else SPECIAL
            if (index := self.named(role)) is not None and types[index] not in settled:
                controls += self._markers((self.tokens[index],))
        for index in controls:
            types[index] = TokenType.CONTROL
        for index in (*map(self.tokens.find, _CHANNEL_MARKERS), self._end_of_reasoning):
            if index is not None:
                types[index] = TokenType.USER_DEFINED
        return types

    @cached_property
    def _stated_types(self) -> NDArray[np.int32]:
        stated = self._header.numbers("tokenizer.ggml.token_type", int, [])[: len(self.tokens)]
        types = np.full(len(self.tokens), TokenType.NORMAL, np.int32)
        types[: len(stated)] = stated
        return types

    @cached_property
    def _end_of_reasoning(self) -> int | None:
        """The id of <|end|> where it ends only the reasoning, not the reply, as in gpt-oss."""
        for others in ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"}):
            if all(token in self.tokens for token in others):
                return self.tokens.find("<|end|>")
        return None

    def _unnamed(self, role: str) -> list[int]:
        return self._markers(_CODE_ROLES.get(role, ())) if self.named(role) is None else []

    def _markers(self, spellings: tuple[str, ...]) -> list[int]:
        found = sorted(index for spelling in spellings for index in self._spelled(spelling))
        return [index for index in found if self._is_marker(index)]

    def _is_marker(self, index: int) -> bool:
        """Whether this is a control token, not a lookalike such as the HTML tag </s>."""
        token = self.tokens[index]
        kind = int(self._stated_types[index])
        if kind == TokenType.USER_DEFINED and index == self.named("eos"):
            return True
        if kind == TokenType.BYTE or not _MARKER.fullmatch(token):
            return False
        if kind == TokenType.CONTROL or _BARRED.fullmatch(token):
            return True
        if token in ("<s>", *STOP_TOKENS) and index in (self.named("bos"), self.named("eos")):
            return True
        html_tag = self.tokens.find("</b>")
        if token == "</s>" and html_tag is not None and self._stated_types[html_tag] == kind:
            return False
        return kind != TokenType.NORMAL or not self._is_merged(token)

    def _is_merged(self, token: str) -> bool:
        pairs = halves(token, self.tokens)
        if self._is_sentencepiece or not pairs:
            return bool(pairs)
        merges = self._header.strings("tokenizer.ggml.merges", [])
        return any(" ".join(pair) in merges for pair in pairs)


def special_id(header: Header, role: str, embedding_rows: int) -> int | None:
    return Vocabulary(header, embedding_rows).role(role)


def stop_ids(header: Header, embedding_rows: int) -> list[int]:
    return Vocabulary(header, embedding_rows).stops
