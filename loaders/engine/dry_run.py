"""Finds the size of a step, by recording it with no memory behind its buffers."""

from typing import NamedTuple

from .decoder import Decoder, Inputs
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


def largest_step(decoder: Decoder, settings: StepSettings, weight_bytes: int) -> DryRun:
    budget = max(settings.activation_bytes, _ACTIVATION_SHARE * weight_bytes)
    count = settings.most_tokens
    while True:
        dry_run = DryRun(Inputs(count, count), Recorder(None, settings.dtype))
        decoder.record(dry_run.recorder, dry_run.inputs)
        if dry_run.recorder.peak_bytes <= budget or count == 1:
            return dry_run
        count //= 2
