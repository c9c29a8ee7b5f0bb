"""The tokenizer that a GGUF describes."""

import threading
from collections.abc import Sequence

from qpack.loaders.models.header import Header
from .build import build_backend, framing
from .interface import Tokenizer
from .recipe import read_recipe
from .vocabulary import SPECIAL


class FileTokenizer(Tokenizer):
    def __init__(self, header: Header, embedding_rows: int) -> None:
        recipe = read_recipe(header, embedding_rows)
        self._vocabulary = recipe.vocabulary
        self._backend = build_backend(header, recipe)
        self._backend.post_processor = framing(recipe)
        self._lock = threading.Lock()
        self.chat_template = recipe.chat_template
        self.special_tokens = {name: self.token(index) for name, index in recipe.roles.items()}
        self.bos_id = recipe.roles.get("bos_token")
        self.eos_id = recipe.roles.get("eos_token")

    def __len__(self) -> int:
        return len(self._vocabulary.tokens)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        with self._lock:
            self._backend.encode_special_tokens = False
            return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_as_text(self, text: str) -> list[tuple[int, int]]:
        with self._lock:
            self._backend.encode_special_tokens = True
            found = self._backend.encode(text, add_special_tokens=False)
        return list(zip([start for start, _ in found.offsets], found.ids, strict=True))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def token(self, index: int) -> str:
        return self._vocabulary.tokens[index]

    def control_tokens(self) -> dict[int, str]:
        types = self._vocabulary.types
        return {index: self.token(index) for index, kind in enumerate(types) if kind in SPECIAL}
