"""Divides a rank's GPU memory between the weights and what vLLM needs beside them."""

from typing import Any

import torch
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

from qpack.format_spec.base.limits import MIB
from qpack.loaders.core.multiplier import float_name
from qpack.loaders.engine.forecast import CONTEXT_BYTES, RESERVE_BYTES, USUAL_CONTEXT
from qpack.loaders.gpu import discovery
from qpack.loaders.gpu.engines import EXACT_TOKENS
from qpack.loaders.models.header import Header
from qpack.loaders.models.read_hparams import read_hparams
from .server_sizes import ServerSizes

_logger = init_logger("vllm.qpack")
# An allowance that no GPU has confirmed: for vLLM's CUDA graphs and attention workspace, and for
# qpack's scratch memory.
_RESERVE_BYTES = RESERVE_BYTES + 768 * MIB
# A decode step of this many sequences still goes through the expert cache.
_FEWEST_SEQUENCES = EXACT_TOKENS


def limit_sequences(args: Any, header: Header) -> None:
    """Lower vLLM's default `max_num_seqs` if its memory would push weights off the GPU."""
    tensor_ranks = args.tensor_parallel_size
    stages = args.pipeline_parallel_size
    usage = UsageContext["OPENAI_API_SERVER" if isinstance(args, AsyncEngineArgs) else "LLM_CLASS"]
    tokens, usual = (by_usage[usage] for by_usage in args.get_batch_defaults(tensor_ranks * stages))
    sizes = ServerSizes(read_hparams(header))
    share = 1 / (tensor_ranks * stages)
    weights = sum(tensor.nbytes for tensor in header.tensors.values()) * share
    total = current_platform.get_device_total_memory() * (args.gpu_memory_utilization or 1)
    room = total - CONTEXT_BYTES - _RESERVE_BYTES - weights
    tokens = args.max_num_batched_tokens or tokens
    sequences = usual

    def needed(sequences: int) -> float:
        cache = sizes.cache_bytes(_context(args.max_model_len), tokens, sequences) * share
        step = sizes.step_bytes(tokens, sequences)
        return float(args.kv_cache_memory_bytes or cache) + step

    while sequences > _FEWEST_SEQUENCES and needed(sequences) > room:
        sequences //= 2
    if sequences < usual:
        args.max_num_seqs = sequences
        _logger.info("Using --max-num-seqs %d, to leave GPU memory for the weights", sequences)


def room_for_quantized(header: Header, model: Any, config: Any, limit: int | None) -> int | None:
    """The `gpu_memory` for this rank's quantized weights. `limit` is the user's, for all weights.

    Call it once the model's other parameters are on the GPU.
    """
    if (gpu := discovery.find_device(config.device_config.device)) is None:
        return None
    dense = sum(parameter.nbytes for parameter in model.parameters())
    if limit is not None:
        return int(max(limit - dense, 0))
    torch.cuda.empty_cache()
    with gpu.active():
        free = gpu.free_bytes()
    sizes = ServerSizes(read_hparams(header), float_name(config.model_config.dtype))
    batch = config.scheduler_config.max_num_batched_tokens, config.scheduler_config.max_num_seqs
    if not (cache := config.cache_config.kv_cache_memory_bytes):
        context = _context(config.model_config.original_max_model_len)
        cache = sizes.cache_bytes(context, *batch) * _share_of_cache(config)
        allowed = config.cache_config.resolved_gpu_memory_utilization
        free = min(free, allowed * current_platform.get_device_total_memory() - dense)
    return int(max(free - cache - sizes.step_bytes(*batch) - _RESERVE_BYTES, 0))


def _context(max_model_len: int | None) -> int:
    return max_model_len if max_model_len and max_model_len > 0 else USUAL_CONTEXT


def _share_of_cache(config: Any) -> float:
    """The part of the KV cache that this rank holds. Ranks that share a head each have a copy."""
    model = config.model_config
    parallel = config.parallel_config
    layers = model.get_num_layers(parallel) / model.get_total_num_hidden_layers()
    heads = (
        1 if model.use_mla else model.get_num_kv_heads(parallel) / model.get_total_num_kv_heads()
    )
    return float(layers * heads)
