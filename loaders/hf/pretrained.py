"""A transformers model whose matrices stay quantized."""

from contextlib import ExitStack, nullcontext
from typing import Any

import torch
import torch.distributed as dist
import transformers

from qpack.format_spec.base.input_file import StrPath
from .. import discovery
from ..model import Model, load
from ..torch.modules import check_torch_reaches, float_dtype
from ..torch.parallel import checked_group
from ..torch.swap import install
from .architectures.record import Positive
from .config import read_settings
from .fusion import fuse_layers, fuse_norms
from .header import Header
from .methods import override_methods
from .sharding import parallelize, plan_shards
from .tensor_names import ROPE_FACTORS, match_tensors
from .tokenizer.build import given_tokenizer, read_tokenizer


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
) -> tuple[Any, Any]:
    """The transformers model and the tokenizer of an artifact or a GGUF, on `device`.

    `dtype` is that of the activations: by default float16 on a GPU, and float32 on "cpu".
    `tokenizer` is a tokenizer, name or folder to use instead of the file's. With a `group`, each
    of its ranks loads a part of the model. The other options are those of `qpack.load`, whose
    result is `model.qpack`: print its `report`, or `close` it to free the weights.
    """
    header = Header.read(path, source)
    config = read_config(header)
    tokenizer = read_tokenizer(header, config) if tokenizer is None else given_tokenizer(tokenizer)
    if config.eos_token_id is None:
        config.eos_token_id = tokenizer.eos_token_id
    options = {"source": source, "on_mismatch": on_mismatch, "arch": arch}
    return build_model(header, config, device, dtype, group, **options), tokenizer


def read_config(header: Header) -> Any:
    settings = read_settings(header)
    return getattr(transformers, header.architecture.model_class).config_class(**settings)


def build_model(
    header: Header,
    config: Any,
    device: object,
    dtype: torch.dtype | str | None,
    group: dist.ProcessGroup | None = None,
    **load_options: Any,
) -> Any:
    """All that can be checked is, before the first weight is read."""
    if device == "auto":
        device = "cuda" if discovery.usable_gpu(check_torch_reaches) else "cpu"
    if gpu := discovery.find_device(device):
        check_torch_reaches(gpu.label)
    if dtype is None or dtype == "auto":
        dtype = torch.float16 if gpu else torch.float32
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=float_dtype(dtype))  # type: ignore[no-untyped-call]
    names = match_tensors(header, model)
    shards = None
    if group is not None and checked_group(group).size() > 1:
        shards = plan_shards(header, config, names, group.rank(), group.size())
    with gpu.beside_captures() if gpu else nullcontext(), ExitStack() as unless_built:
        weights = load(header.path, device, shards=shards, **load_options)
        unless_built.callback(weights.close)
        install(model, {name: weights[tensor] for name, tensor in names.items()})
        if header.architecture.rotary:
            _rebuild_rotary(model, header, weights)
        if header.architecture.blocks:
            fuse_layers(model, header.architecture)
            fuse_norms(model)
        if group is not None and shards:
            parallelize(model, header.architecture, group)
        unless_built.pop_all()
    model.qpack = weights
    override_methods(model)
    model.config.name_or_path = model.name_or_path = header.path
    _set_padding(model.generation_config)
    return model.eval()


def _rebuild_rotary(model: Any, header: Header, weights: Model) -> None:
    """No file holds the frequencies, and those made on the meta device have no values."""
    with torch.device("cpu"):
        rotary = type(model.model.rotary_emb)(model.config)
    rotary.to(weights.device)
    rotary.attention_scaling *= header.own("rope.scaling.attn_factor", Positive, 1.0)
    if ROPE_FACTORS in weights:
        # Llama 3 stretches its slow frequencies, and GGUF stores the outcome as divisors.
        factors = weights[ROPE_FACTORS].dequantize(torch.float32)
        if not (factors > 0).all():
            header.refuse(f"not all of {ROPE_FACTORS!r} are positive")
        rotary.inv_freq = rotary.inv_freq / factors
    model.model.rotary_emb = rotary


def _set_padding(generation_config: Any) -> None:
    """`generate` would choose the same, with a warning at every call."""
    stops = generation_config.eos_token_id
    if generation_config.pad_token_id is None:
        generation_config.pad_token_id = stops[0] if isinstance(stops, list) else stops
