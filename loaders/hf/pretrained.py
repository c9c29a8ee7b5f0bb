"""`from_pretrained`, which builds a transformers model whose matrices stay quantized."""

import os
import threading
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers import GenerationConfig, PreTrainedConfig

from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.base.paths import StrPath
from qpack.format_spec.base.sizes import round_up
from qpack.loaders.engine import processors
from qpack.loaders.gpu import discovery
from qpack.loaders.gpu.runtime.device import Device
from qpack.loaders.load import with_cpu_fallback
from qpack.loaders.models.architectures import architecture_of
from qpack.loaders.models.compatibility import transformers_class_of
from qpack.loaders.models.generation_keys import sampling_defaults, suppressed_ids
from qpack.loaders.models.header import Header
from qpack.loaders.models.read_hparams import read_hparams
from qpack.loaders.models.tensor_map import match_tensors
from qpack.loaders.models.unsupported_keys import warn_of_ignored_keys
from qpack.loaders.sources import locate
from qpack.loaders.torch.modules import check_torch_reaches, float_dtype
from qpack.loaders.torch.parallel import checked_group
from .adapters import prepare_for_adapters
from .arguments import answering_transformers_arguments
from .filling import fill, undo_reorders
from .finite_logits import check_logits_in_generate
from .fusion import fuse_layers
from .long_rope_cache import guard_long_rope_cache
from .methods import override_methods
from .parameters import Parameters
from .rotary import rebuild_rotary
from .sharding import Split
from .tokenizer import given_tokenizer, read_tokenizer

# transformers imports its classes lazily, and sets torch's default dtype while it builds a model.
_USING_TRANSFORMERS = threading.Lock()


@answering_transformers_arguments
def from_pretrained(
    path: StrPath,
    device: object = "cuda",
    *,
    dtype: torch.dtype | str | None = None,
    tokenizer: Any = None,
    group: dist.ProcessGroup | None = None,
    source: StrPath | None = None,
    on_mismatch: str = "raw",
    arch: str | None = None,
    threads: int | None = None,
    activations: str = "exact",
    torch_dtype: torch.dtype | str | None = None,
    gpu_memory: int | str | None = None,
    allow_nonfinite: bool = False,
) -> tuple[Any, Any]:
    """Load an artifact or a GGUF on `device`, and return a transformers model and its tokenizer.

    `dtype` is that of the activations: by default float32 on "cpu", and float16 on a GPU, unless
    the architecture is known to overflow it. `tokenizer` is a tokenizer, name or folder to use
    instead of the file's. With a process `group`, each rank loads one tensor-parallel shard.
    `torch_dtype` is transformers' older name for `dtype`.

    `source`, `on_mismatch`, `arch`, `gpu_memory` (for each rank), `allow_nonfinite`, and for the
    CPU `threads` and `activations`, are as in `qpack.load`, whose result is `model.qpack`: print
    its `report`, or `close` it to free the weights.
    """
    if dtype is not None and torch_dtype is not None:
        raise UsageError("torch_dtype= is another name for dtype=, so give only one")
    dtype = torch_dtype if dtype is None else dtype
    opened = OpenedModel(path, source, tokenizer)
    on_gpu = {"on_mismatch": on_mismatch, "arch": arch, "gpu_memory": gpu_memory}
    on_cpu = {"threads": threads, "activations": activations}

    def load_on(device: object) -> Any:
        options = on_gpu | on_cpu
        return opened.load(device, dtype, group, allow_nonfinite=allow_nonfinite, **options)

    # One rank of a group cannot move to the CPU alone.
    model = with_cpu_fallback(load_on, device) if group is None else load_on(device)
    return model, opened.tokenizer


