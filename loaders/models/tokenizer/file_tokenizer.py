"""The tokenizer that a GGUF describes.

A BPE model of a whole vocabulary takes seconds and hundreds of megabytes to build. A merge can
apply only if the token that it makes is a substring of the text, so each text gets a model of just
those tokens and merges, which gives the same ids. Decoding needs no model.
"""

import threading
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from gguf import TokenType
from numpy.typing import NDArray
from tokenizers import Encoding, models, pre_tokenizers

from qpack.loaders.models.header import Header
from .build import build_backend, build_model
from .escaping import unescaping
from .interface import Tokenizer
from .merges import Merge, fitting_merges, merge_by_score
from .recipe import Bpe, SentencePiece, read_recipe, warn_of_lost_scores
from .search import Substrings, merge_hashes, token_hashes
from .vocabulary import MATCHED_WHOLE, SPECIAL

_BYTE_TOKEN_START = b"<0x"


class FileTokenizer(Tokenizer):
    def __init__(self, header: Header, embedding_rows: int) -> None:
        recipe = read_recipe(header, embedding_rows)
        warn_of_lost_scores(header, recipe)
        self._recipe = recipe
        self._vocabulary = recipe.vocabulary
        self._tokens = recipe.vocabulary.tokens
        self._token_hashes = token_hashes(self._tokens)
        if isinstance(recipe.model, Bpe):
            self._merge_hashes = merge_hashes(recipe.model.merges)
        self._symbols = self._vocabulary.ids_of(self._symbol_ids())
        self._unmerged = self._model_of(self._symbols, [])
        self._backend = build_backend(recipe, self._unmerged)
        self._backend.normalizer = unescaping(self._backend.normalizer)
        self._decoder = self._backend.decoder
        # The backend's model changes with each text.
        self._lock = threading.Lock()
        self.chat_template = recipe.chat_template
        self.special_tokens = {name: self.token(index) for name, index in recipe.roles.items()}
        self.bos_id = recipe.roles.get("bos_token")
        self.eos_id = recipe.roles.get("eos_token")
        before = [recipe.roles["bos_token"]] if recipe.adds_bos else []
        after = [recipe.roles["eos_token"]] if recipe.adds_eos else []
        self.framing = (before, after)

    def _symbol_ids(self) -> NDArray[np.intp]:
        """What a text consists of before any merge: characters, bytes and added tokens."""
        is_symbol = self._vocabulary.are_characters()
        first_three_bytes = self._tokens.prefixes & np.uint64(0xFFFFFF)
        is_symbol |= first_three_bytes == int.from_bytes(_BYTE_TOKEN_START, "little")
        is_symbol |= np.isin(self._vocabulary.types, MATCHED_WHOLE)
        if (unknown := self._recipe.roles.get("unk_token")) is not None:
            is_symbol[unknown] = True
        return np.flatnonzero(is_symbol)

    def __len__(self) -> int:
        return len(self._tokens)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        ids = [index for _, index in self._encode(text, matches_controls=True)]
        before, after = self.framing
        return before + ids + after if add_special_tokens else ids

    def encode_as_text(self, text: str) -> list[tuple[int, int]]:
        return self._encode(text, matches_controls=False)

    def encode_escaped(self, text: str) -> list[int]:
        return self.encode(text, add_special_tokens=False)

    def _encode(self, text: str, matches_controls: bool) -> list[tuple[int, int]]:
        # This is the text as merges see it: normalized, and spelled as the vocabulary spells it.
        unmerged = self._encode_with(self._unmerged, text, matches_controls)
        substrings = Substrings("".join(unmerged.tokens))
        candidates = self._candidates(substrings)
        # No merge may make a control token out of text.
        is_text = ~np.isin(self._vocabulary.types[candidates], SPECIAL)
        ids = self._vocabulary.ids_of(candidates[is_text])
        model = self._recipe.model
        if isinstance(model, SentencePiece):
            return self._merge_by_score(unmerged, ids, model.scores_of(ids))
        merges = fitting_merges(model.merges.take(substrings.find(self._merge_hashes)), ids)
        merging = self._model_of(ids, merges, self._recipe.prefers_whole_words)
        return _placed(self._encode_with(merging, text, matches_controls))

    def _model_of(
        self, ids: dict[str, int], merges: list[Merge], whole_words: bool = False
    ) -> models.BPE:
        # The library would keep a model's cache of words even after the model is gone.
        return build_model(self._recipe, ids, merges, ignore_merges=whole_words, cache_capacity=0)

    def _encode_with(self, model: models.BPE, text: str, matches_controls: bool) -> Encoding:
        with self._lock:
            self._backend.model = model
            self._backend.encode_special_tokens = not matches_controls
            return self._backend.encode(text, add_special_tokens=False)

    def _candidates(self, substrings: Substrings) -> NDArray[np.intp]:
        if self._may_hide_whole_words:
            return np.arange(len(self))
        return substrings.find(self._token_hashes)

    @cached_property
    def _may_hide_whole_words(self) -> bool:
        """A byte that has no token is dropped, but a word that has it may be a token of its own."""
        if not self._recipe.prefers_whole_words:
            return False
        return not self._symbols.keys() >= set(pre_tokenizers.ByteLevel.alphabet())

    def _merge_by_score(
        self, unmerged: Encoding, ids: dict[str, int], scores: dict[str, float]
    ) -> list[tuple[int, int]]:
        """The library's BPE cannot do this, since it has no merges of equal rank."""
        symbols = _placed(unmerged)
        indices = np.array(unmerged.ids, np.intp)
        is_whole = np.isin(self._vocabulary.types[indices], (*MATCHED_WHOLE, TokenType.BYTE))
        unmergeable = set(np.flatnonzero(is_whole).tolist())
        merged = merge_by_score(self._tokens.take(indices), scores, unmergeable)
        placed = []
        for at, piece in merged.items():
            offset, index = symbols[at]
            placed.append((offset, index if at in unmergeable else ids.get(piece, index)))
        return placed

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        indices = np.array(ids, np.intp)
        indices = indices[(indices >= 0) & (indices < len(self))]
        hidden = (TokenType.UNUSED, *SPECIAL) if skip_special_tokens else (TokenType.UNUSED,)
        types = self._vocabulary.types[indices].tolist()
        tokens = self._tokens.take(indices[[kind not in hidden for kind in types]])
        return str(self._decoder.decode(tokens))

    def token(self, index: int) -> str:
        return self._tokens[index]

    def control_tokens(self) -> dict[int, str]:
        return self._vocabulary.of_types(*SPECIAL)

    @cached_property
    def added_spellings(self) -> frozenset[str]:
        return frozenset(self._vocabulary.of_types(*MATCHED_WHOLE).values())

    def has_token(self, marker: str) -> bool:
        return marker in self._tokens and super().has_token(marker)


def _placed(encoding: Encoding) -> list[tuple[int, int]]:
    return list(zip([start for start, _ in encoding.offsets], encoding.ids, strict=True))
