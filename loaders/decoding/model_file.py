"""`ModelFile`: a file's configuration and tokenizer, before any weight is read."""

import copy
from functools import cached_property

from qpack.format_spec.base.paths import StrPath
from qpack.loaders.models.describe import describe_model
from qpack.loaders.models.header import Header
from qpack.loaders.models.read_hparams import read_hparams
from qpack.loaders.models.tokenizer.interface import Tokenizer
from qpack.loaders.models.tokenizer.opening import open_tokenizer
from qpack.loaders.models.tokenizer.rendering import chat_template_of
from qpack.loaders.models.tokenizer.templates import fit_template
from qpack.loaders.sources import Modelfile, locate, modelfile_of
from .context import context_for


class ModelFile:
    """`tokenizer` and `chat_template` replace the file's. With `is_chat`, it needs a template."""

    def __init__(
        self,
        path: StrPath,
        source: StrPath | None = None,
        tokenizer: object = None,
        chat_template: str | None = None,
        is_chat: bool = False,
    ) -> None:
        self._name = path
        path, self.source = locate(path, source)
        self.header = Header.read(path, self.source)
        self.hparams = read_hparams(self.header)
        self.config = describe_model(self.hparams)
        self._chat_template = chat_template
        self._is_chat = is_chat
        # This may be a download, which Ctrl-C could not end in another thread.
        self._given = None if tokenizer is None else self._open_tokenizer(tokenizer)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The file's own is opened on first use, so that a load can overlap with that."""
        tokenizer = self._open_tokenizer(None) if self._given is None else self._given
        if self._chat_template is not None:
            tokenizer = copy.copy(tokenizer)
            tokenizer.chat_template = fit_template(
                self._chat_template, tokenizer, self.hparams.settings
            )
        if self._is_chat:
            chat_template_of(tokenizer)
        return tokenizer

    @cached_property
    def modelfile(self) -> Modelfile:
        """The settings that come with a model of Ollama's. Any other model's are empty."""
        return modelfile_of(self._name)

    def choose_context(self, asked: int | None) -> int:
        """The context that was `asked` for, or else Ollama's num_ctx, within the model's limit."""
        most = self.config.context
        if asked is None and self.modelfile.context:
            return max(2, min(self.modelfile.context, most))
        return context_for(most, asked)

    @property
    def has_long_rope(self) -> bool:
        """Whether RoPE's factors depend on the size of the context."""
        ropes = (getattr(mixer, "rope", None) for mixer in self.config.mixers)
        return any(rope.long_divisors for rope in ropes if rope)

    def _open_tokenizer(self, given: object) -> Tokenizer:
        return open_tokenizer(self.header, self.config.vocabulary, given)
