"""GPT-2: learned position embeddings, and Q, K and V already fused into one matrix."""

from .hparams import Key, NotNegative, Size
from .record import Architecture, Forward
from .settings import SHAPE, width_per_head
from .tensor_specs import OUTPUT_LAYER, SIZES, TensorSpec, TensorSpecs, biased, matrix


def _layer_norm(tensor: str, module: str) -> TensorSpecs:
    return tuple(
        TensorSpec(f"{tensor}.{end}", f"{module}.{end}", "width") for end in ("weight", "bias")
    )


GPT2 = Architecture(
    "gpt2",
    "GPT2LMHeadModel",
    "GPT-2",
    settings={
        **SHAPE,
        "n_inner": Key("feed_forward_length", Size),
        "layer_norm_epsilon": Key("attention.layer_norm_epsilon", NotNegative),
    },
    layer=(
        *_layer_norm("attn_norm", "ln_1"),
        *_layer_norm("ffn_norm", "ln_2"),
        *biased(
            matrix("attn_qkv", "attn.c_attn", "qkv width"),
            matrix("attn_output", "attn.c_proj", "width width"),
            matrix("ffn_up", "mlp.c_fc", "n_inner width"),
            matrix("ffn_down", "mlp.c_proj", "width n_inner"),
        ),
    ),
    top=(
        matrix("token_embd", "transformer.wte", "vocab_size width", "table"),
        matrix("position_embd", "transformer.wpe", "max_position_embeddings width", "table"),
        *_layer_norm("output_norm", "transformer.ln_f"),
        *OUTPUT_LAYER,
    ),
    sizes={
        **SIZES,
        "kv_heads": lambda hparams: hparams["num_attention_heads"],
        "inner": lambda hparams: hparams["n_inner"],
    },
    forward=Forward(activation="gelu_tanh", has_gated_mlp=False),
    layers_path="transformer.h",
    fixed={"attention.key_length": width_per_head},
    splits=False,
    on_vllm=False,
)
RECORDS = (GPT2,)
