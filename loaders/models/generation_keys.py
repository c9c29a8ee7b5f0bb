"""What a model says about generating: its sampling defaults, and the tokens never to choose."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple, Self

import msgspec

from qpack.format_spec.base.errors import warn
from .header import Header

LLAMA_CPP_ORDER = ("penalties", "top_k", "top_p", "min_p", "temperature")


@dataclass(frozen=True)
class SamplingOptions:
    """What one source says about sampling: a call, a file or a Modelfile. None says nothing.

    `samplers` are those of `LLAMA_CPP_ORDER` that run, in their order. The penalties look back at
    `repeat_last_n` tokens, or at all if that is negative.
    """

    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: int | None = None
    seed: int | None = None
    samplers: tuple[str, ...] | None = None

    def stated(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, defaults: Self) -> Self:
        return replace(defaults, **self.stated())

    @property
    def implies_sampling(self) -> bool:
        return not self.stated().keys().isdisjoint(("temperature", "top_k", "top_p", "min_p"))

    @property
    def has_penalty(self) -> bool:
        return any(name.endswith("_penalty") for name in self.stated())


LLAMA_CPP_DEFAULTS = SamplingOptions(
    do_sample=True,
    temperature=0.8,
    top_k=40,
    top_p=0.95,
    min_p=0.05,
    repeat_last_n=64,
    samplers=LLAMA_CPP_ORDER,
)


class _Option(NamedTuple):
    """Its names in a GGUF and in a Modelfile, and the range in which it has an effect."""

    key: str | None
    parameter: str
    kind: object
    least: float
    most: float


_Number = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]
_Positive = Annotated[float, msgspec.Meta(gt=0)]
_OPTIONS = {
    "temperature": _Option("temp", "temperature", _Number, 0.0, 1e30),
    "top_k": _Option("top_k", "top_k", int, 0, 1 << 31),
    "top_p": _Option("top_p", "top_p", _Number, 0.0, 1.0),
    "min_p": _Option("min_p", "min_p", _Number, 0.0, 1.0),
    "repetition_penalty": _Option("penalty_repeat", "repeat_penalty", _Positive, 1e-30, 1e30),
    "repeat_last_n": _Option("penalty_last_n", "repeat_last_n", int, -1, 1 << 31),
    "presence_penalty": _Option(None, "presence_penalty", _Number, -1e30, 1e30),
    "frequency_penalty": _Option(None, "frequency_penalty", _Number, -1e30, 1e30),
    "seed": _Option(None, "seed", int, -1, 2**64 - 1),
}
_PREFIX = "general.sampling."
# The settings that turn on a sampler that qpack lacks, each with the value that leaves it off.
_OTHER_SAMPLERS = {"mirostat": 0, "xtc_probability": 0, "typical_p": 1, "tfs_z": 1}
# The rest of llama.cpp's usual sequence, which does nothing unless another setting turns it on.
_IDLE_SAMPLERS = ("dry", "top_n_sigma", "typ_p", "typical_p", "typical", "typ", "xtc")
_SAMPLER_ALIASES = {"temp": "temperature", "nucleus": "top_p"}


def suppressed_ids(header: Header, tokens: int, rows: int) -> list[int]:
    """Ids never to generate: those the file suppresses, and the output layer's padding rows."""
    barred = header.get("tokenizer.ggml.suppress_tokens", list[int], [])
    return sorted({*(index for index in barred if 0 <= index < rows), *range(tokens, rows)})


def sampling_in_file(header: Header) -> SamplingOptions:
    """The file's `general.sampling.*`."""
    stated = {
        key.removeprefix(_PREFIX): header.metadata[key]
        for key in header.metadata
        if key.startswith(_PREFIX)
    }
    names = {option.key: name for name, option in _OPTIONS.items() if option.key}
    options = _read_options(stated, names, header.path, _PREFIX)
    if "sequence" not in stated:
        return options
    return replace(options, samplers=_read_sequence(stated["sequence"], header.path))


def sampling_in_modelfile(parameters: Mapping[str, object], model: str) -> SamplingOptions:
    """The parameters of one of Ollama's models."""
    names = {option.parameter: name for name, option in _OPTIONS.items()}
    options = _read_options(parameters, names, model, "")
    # Ollama's -1 stands for a new seed each time.
    return replace(options, seed=None) if options.seed == -1 else options


def sampling_defaults(header: Header) -> dict[str, Any]:
    """The file's `general.sampling.*`, as arguments of transformers' `GenerationConfig`."""
    options = sampling_in_file(header)
    found = replace(options, samplers=None, repeat_last_n=None).stated()
    if options.repeat_last_n == 0:
        found.pop("repetition_penalty", None)
    elif options.repeat_last_n not in (None, -1) and options.repetition_penalty not in (None, 1):
        _ignore(header.path, f"{_PREFIX}penalty_last_n", "the penalty covers the whole context")
    if options.samplers is not None:
        _ignore(header.path, f"{_PREFIX}sequence", "the samplers have a fixed order")
    if options.implies_sampling and options.temperature != 0:
        return found | {"do_sample": True}
    return {name: found[name] for name in found.keys() & {"repetition_penalty"}}


def _read_options(
    stated: Mapping[str, object], names: Mapping[str, str], source: str, prefix: str
) -> SamplingOptions:
    """`names` gives the option that each of the source's keys sets."""
    found: dict[str, Any] = {}
    for key, stated_value in stated.items():
        if key in _OTHER_SAMPLERS and stated_value != _OTHER_SAMPLERS[key]:
            _ignore(source, prefix + key, "qpack lacks that sampler")
        if key not in names or stated_value is None:
            continue
        option = _OPTIONS[names[key]]
        try:
            value = msgspec.convert(stated_value, option.kind, strict=False)
        except msgspec.ValidationError as error:
            _ignore(source, prefix + key, str(error))
            continue
        value = min(max(value, option.least), option.most)
        # Both sources have float32, in which 0.6 is 0.6000000238.
        found[names[key]] = value if option.kind is int else float(f"{value:.7g}")
    return SamplingOptions(**found)


def _read_sequence(sequence: object, source: str) -> tuple[str, ...] | None:
    key = f"{_PREFIX}sequence"
    if not isinstance(sequence, str):
        _ignore(source, key, "it is not a string")
        return None
    if not sequence:
        return None
    samplers = []
    for spelling in filter(None, sequence.split(";")):
        name = spelling.strip().lower().replace("-", "_")
        name = _SAMPLER_ALIASES.get(name, name)
        if name in LLAMA_CPP_ORDER:
            samplers.append(name)
        elif name not in _IDLE_SAMPLERS:
            warn(f"{source}: {spelling!r} in {key!r} is ignored: qpack lacks that sampler")
    return tuple(samplers)


def _ignore(source: str, key: str, reason: str) -> None:
    warn(f"{source}: {key!r} is ignored: {reason}")