class OpenedModel:
    """A file's configuration and tokenizer, before any weight is read."""

    def __init__(self, path: StrPath, source: StrPath | None, tokenizer: Any) -> None:
        path, self.source = locate(path, source)
        self.header = Header.read(path, self.source)
        config = read_config(self.header)
        self.config = config
        if tokenizer is None:
            self.tokenizer = read_tokenizer(self.header, config)
        else:
            self.tokenizer = given_tokenizer(tokenizer)
        if config.eos_token_id is None:
            config.eos_token_id = self.tokenizer.eos_token_id
        self._sampling = sampling_defaults(self.header)

    def load(
        self,
        device: object,
        dtype: torch.dtype | str | None,
        group: dist.ProcessGroup | None = None,
        **options: object,
    ) -> Any:
        header = self.header
        config = self.config
        model = build_model(header, config, device, dtype, group, source=self.source, **options)
        suppressed = suppressed_ids(header, len(self.tokenizer), config.vocab_size)
        model.generation_config.suppress_tokens = suppressed or None
        model.generation_config.update(**self._sampling)
        return model


def read_config(header: Header) -> PreTrainedConfig:
    hparams = read_hparams(header)
    warn_of_ignored_keys(hparams)
    model_class = transformers_class_of(header)
    with _USING_TRANSFORMERS:
        if not hasattr(transformers, model_class):
            version = transformers.__version__
            header.refuse(
                f"transformers {version} has no {model_class}; upgrade it, or use `qpack.LLM`"
            )
        kind = getattr(transformers, model_class).config_class
    # Some classes require a hidden size divisible by the head count, even when given `head_dim`.
    width = hparams["hidden_size"]
    heads = hparams["num_attention_heads"]
    config: PreTrainedConfig = kind(**hparams.settings | {"hidden_size": round_up(width, heads)})
    config.hidden_size = width
    return config


def build_model(
    header: Header,
    config: PreTrainedConfig,
    device: object,
    dtype: torch.dtype | str | None,
    group: dist.ProcessGroup | None = None,
    **load_options: Any,
) -> Any:
    """Build and fill the model. Whatever can be validated early is, before any weight is read."""
    if device == "auto":
        device = "cuda" if discovery.usable_gpu(check_torch_reaches) else "cpu"
    if gpu := discovery.find_device(device):
        check_torch_reaches(gpu.label)
    if dtype is None or dtype == "auto":
        dtype = default_dtype(header, gpu, load_options.get("arch"))
    architecture = architecture_of(header)
    hparams = read_hparams(header)
    sources = match_tensors(hparams)
    attention = "eager" if architecture.eager_attention else None
    with _USING_TRANSFORMERS, torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            config, dtype=float_dtype(dtype), attn_implementation=attention
        )
    split = None
    if group is not None and checked_group(group).size() > 1:
        split = Split(hparams, sources, group)
    with gpu.beside_captures() if gpu else nullcontext(), ExitStack() as unless_built:
        parameters = Parameters(header, split.sources if split else sources, device, **load_options)
        weights = parameters.loaded
        unless_built.callback(weights.close)
        fill(model, architecture, parameters)
        if "rope_parameters" in hparams.settings:
            rebuild_rotary(model.base_model, header, weights.device)
        if architecture.blocks:
            fuse_layers(model, architecture)
        undo_reorders(model, parameters)
        if split:
            split.apply(model)
        unless_built.pop_all()
    model.qpack = weights
    model.qpack_architecture = architecture
    override_methods(model)
    prepare_for_adapters(model, sources)
    guard_long_rope_cache(model)
    check_logits_in_generate(model)
    # PEFT would take a relative path for a repository's name, and ask the Hub about it.
    model.config.name_or_path = model.name_or_path = _as_explicit_path(header.path)
    _set_padding(model.generation_config)
    return model.eval()


def default_dtype(header: Header, gpu: Device | None, arch: str | None) -> torch.dtype:
    if gpu is None:
        return torch.float32
    return float_dtype(processors.default_dtype(header, discovery.arch_to_plan_for(gpu, arch)))


def _as_explicit_path(path: str) -> str:
    """Unlike an absolute path, ./model.gguf puts no user's name into a saved adapter."""
    return os.path.join(os.curdir, path)


def _set_padding(generation_config: GenerationConfig) -> None:
    """Default the padding token to EOS, as `generate` would, but with no warning on each call."""
    stops = generation_config.eos_token_id
    if generation_config.pad_token_id is None:
        generation_config.pad_token_id = stops[0] if isinstance(stops, list) else stops
