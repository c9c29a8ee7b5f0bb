"""Keeps vLLM from generating a token that a file suppresses, or any token from NaN logits."""

import logging
import os
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from qpack.loaders.models.generation_keys import suppressed_ids
from qpack.loaders.models.header import Header

_logger = init_logger("vllm.qpack")
# vLLM warns of any scheduler that is not its own, in case it lacks the asynchronous mode.
logging.getLogger("vllm.config.scheduler").addFilter(
    lambda record: __name__ not in record.getMessage()
)


def guard_logits(model: Any, header: Header, model_config: Any, device: torch.device) -> None:
    """Mask the model's final logits. Before any soft cap, minus infinity would become finite."""
    rows = model_config.get_vocab_size()
    tokenizer = cached_tokenizer_from_config(model_config)
    # Not the tokenizer's length, which counts a token that a file has twice only once.
    tokens = rows if tokenizer is None else max(tokenizer.get_vocab().values()) + 1
    barred = suppressed_ids(header, tokens, rows)
    ids = torch.tensor(barred, device=device) if barred else None
    model.compute_logits = partial(_guarded, model.compute_logits, ids)


def _guarded(compute: Any, barred: Tensor | None, *args: Any, **options: Any) -> Tensor | None:
    logits: Tensor | None = compute(*args, **options)
    if logits is None:
        return None
    # An overflow is as wrong as a NaN, but vLLM counts only those.
    logits.nan_to_num_(nan=torch.nan, posinf=torch.nan, neginf=-torch.inf)
    return logits if barred is None else logits.index_fill_(-1, barred, -torch.inf)


def fail_requests_with_nan(args: Any) -> None:
    """Change vLLM's EngineArgs so that NaN logits end their request, alone, with an error."""
    os.environ.setdefault("VLLM_COMPUTE_NANS_IN_LOGITS", "1")
    args.scheduler_cls = args.scheduler_cls or f"{__name__}.{create_scheduler.__name__}"


def create_scheduler(vllm_config: Any, **options: Any) -> Any:
    is_async = vllm_config.scheduler_config.async_scheduling
    return (_AsyncScheduler if is_async else _Scheduler)(vllm_config=vllm_config, **options)


class _Scheduler(Scheduler):
    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        self._nans = model_runner_output.num_nans_in_logits or {}
        return super().update_from_output(scheduler_output, model_runner_output)

    def _update_request_with_output(self, request: Any, *args: Any, **options: Any) -> Any:
        if not self._nans.get(request.request_id):
            return super()._update_request_with_output(request, *args, **options)
        _logger.error(
            "Request %s failed, since its logits are not finite. The file may be damaged, or the "
            "activations may need a wider --dtype.",
            request.request_id,
        )
        request.status = RequestStatus.FINISHED_ERROR
        request.resumable = False
        return [], True


class _AsyncScheduler(_Scheduler, AsyncScheduler):
    pass
