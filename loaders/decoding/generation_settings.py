"""`GenerationSettings`: what a model says about generating."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from qpack.loaders.models.chat.fitting import SYSTEM_ROLES
from qpack.loaders.models.generation_keys import (
    LLAMA_CPP_DEFAULTS,
    LLAMA_CPP_ORDER,
    SamplingOptions,
    sampling_in_file,
    sampling_in_modelfile,
    suppressed_ids,
)
from qpack.loaders.models.tokenizer.interface import Tokenizer
from qpack.loaders.sources import Modelfile
from .model_file import ModelFile
from .text.prompts import Messages


@dataclass(frozen=True)
class Defaults:
    """What holds where a call says nothing. Only a Modelfile of Ollama's sets more than `sampling`.

    `messages` open every chat, after the system message.
    """

    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    stops: Sequence[str] = ()
    max_new_tokens: int | None = None
    system: str = ""
    messages: Messages = ()

    def with_opening(self, chat: Messages) -> Messages:
        if chat and chat[0].get("role") in SYSTEM_ROLES:
            return [chat[0], *self.messages, *chat[1:]]
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, *self.messages, *chat]


@dataclass(frozen=True)
class GenerationSettings:
    tokenizer: Tokenizer
    vocabulary: int
    defaults: Defaults
    stop_tokens: Collection[int]
    suppressed: Sequence[int]


def read_settings(file: ModelFile) -> GenerationSettings:
    tokenizer = file.tokenizer
    vocabulary = file.config.vocabulary
    eos = file.hparams.settings["eos_token_id"]
    return GenerationSettings(
        tokenizer=tokenizer,
        vocabulary=vocabulary,
        defaults=defaults_of(file.modelfile, sampling_in_file(file.header)),
        stop_tokens=stop_tokens_of(tokenizer.eos_id if eos is None else eos),
        suppressed=suppressed_ids(file.header, len(tokenizer), vocabulary),
    )


def defaults_of(modelfile: Modelfile, beneath: SamplingOptions) -> Defaults:
    """A Modelfile's settings. Its sampling options lie over those `beneath`."""
    sampling = sampling_in_modelfile(modelfile.parameters, modelfile.name).over(beneath)
    # Both a GGUF and a Modelfile state their options for llama.cpp's sampler.
    if sampling.implies_sampling:
        sampling = sampling.over(SamplingOptions(do_sample=True, samplers=LLAMA_CPP_ORDER))
    if sampling.has_penalty and sampling.repeat_last_n is None:
        sampling = replace(sampling, repeat_last_n=LLAMA_CPP_DEFAULTS.repeat_last_n)
    return Defaults(
        sampling=sampling,
        stops=modelfile.stops,
        max_new_tokens=modelfile.max_new_tokens,
        system=modelfile.system,
        messages=modelfile.messages,
    )


def stop_tokens_of(eos: int | Sequence[int] | None) -> Collection[int]:
    """transformers' `eos_token_id`, in any of its forms."""
    if eos is None:
        return ()
    return tuple(eos) if isinstance(eos, Sequence) else (eos,)
