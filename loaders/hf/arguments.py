"""Answers the arguments of transformers' `from_pretrained` that qpack's does not take."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from qpack.format_spec.base.errors import UsageError

P = ParamSpec("P")
T = TypeVar("T")

_INSTEAD = {
    "use device='cuda', 'cuda:1', 'cpu' or 'auto', and group= for several GPUs": "device_map",
    "use group=, a process group": "tp_plan tp_size device_mesh distributed_config",
    "use gpu_memory=, which keeps the other weights in host memory": (
        "max_memory offload_folder offload_state_dict offload_buffers"
    ),
    "leave it out, since the file is quantized already": (
        "quantization_config load_in_4bit load_in_8bit"
    ),
    "name the file in the first argument, as a path or hf://org/repo/file.gguf": (
        "pretrained_model_name_or_path gguf_file subfolder variant"
    ),
    "name the model as org/repo@REVISION:Q4_K_M": "revision",
    "set HF_TOKEN, or run `hf auth login`": "token use_auth_token",
    "set HF_HUB_CACHE": "cache_dir",
    "set HF_HUB_OFFLINE=1": "local_files_only",
    "set HTTPS_PROXY": "proxies",
    "remove the cached file with `hf cache rm`": "force_download",
    "leave it out, since qpack runs no code from a repository": "trust_remote_code weights_only",
    "leave it out, since each weight is read once, from the file to its device": (
        "low_cpu_mem_usage use_safetensors"
    ),
    "call model.set_attn_implementation() after loading": "attn_implementation",
    "set it on model.config or model.generation_config after loading": (
        "config generation_config use_cache output_attentions output_hidden_states pad_token_id"
    ),
}


def answering_transformers_arguments(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        if advice := [
            f"{name}=: {instead}"
            for instead, names in _INSTEAD.items()
            for name in names.split()
            if name in kwargs
        ]:
            raise UsageError(f"qpack's from_pretrained takes no {'; and no '.join(advice)}")
        return function(*args, **kwargs)

    return checked
