"""Runs models under vLLM's CUDA platform, on the stand-in's second GPU, in a CUDA graph.

`python -m testing.standin tests.loaders.vllm.graph_runs FOLDER` reads its cases from that folder,
and saves there. vLLM's attention and top-k are machine code, so plain torch takes their place.
"""

import json
import sys
import traceback
import types
from pathlib import Path

import torch

from qpack.loaders.core.weight import members_of
from qpack.loaders.torch.modules import Quantized
from testing.standin import machine
from tests.support.inputs import VLLM_PACKAGES

PROMPTS = [list(b"A fox ran"), list(b"The ferry")]
_ENGINE = {
    "quantization": "qpack",
    "max_model_len": -1,
    "attention_backend": "TRITON_ATTN",
    "compilation_config": {"mode": 0, "cudagraph_mode": "NONE", "custom_ops": ["none"]},
    "ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]},
}


class _NoKernels(types.ModuleType):
    """vLLM's compiled operators: layers may look one up as they are built, but never call it."""

    def __getattr__(self, name):
        if "support" in name:
            return lambda *_: False
        if not name.startswith("_") and sys._getframe(1).f_code.co_name == "__init__":
            return None
        raise AttributeError(name)


def _attend(layer, query, key, value, **_):
    query, key, value = (
        one.view(len(one), -1, layer.head_size).transpose(0, 1).float()
        for one in (query, key, value)
    )
    key, value = (one.repeat_interleave(len(query) // len(key), 0) for one in (key, value))
    positions = torch.arange(query.shape[1], device=query.device)
    ages = positions[:, None] - positions
    is_hidden = (ages < 0) | (ages >= (layer.sliding_window or len(ages)))
    scores = (query @ key.mT * layer.impl.scale).masked_fill(is_hidden, -torch.inf)
    return (scores.softmax(-1) @ value).transpose(0, 1).flatten(1).to(layer.dtype)


def _route(router, hidden_states, router_logits, *_, **__):
    weights, ids = router_logits.float().softmax(-1).topk(router.top_k)
    return weights / weights.sum(-1, keepdim=True), ids.int()


def _import_vllm():
    # At the end of the path, so that the stand-in's torch is kept.
    sys.path += map(str, VLLM_PACKAGES)
    for name in ("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch"):
        sys.modules[name] = types.ModuleType(name)
    torch.ops._C = _NoKernels("_C")
    from vllm import platforms

    platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cuda.CudaPlatform"
    type(platforms.current_platform).device_count = classmethod(lambda _: 2)
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
    from vllm.model_executor.models import registry

    from qpack.loaders.vllm.entry import register

    register()
    Attention.forward, FusedTopKRouter._compute_routing = _attend, _route
    registry._run_in_subprocess = lambda function: function()


@torch.inference_mode()
def _replay(model):
    """Each prompt's log-probabilities, from one graph that was captured with other tokens."""
    ids = torch.zeros(len(PROMPTS[0]), dtype=torch.int32, device="cuda")
    positions, stream = torch.arange(len(ids), device="cuda"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        model(ids, positions)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            hidden = model(ids, positions)
        for prompt in PROMPTS:
            ids.copy_(torch.tensor(prompt))
            graph.replay()
            yield model.compute_logits(hidden).float().log_softmax(-1).cpu()


def _run(options, folder):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, parallel_state
    from vllm.engine.arg_utils import EngineArgs
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.model_loader import get_model
    from vllm.model_executor.models.transformers.fuser import get_fusers
    from vllm.usage.usage_lib import UsageContext

    is_loaded = not options.pop("config_only", False)
    config = EngineArgs(**_ENGINE | options).create_engine_config(UsageContext.LLM_CLASS)
    found = {"sequences": config.scheduler_config.max_num_seqs}
    if not is_loaded:
        return found
    # vLLM would keep the sizes of the first model of each class.
    get_fusers.cache_clear()
    with set_current_vllm_config(config), config.kernel_config.ir_op_priority.set_priority():
        init_distributed_environment(1, 0, (folder / "store").as_uri(), 1, "gloo")
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(1, 1)
        model = get_model(vllm_config=config)
        with set_forward_context(None, config):
            found["logprobs"] = torch.stack([*_replay(model)])
    modules = (module for module in model.modules() if isinstance(module, Quantized))
    weights = [weight for module in modules for weight in members_of(module.qpack)]
    return found | {
        "devices": sorted({str(one.device) for one in (*model.parameters(), *model.buffers())}),
        "homes": sorted({weight._selection.placement.home.value for weight in weights}),
        "hit rate": weights[0]._backend.hit_rate(),
        "complaints": list(machine.complaints),
        "uses the first GPU": machine.gpu(0).has_context,
    }


def main(folder):
    _import_vllm()
    torch.cuda.set_device(1)
    results = {}
    for name, options in json.loads((folder / "cases.json").read_text()).items():
        try:
            results[name] = _run(options, folder)
        except Exception:
            results[name] = {"error": traceback.format_exc()}
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
