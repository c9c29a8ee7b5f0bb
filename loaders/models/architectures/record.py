"""`Architecture`, the record that describes a model as data, without torch or transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

from .hparams import Getter
from .tensor_specs import SIZES, TOP, TensorSpec


@dataclass(frozen=True)
class Block:
    """An attention or MLP submodule, `name`, whose `inputs` projections become one `fused` matrix.

    `output` is its output projection. Tensor parallelism splits it by groups of heads, with the
    queries as the first input, or by intermediate width. A layer may lack the submodule, and the
    submodule some of the inputs.
    """

    name: str
    inputs: tuple[str, ...]
    fused: str
    output: str
    split: Literal["heads", "width"]
    # In a gated MLP, the activation of the gate projection, which multiplies the up projection.
    gate: str | None = None


@dataclass(frozen=True)
class Reorder:
    """Says how llama.cpp's converter permuted the rows or columns of a layer's `parameter`.

    `order` gives the GGUF index for each index in transformers, or None if the layer is unpermuted.
    """

    parameter: str
    order: Getter
    axis: Literal["rows", "cols"] = "rows"


@dataclass(frozen=True)
class VllmClass:
    """Says that vLLM runs a model on its own class named `model_class`, not on transformers'.

    `renames` maps a part of a parameter's name to that class's word for it. `settings` has a getter
    or a constant for each setting that it reads and transformers' class does not.
    """

    renames: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Forward:
    """What the engine's forward pass does for an architecture, that no key or tensor tells."""

    # The factor of the attention scores, for a layer.
    attention_scale: Getter = lambda layer: layer["head"] ** -0.5
    # Whether RoPE's pairs are side by side (llama.cpp's NORM), and not half a head apart (NEOX).
    interleaves_rope: bool = False
    # Whether values get an RMSNorm without weights.
    normalizes_values: bool = False
    # Whether embeddings are multiplied by the square root of their width.
    scales_embedding: bool = False
    activation: Literal["silu", "gelu_tanh"] = "silu"
    has_gated_mlp: bool = True
    # Whether a delta net's value heads take the key heads in turn, and not in groups.
    round_robin_value_heads: bool = False
    delta_net_gate: Literal["silu", "sigmoid"] = "silu"


@dataclass(frozen=True)
class Architecture:
    """How to run one GGUF architecture, in qpack's engine and in transformers.

    `name` is its `general.architecture`, `model_class` names transformers' class, and `models`
    lists well-known models for the docs. Without a class, only the engine runs it.
    """

    name: str
    model_class: str | None
    models: str
    # The transformers configuration: a getter or a constant for each setting, evaluated in order.
    settings: Mapping[str, object]
    # The tensors of each layer, and those outside the layers. Shapes name settings and `sizes`.
    layer: tuple[TensorSpec, ...]
    top: tuple[TensorSpec, ...] = TOP
    sizes: Mapping[str, Getter] = field(default_factory=lambda: SIZES)
    forward: Forward = field(default_factory=Forward)
    layers_path: str = "model.layers"
    # GGUF keys that change the logits, each with a getter or constant for its one supported value.
    fixed: Mapping[str, object] = field(default_factory=dict)
    # For a variant: the tensor whose presence selects it over other records of the same `name`.
    chosen_by: str | None = None
    # Projections whose rows llama.cpp's converter interleaved, for RoPE on adjacent pairs.
    interleaved: tuple[str, ...] = ()
    reorders: tuple[Reorder, ...] = ()
    blocks: tuple[Block, ...] = ()
    # The activation of each expert's gate projection, as `qpack.torch.Experts` names it.
    expert_gate: Literal["silu", "gelu_tanh", "swiglu_oai"] | None = None
    # Whether it needs soft-capped attention scores or attention sinks, which torch's SDPA lacks.
    eager_attention: bool = False
    # Whether the activations of its published models exceed float16's range.
    overflows_float16: bool = False
    # If the block after its last may be an MTP layer: its tensors, beside an ordinary layer's.
    mtp: tuple[TensorSpec, ...] = ()
    # Whether it supports tensor parallelism in `from_pretrained`.
    splits: bool = True
    # Whether the vLLM plugin accepts it. The tests then compare its log-probabilities there.
    on_vllm: bool = True
    # Without this it runs on vLLM's Transformers backend, which needs attention in every layer.
    vllm_class: VllmClass | None = None
    # Whether vLLM writes its prompts with OpenAI's Harmony library, not with a chat template.
    uses_harmony: bool = False

    def __deepcopy__(self, _: object) -> Self:
        """Records never change, so copies of a model share theirs."""
        return self


ATTENTION_BLOCK = Block("self_attn", ("q_proj", "k_proj", "v_proj"), "qkv_proj", "o_proj", "heads")


def mlp_block(name: str = "mlp", gate: str = "silu") -> Block:
    return Block(name, ("gate_proj", "up_proj"), "gate_up_proj", "down_proj", "width", gate)
