"""Makes an engine in the caller's own process stop at each of the file's stop tokens."""

from typing import Any

from vllm.sampling_params import SamplingParams

_update_from_generation_config = SamplingParams.update_from_generation_config


def heed_every_stop_token() -> None:
    SamplingParams.update_from_generation_config = _update_with_stop_set


def _update_with_stop_set(params: Any, *args: Any, **options: Any) -> None:
    """The scheduler reads a set that vLLM rebuilds only when a request passes between processes."""
    _update_from_generation_config(params, *args, **options)
    params._stop_token_ids_set = frozenset(params.stop_token_ids)
