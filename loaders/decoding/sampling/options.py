"""Checks a call's sampling options, and lays them over the model's."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Integral, Real

from qpack.format_spec.base.errors import UsageError, bad_value
from qpack.loaders.models.generation_keys import LLAMA_CPP_ORDER, SamplingOptions

TRANSFORMERS_ORDER = ("penalties", "temperature", "top_k", "top_p", "min_p")
# Logits that are scaled or shifted by more than this could leave float32's range.
_LARGEST = 1e30


@dataclass(frozen=True)
class Sampling:
    """All that decides a token. Each default has no effect, and a temperature of 0 is greedy.

    The repetition penalty covers the last `repeat_last_n` tokens of the prompt and the reply, or
    all of them. With `counts_prompt` the other two penalties do as well, as in llama.cpp; without
    it they count the whole reply, as OpenAI's do. With no `seed`, each text gets a new one.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_last_n: int | None = None
    counts_prompt: bool = False
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    samplers: tuple[str, ...] = TRANSFORMERS_ORDER
    seed: int | None = None

    @property
    def has_penalty(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @property
    def draws(self) -> bool:
        """Whether chance has a part in the choice."""
        return self.temperature > 0 or "temperature" not in self.samplers


def is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def choose_sampling(
    given: SamplingOptions, defaults: SamplingOptions, logit_bias: Mapping[int, float]
) -> Sampling:
    options = given.over(defaults)
    _check(options)
    do_sample = given.do_sample
    if do_sample is None:
        do_sample = defaults.do_sample or given.implies_sampling
    is_window_off = defaults.repeat_last_n == 0 and given.repeat_last_n is None
    if is_window_off and given.repetition_penalty is not None:
        options = replace(options, repeat_last_n=None)
    window = options.repeat_last_n
    sampling = Sampling(
        temperature=_bounded(1 if options.temperature is None else options.temperature),
        top_k=int(options.top_k or 0),
        top_p=float(1 if options.top_p is None else options.top_p),
        min_p=float(options.min_p or 0),
        repetition_penalty=max(_bounded(options.repetition_penalty or 1), 1 / _LARGEST),
        presence_penalty=_bounded(options.presence_penalty or 0),
        frequency_penalty=_bounded(options.frequency_penalty or 0),
        repeat_last_n=None if window in (None, -1) else min(int(window), 1 << 31),
        counts_prompt=given.presence_penalty is None and given.frequency_penalty is None,
        logit_bias=logit_bias,
        samplers=_samplers(options.samplers, given),
        seed=None if options.seed is None else int(options.seed),
    )
    if not do_sample:
        return replace(sampling, temperature=0.0, samplers=("penalties", "temperature"))
    if sampling.temperature < 1 / _LARGEST:
        return replace(sampling, temperature=0.0)
    return sampling


def read_logit_bias(given: object, vocabulary: int) -> dict[int, float]:
    """An id may be a string, as it is in OpenAI's JSON. Minus infinity bars a token."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise bad_value("logit_bias", given, "a mapping from token ids to numbers")
    biases = {}
    for key, bias in given.items():
        token = key
        if isinstance(key, str):
            with suppress(ValueError):
                token = int(key)
        if not (is_count(token) and token < vocabulary):
            raise UsageError(f"logit_bias names {key!r}, but token ids are 0 to {vocabulary - 1}")
        if not _is_within(bias, -math.inf, math.inf):
            raise bad_value(f"logit_bias[{key!r}]", bias, "a number")
        biases[int(token)] = bias if bias == -math.inf else _bounded(bias)
    return biases


def _samplers(stated: tuple[str, ...] | None, given: SamplingOptions) -> tuple[str, ...]:
    """A model's sequence may leave out a sampler. It still runs if the call sets its option."""
    if stated is None:
        return TRANSFORMERS_ORDER
    wanted = set(given.stated())
    if given.has_penalty:
        wanted.add("penalties")
    missing = [name for name in LLAMA_CPP_ORDER if name in wanted and name not in stated]
    if "temperature" in missing:
        return (*missing[:-1], *stated, "temperature")
    return (*missing, *stated)


def _check(options: SamplingOptions) -> None:
    for name, value in options.stated().items():
        match name:
            case "temperature" if not _is_within(value, 0, math.inf):
                raise bad_value(name, value, "a number from 0")
            case "top_k" if not is_count(value):
                raise bad_value(name, value, "a whole number from 0")
            case "top_p" | "min_p" if not _is_within(value, 0, 1):
                raise bad_value(name, value, "a number from 0 to 1")
            case "repetition_penalty" if not (_is_within(value, 0, math.inf) and value != 0):
                raise bad_value(name, value, "a number above 0")
            case "presence_penalty" | "frequency_penalty" if not _is_finite(value):
                raise bad_value(name, value, "a finite number")
            case "repeat_last_n" if not (is_count(value) or value == -1):
                raise bad_value(name, value, "a whole number from 0, or -1 for the whole context")
            case "seed" if not (is_count(value) and value < 2**64):
                raise bad_value(name, value, "a whole number from 0 to 2**64 - 1")


def _is_within(value: object, least: float, most: float) -> bool:
    return isinstance(value, Real) and value <= most and not value < least


def _is_finite(value: object) -> bool:
    return _is_within(value, -math.inf, math.inf) and value not in (-math.inf, math.inf)


def _bounded(value: float) -> float:
    return float(min(max(value, -_LARGEST), _LARGEST))
