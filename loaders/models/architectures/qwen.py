"""Qwen2 and Qwen3, dense and MoE. Qwen3 has norms for Q and K."""

from dataclasses import replace

from .hparams import Count, Hparams, Key, Size
from .record import ATTENTION_BLOCK, Architecture, mlp_block
from .rope import Rope, RopeParameters, check_sections
from .settings import DENSE, EXPERT_WIDTH, routing
from .tensor_specs import ATTENTION, HEAD_NORMS, SECOND_NORM, TensorSpec, mlp, moe

ROUTING = {**routing("num_experts"), "moe_intermediate_size": EXPERT_WIDTH, "norm_topk_prob": True}
SHARED_WIDTH = {
    "shared_expert_intermediate_size": Key(
        "expert_shared_feed_forward_length", Count, Key("feed_forward_length", Size)
    )
}
MOE_AND_SHARED = (
    *moe(),
    *mlp("mlp.shared_expert", "_shexp", "shared_expert_intermediate_size"),
    # This gate is one number for each token, which scales the shared expert's output.
    TensorSpec("ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight", "width"),
)

QWEN2 = Architecture(
    "qwen2",
    "Qwen2ForCausalLM",
    "Qwen2, Qwen2.5",
    settings=DENSE,
    layer=(*ATTENTION, SECOND_NORM, *mlp()),
    blocks=(ATTENTION_BLOCK, mlp_block()),
)
QWEN2_MOE = replace(
    QWEN2,
    name="qwen2moe",
    model_class="Qwen2MoeForCausalLM",
    models="Qwen2-MoE",
    settings={**DENSE, **ROUTING, **SHARED_WIDTH, "norm_topk_prob": False},
    layer=(*ATTENTION, SECOND_NORM, *MOE_AND_SHARED),
    blocks=(ATTENTION_BLOCK, mlp_block("mlp.shared_expert")),
    expert_gate="silu",
)
QWEN3 = replace(
    QWEN2,
    name="qwen3",
    model_class="Qwen3ForCausalLM",
    models="Qwen3",
    layer=(*QWEN2.layer, *HEAD_NORMS),
)
QWEN3_MOE = replace(
    QWEN3,
    name="qwen3moe",
    model_class="Qwen3MoeForCausalLM",
    models="Qwen3-MoE",
    settings={**DENSE, **ROUTING},
    layer=(*ATTENTION, *HEAD_NORMS, SECOND_NORM, *moe()),
    expert_gate="silu",
)


def _rope_of_text(hparams: Hparams) -> RopeParameters:
    """Qwen3-VL turns by the text's position the few pairs that its interleaved sections leave over.

    llama.cpp leaves them still. They are the slowest, so that shows only in long texts.
    """
    check_sections(hparams, is_interleaved=False)
    return Rope()(hparams)


QWEN3_VL = replace(
    QWEN3,
    name="qwen3vl",
    models="Qwen3-VL, for text",
    settings={**QWEN3.settings, "rope_parameters": _rope_of_text},
)
QWEN3_VL_MOE = replace(
    QWEN3_MOE,
    name="qwen3vlmoe",
    models="Qwen3-VL-MoE, for text",
    settings={**QWEN3_MOE.settings, "rope_parameters": _rope_of_text},
)
RECORDS = (QWEN2, QWEN2_MOE, QWEN3, QWEN3_MOE, QWEN3_VL, QWEN3_VL_MOE)
