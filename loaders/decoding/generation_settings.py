"""`GenerationSettings`: what a model says about generating."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qpack.loaders.models.generation_keys import sampling_defaults, suppressed_ids
from qpack.loaders.models.tokenizer.interface import Tokenizer
from .model_file import ModelFile


@dataclass(frozen=True)
class GenerationSettings:
    """`sampling` has the model's defaults, in transformers' names."""

    tokenizer: Tokenizer
    vocabulary: int
    sampling: Mapping[str, Any]
    stop_tokens: Collection[int]
    suppressed: Sequence[int]


def read_settings(file: ModelFile) -> GenerationSettings:
    tokenizer = file.tokenizer
    vocabulary = file.config.vocabulary
    eos = file.hparams.settings["eos_token_id"]
    return GenerationSettings(
        tokenizer=tokenizer,
        vocabulary=vocabulary,
        sampling=sampling_defaults(file.header),
        stop_tokens=stop_tokens_of(tokenizer.eos_id if eos is None else eos),
        suppressed=suppressed_ids(file.header, len(tokenizer), vocabulary),
    )


def stop_tokens_of(eos: int | Sequence[int] | None) -> Collection[int]:
    """transformers' `eos_token_id`, in any of its forms."""
    if eos is None:
        return ()
    return tuple(eos) if isinstance(eos, Sequence) else (eos,)
