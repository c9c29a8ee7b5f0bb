"""Finds the size of a step, by recording it with no memory behind its buffers."""

from typing import NamedTuple

from .decoder import Decoder
from .inputs import Inputs
from .processors import StepSettings
from .recorder import Recorder

# Activations may take this share of the weights' size, if that is more than the settings allow.
_ACTIVATION_SHARE = 0.01


class DryRun(NamedTuple):
    inputs: Inputs
    recorder: Recorder

    @property
    def tokens(self) -> int:
        return len(self.inputs.ids)


def largest_step(
    decoder: Decoder, settings: StepSettings, weight_bytes: int, context: int
) -> DryRun:
    budget = max(settings.activation_bytes, _ACTIVATION_SHARE * weight_bytes)
    step = _dry_run(decoder, settings.dtype, settings.most_tokens)
    while step.recorder.peak_bytes > budget and step.tokens > 1:
        step = _dry_run(decoder, settings.dtype, step.tokens // 2)
    return step if step.tokens <= context else _dry_run(decoder, settings.dtype, context)


def _dry_run(decoder: Decoder, dtype: str, tokens: int) -> DryRun:
    step = DryRun(Inputs(tokens, tokens), Recorder(None, dtype))
    decoder.record(step.recorder, step.inputs)
    return step
