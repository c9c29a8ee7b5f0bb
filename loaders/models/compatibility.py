"""Predicts from a file's header, without torch, whether qpack, transformers and vLLM can run it."""

from typing import NoReturn

from qpack.format_spec.base.errors import DamageError, FormatError, MissingSourceError
from qpack.format_spec.store import Store
from .architectures import architecture_of
from .architectures.hparams import Hparams
from .header import Header, UnsupportedModelError
from .read_hparams import read_hparams
from .tensor_map import bias_of, match_tensors
from .tokenizer.recipe import read_recipe


def can_run(store: Store, in_transformers: bool = False) -> tuple[bool | None, str]:
    """Whether the model runs, and if not, why. None if a weightless artifact's GGUF is missing."""
    try:
        header = Header.of(store, str(store.path))
        hparams = read_hparams(header)
        read_recipe(header, hparams["vocab_size"])
        match_tensors(hparams)
        if in_transformers:
            transformers_class_of(header)
    except UnsupportedModelError as refusal:
        return False, refusal.args[1]
    except MissingSourceError as error:
        return None, str(error)
    except (DamageError, FormatError) as error:
        return False, str(error)
    return True, ""


def transformers_class_of(header: Header) -> str:
    return architecture_of(header).model_class or _refuse_framework(header, "in transformers")


def _refuse_framework(header: Header, where: str) -> NoReturn:
    architecture = architecture_of(header)
    header.refuse(
        f"its architecture, {architecture.name!r} ({architecture.models}), does not run {where}; "
        "use `qpack.LLM`, `qpack generate`, `qpack chat` or `qpack serve --engine builtin`"
    )


def why_not_on_vllm(header: Header, with_tokenizer: bool = True) -> str | None:
    """The reason for which vLLM cannot serve this file, or None if it can."""
    try:
        require_servable(header, with_tokenizer)
    except UnsupportedModelError as refusal:
        return str(refusal.args[1])
    return None


def require_servable(
    header: Header, with_tokenizer: bool = True, ranks: int = 1, stages: int = 1
) -> None:
    """Refuse a file that vLLM cannot run on `ranks` tensor-parallel ranks in each of `stages`."""
    hparams = read_hparams(header)
    architecture = architecture_of(header)
    if not architecture.on_vllm:
        _refuse_framework(header, "on vLLM")
    sources = match_tensors(hparams)
    takes_bias = any(spec.kind == "router" and spec.needs_bias for spec in architecture.layer)
    routers = [name for name, source in sources.items() if source.kind == "router"]
    if not takes_bias and any(bias_of(name) in sources for name in routers):
        header.refuse("its routers have a bias, for which vLLM's have no place")
    if ranks > 1:
        _require_equal_shares(hparams, ranks)
    settings = hparams.settings
    shares_caches = settings.get("num_kv_shared_layers")
    has_layer_embeddings = settings.get("hidden_size_per_layer_input")
    if stages > 1 and (shares_caches or has_layer_embeddings):
        header.refuse(
            "its layers share a KV cache or have embeddings of their own, which vLLM does not pass "
            "between the stages of a pipeline"
        )
    if with_tokenizer:
        read_recipe(header, hparams["vocab_size"])


def _require_equal_shares(hparams: Hparams, ranks: int) -> None:
    advice = "equally; pipeline parallelism has no such rule"
    heads = hparams["num_attention_heads"]
    for kv_heads in sorted({layer["kv_heads"] for layer in hparams.all_layers()}):
        # Ranks can hold copies of a KV head only where vLLM fuses Q, K and V, which needs a V.
        can_copy = ranks % kv_heads == 0 and not hparams.settings.get("attention_k_eq_v")
        if heads % ranks or (kv_heads % ranks and not can_copy):
            hparams.header.refuse(
                f"{ranks} ranks cannot share its {heads} heads and {kv_heads} key and value heads "
                f"{advice}"
            )
    linear_heads = hparams.settings.get("linear_num_key_heads", 0)
    if linear_heads % ranks:
        hparams.header.refuse(
            f"{ranks} ranks cannot share its {linear_heads} linear attention heads {advice}"
        )
