"""What the option `draft` means for a model: the files that draft beside the lookup."""

import os
from dataclasses import dataclass

import numpy as np
from gguf import TokenType

from qpack.format_spec.base.errors import UsageError, bad_value
from qpack.format_spec.base.paths import StrPath
from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.models.header import Header
from qpack.loaders.models.mtp import (
    MtpConfig,
    UnusableMtpError,
    describe_mtp,
    find_mtp,
    holds_only_mtp,
)
from qpack.loaders.models.tokenizer.vocabulary import Vocabulary
from qpack.loaders.sources import locate


@dataclass(frozen=True)
class DraftFiles:
    """At most one of the fields is set."""

    mtp: MtpConfig | None = None
    model: ModelFile | None = None
    # Why the model's MTP layer cannot be used.
    mtp_problem: str | None = None


def find_draft_files(file: ModelFile, draft: StrPath) -> DraftFiles | None:
    """None is for "none". A named file that cannot draft for this model is refused."""
    if not isinstance(draft, str | os.PathLike):
        raise bad_value("draft", draft, "'auto', 'none' or a model's name")
    if draft == "none":
        return None
    if draft == "auto":
        try:
            return DraftFiles(mtp=find_mtp(file.hparams, file.source))
        except UnusableMtpError as error:
            return DraftFiles(mtp_problem=str(error))
    path, source = locate(draft, None)
    header = Header.read(path, source)
    refusal = f"{header.path} cannot be the draft for {file.header.path}"
    if holds_only_mtp(header):
        try:
            return DraftFiles(mtp=describe_mtp(file.hparams, header))
        except UnusableMtpError as error:
            raise UsageError(f"{refusal}: {error}") from None
    model = ModelFile(path, source)
    if difference := _vocabulary_difference(model, file):
        raise UsageError(f"{refusal}, since it has another vocabulary: {difference}")
    return DraftFiles(model=model)


def _vocabulary_difference(small: ModelFile, large: ModelFile) -> str | None:
    """Sizes of one family pad their vocabulary differently, so unused tokens do not count."""
    small_tokens = _used_tokens(small)
    large_tokens = _used_tokens(large)
    if not (small_tokens and large_tokens):
        sizes = (small.config.vocabulary, large.config.vocabulary)
    else:
        sizes = (len(small_tokens), len(large_tokens))
    for index, (token, expected) in enumerate(zip(small_tokens, large_tokens, strict=False)):
        if token != expected:
            return f"its token {index} is {token!r}, not {expected!r}"
    return None if sizes[0] == sizes[1] else "it has {:,} tokens, not {:,}".format(*sizes)


def _used_tokens(file: ModelFile) -> list[str]:
    """Up to the last that is not padding."""
    vocabulary = Vocabulary(file.header, file.config.vocabulary)
    used = np.flatnonzero(vocabulary.types != TokenType.UNUSED)
    return vocabulary.tokens.first(int(used.max(initial=-1)) + 1).tolist()
