"""Makes a PEFT adapter compute what it does on transformers' own model, or refuses it by name.

PEFT has no hooks, and assumes that a module holds its weights. So torch's hook for the registration
of submodules watches PEFT wrap qpack's modules.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel

from qpack.format_spec.base.errors import QpackError
from qpack.loaders.models.tensor_map import Source
from qpack.loaders.torch.modules import Embedding, NoValues, Quantized
from qpack.loaders.torch.overrides import override
from .dense_copies import DenseCopies, dense_copy, is_stored_otherwise
from .placeholders import Placeholders, ZeroLinear
from .projections import Projection

# The methods of `peft.tuners` that need nothing of the `weight` of a layer that they wrap.
_METHODS = (
    *("adalora", "beft", "boft", "c3a", "fourierft", "ia3", "lily", "lora", "miss", "oft", "road"),
    *("vera", "waveft"),
)
# GPT-2's layers are transformers' Conv1D, whose weight is transposed.
_CONV1D = ("c_attn", "c_fc", "c_proj")
_MATRICES = (Quantized, Projection, ZeroLinear)
_INITS_FROM_WEIGHTS = ("pissa", "olora", "corda", "loftq", "lora_ga", "mica", "orthogonal")


def prepare_for_adapters(model: PreTrainedModel, sources: Mapping[str, Source]) -> None:
    for name, source in sources.items():
        path = name.rpartition(".")[0]
        if source.kind == "norm" and source.change == "plus_one":
            vars(model.get_submodule(path))["qpack_holds_one_more"] = True
        elif source.kind == "table":
            table = model.get_submodule(path)
            if hasattr(table, "scale"):
                table.embed_scale = table.scale
        elif source.kind == "matrix" and path.rpartition(".")[2] in _CONV1D:
            vars(model.get_submodule(path))["qpack_is_transposed"] = True
    override(model, "get_submodule", _get_submodule)
    model.register_load_state_dict_pre_hook(_before_loading)  # type: ignore[no-untyped-call]


def _get_submodule(model: PreTrainedModel, target: str) -> nn.Module:
    """Prompt tuning looks for the embedding under BERT's name, or else among the parameters."""
    if target == "embeddings.word_embeddings":
        return model.get_input_embeddings()
    return type(model).get_submodule(model, target)


def _on_registration(parent: nn.Module, name: str, child: nn.Module) -> nn.Module | None:
    """Returns a module to register in place of `child`, or None."""
    if type(parent).__module__.startswith("peft."):
        is_layer = type(parent).__module__.endswith(".layer") and name in ("base_layer", "model")
        if is_layer and is_stored_otherwise(child):
            _prepare_layer(parent, child)
        elif name == "modules_to_save" and is_stored_otherwise(parent):
            return DenseCopies()
        elif hasattr(child, "qpack_architecture") and hasattr(type(parent), "inject_adapter"):
            override(parent, "inject_adapter", _inject_adapter)
    elif type(child).__module__.startswith("peft.") and _repeats_a_projection(parent, child):
        return child.get_submodule("base_layer")
    return None


def _inject_adapter(
    tuner: Any, /, model: PreTrainedModel, adapter_name: str, *args: object, **options: object
) -> None:
    """Add an adapter, and refuse to train one that PEFT would train otherwise than it was asked."""
    type(tuner).inject_adapter(tuner, model, adapter_name, *args, **options)
    config = tuner.peft_config[adapter_name]
    if config.inference_mode:
        return
    if getattr(config, "ensure_weight_tying", False) and model.config.tie_word_embeddings:
        head = model.get_output_embeddings()  # type: ignore[no-untyped-call]
        ends = (model.get_input_embeddings(), head)
        if any(type(module).__module__.startswith("peft.") for module in ends):
            raise QpackError("PEFT cannot tie quantized weights; leave out ensure_weight_tying")
    if getattr(config, "bias", "none").endswith("_only"):
        adapted = (module._modules.get("base_layer") for module in model.modules())
        if any(isinstance(base, Projection) and base.bias is not None for base in adapted):
            raise QpackError(
                f"bias={config.bias!r} cannot train one projection's part of a fused bias; "
                "use bias='all' or 'none'"
            )


def _prepare_layer(layer: nn.Module, base: nn.Module) -> None:
    method = type(layer).__module__.removeprefix("peft.tuners.").partition(".")[0]
    if method not in _METHODS:
        _refuse(f"PEFT's {method}")
    if isinstance(base, Embedding):
        base.weight = base.weight.as_subclass(NoValues)
    if isinstance(base, _MATRICES) and not isinstance(base, Placeholders):
        vars(layer)["merge"] = _refuse_to_merge
    if method == "lora":
        for init in _INITS_FROM_WEIGHTS:
            setattr(layer, f"{init}_init", partial(_refuse, f"init_lora_weights={init!r}"))


def _refuse(what: str, *_: object, **__: object) -> NoReturn:
    raise QpackError(f"{what} does not work on quantized weights; use a plain LoRA")


def _refuse_to_merge(*_: object, **__: object) -> NoReturn:
    raise QpackError("a quantized weight cannot be changed, so keep the adapter unmerged")


def _repeats_a_projection(parent: nn.Module, layer: nn.Module) -> bool:
    """Whether `layer` wraps a fused Linear, one of whose Projections has the same adapter.

    A pattern such as ".*v_proj" also matches qkv_proj, which transformers' own model lacks.
    """
    fused = layer._modules.get("base_layer")
    for sibling in parent.children():
        inner = sibling._modules.get("base_layer")
        is_slice = isinstance(inner, Projection) and inner._fused[0] is fused
        if is_slice and _adapters_of(sibling) & _adapters_of(layer):
            return True
    return False


def _adapters_of(layer: Any) -> set[str]:
    return {adapter for name in layer.adapter_layer_names for adapter in getattr(layer, name)}


def _before_loading(
    model: PreTrainedModel, values: dict[str, torch.Tensor], prefix: str, *_: object
) -> None:
    """Deal with the tensors of an adapter's file that `load_state_dict` would silently skip."""
    if not hasattr(model, "peft_config"):
        return
    for key in [key for key in values if key.startswith(prefix)]:
        path = ""
        module: nn.Module = model
        parts = key.removeprefix(prefix).split(".")
        while (child := module._modules.get(parts[0])) is not None:
            module = child
            path = f"{path}.{parts.pop(0)}".lstrip(".")
        if not isinstance(module, _MATRICES):
            continue
        if parts == ["weight"] and not isinstance(module, Placeholders):
            if not _takes_matrix(model, path, module, values[key]):
                del values[key]
        elif len(parts) > 1 and not hasattr(module, parts[0]):
            raise QpackError(
                f"the adapter has tensors for {path}, which is not adapted here: qpack supports "
                "neither ensure_weight_tying nor adapting a fused module beside its projections"
            )


def _takes_matrix(
    model: PreTrainedModel, path: str, module: nn.Module, values: torch.Tensor
) -> bool:
    """Make the module dense if `values`, such as an embedding that was trained, are not its own."""
    dense = dense_copy(module, model.dtype, path)
    if dense.weight.shape != values.shape:
        raise QpackError(
            f"the adapter's {path} has shape {tuple(values.shape)}, not "
            f"{tuple(dense.weight.shape)}, and a quantized model cannot be resized"
        )
    differs = not torch.equal(dense.weight, values.to(dense.weight))
    if differs:
        model.set_submodule(path, dense)
    return differs


register_module_module_registration_hook(_on_registration)  # type: ignore[arg-type]
