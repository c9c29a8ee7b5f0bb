"""What an architecture's record can say. Reading one needs neither torch nor transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from .facts import Rule
from .roles import SIZES, TOP, Role


@dataclass(frozen=True)
class Block:
    """A layer's child `name`, whose `inputs` become one `fused` matrix that leads to `output`.

    Ranks share it by groups of heads, whose queries are the first input, or by any of its width.
    A layer need not have the child, nor the child all the inputs.
    """

    name: str
    inputs: tuple[str, ...]
    fused: str
    output: str
    split: Literal["heads", "width"]
    # The activation of the first input, which then multiplies the second.
    gate: str | None = None


@dataclass(frozen=True)
class Reorder:
    """The converter moved the rows or columns of a layer's `parameter`.

    `order` gives the file's place for each of transformers', or None if this layer's are in place.
    """

    parameter: str
    order: Rule
    axis: Literal["rows", "cols"] = "rows"


@dataclass(frozen=True)
class Architecture:
    """`name` is the file's own, `model_class` transformers', and `models` is for the docs."""

    name: str
    model_class: str
    models: str
    # The configuration: a rule or a constant for each setting, worked out in this order.
    settings: Mapping[str, Any]
    # The tensors of each layer, and the others. Their shapes name settings and `sizes`.
    layer: tuple[Role, ...]
    top: tuple[Role, ...] = TOP
    sizes: Mapping[str, Rule] = field(default_factory=lambda: SIZES)
    layers_path: str = "model.layers"
    # Keys that change the logits, with a rule or a constant for the one value that is followed.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    # In a variant: the tensor that tells its files from the others of this name.
    chosen_by: str | None = None
    # Projections whose rows llama.cpp's converter turned from two rotary halves into pairs.
    interleaved: tuple[str, ...] = ()
    reorders: tuple[Reorder, ...] = ()
    blocks: tuple[Block, ...] = ()
    # The experts' activation, as `qpack.torch.Experts` names it.
    expert_gate: str | None = None
    # Whether it needs what torch's attention kernels lack: a cap on the scores, or sinks.
    eager_attention: bool = False
    # Whether the activations of its published models exceed float16's range.
    overflows_float16: bool = False
    # Whether a layer is just a Llama's, dense or moe, which decodes in fewer launches.
    plain_layers: bool = False
    # Whether it is so but for Granite's multipliers, which only the CPU's fast step applies.
    scaled_layers: bool = False
    # Whether ranks can share it.
    splits: bool = True
    # Whether its log-probabilities under vLLM are tested. The others are refused there by name.
    on_vllm: bool = False

    def __deepcopy__(self, _: object) -> Self:
        """Records never change, so copies of a model share theirs."""
        return self


ATTENTION_BLOCK = Block("self_attn", ("q_proj", "k_proj", "v_proj"), "qkv_proj", "o_proj", "heads")


def mlp_block(name: str = "mlp", gate: str = "silu") -> Block:
    return Block(name, ("gate_proj", "up_proj"), "gate_up_proj", "down_proj", "width", gate)
