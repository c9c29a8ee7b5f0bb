"""Qwen4: Qwen3.5's layers in several residual streams, with sparse attention and n-grams."""

from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from qpack.loaders.models.model_config import HyperConnections, IndexerConfig, NgramConfig
from .hparams import Count, Getter, Hparams, Key, LengthOrZero, Size, has, lacks, layer_is
from .qwen import MOE_AND_SHARED
from .qwen_hybrid import MIXERS, QWEN3_5, QWEN3_5_MOE
from .record import Architecture, Forward
from .tensor_specs import (
    EMBEDDING,
    OUTPUT_LAYER,
    TensorSpecs,
    engine_matrix,
    engine_values,
    mlp,
    only,
    optional,
)

_TABLE = "per_layer_token_embd.weight"
_Several = Annotated[int, Meta(ge=2, le=64)]
_Rows = Annotated[int, Meta(ge=1, lt=1 << 31)]


def _leading_values(hparams: Hparams, key: str, kind: object, count: int) -> tuple[int, ...]:
    values = hparams.list_key(key, kind)
    if len(values) < count:
        hparams.refuse(key, f"has {len(values)} values, and needs {count}")
    return tuple(values[:count])


def _ngrams(hparams: Hparams) -> NgramConfig | None:
    layers = hparams.list_key("ple.layers", list[Count], [])
    if not layers:
        return None
    if len(layers) > 1 or layers[0] not in hparams.layers:
        hparams.refuse("ple.layers", f"is {layers}, and must name one of its layers")
    longest = hparams.arch_key("ple.ngram_size", _Several)
    heads = (longest - 1) * hparams.arch_key("ple.heads_per_ngram", Size)
    multiplier = Annotated[int, Meta(ge=0)]
    config = NgramConfig(
        layer=layers[0],
        multipliers=_leading_values(hparams, "ple.layer_multipliers", list[multiplier], longest),
        head_offsets=_leading_values(hparams, "ple.head_offsets", list[LengthOrZero], heads),
        head_rows=_leading_values(hparams, "ple.head_vocab_sizes", list[_Rows], heads),
        end_token=hparams.arch_key("ple.eos_token_id", LengthOrZero),
        taps=hparams.arch_key("ple.conv_kernel", Size),
    )
    spans = zip(config.head_offsets, config.head_rows, strict=True)
    needed = max(offset + rows for offset, rows in spans)
    if _table_rows(hparams) < needed:
        hparams.header.refuse(f"its n-grams need {needed:,} rows of {_TABLE!r}, which it lacks")
    return config


def _table_rows(hparams: Hparams) -> int:
    """The converter pads the table."""
    table = hparams.header.tensors.get(_TABLE)
    return 0 if table is None else table.rows


def _indexers(hparams: Hparams) -> list[IndexerConfig | None]:
    """One for each layer, and last that of the MTP layer, which may be in another file."""
    key = "attention.compress_ratios"
    ratios = hparams.per_layer(key, Count, 0)
    if not any(ratios):
        return [None] * (len(ratios) + 1)
    ratio = hparams.common_value(key, [ratio for ratio in ratios if ratio])
    budget = hparams.arch_key("attention.indexer.top_k", Size)
    if budget % ratio:
        hparams.refuse(key, f"has {ratio}, which does not divide the indexer's budget of {budget}")
    size = hparams["index_head"]
    if 2 * hparams["pairs"] > size:
        hparams.refuse("attention.indexer.key_length", f"is {size}, less than what RoPE rotates")
    indexer = IndexerConfig(head_size=size, block_tokens=ratio, kept_blocks=budget // ratio)
    of_layers = [indexer if ratio else None for ratio in ratios]
    return [*of_layers, indexer]


def _residuals(hparams: Hparams) -> HyperConnections:
    return HyperConnections(hparams["streams"], _ngrams(hparams))


def _has_ngrams(hparams: Hparams) -> bool:
    """Whether the model has them, or for a layer, whether they join there."""
    ngrams = hparams["residuals"].ngrams
    return ngrams is not None and hparams.layer in (None, ngrams.layer)


def _stream_norm(name: str) -> TensorSpecs:
    """llama.cpp takes these flat, as its converter writes them, or with a row for each stream."""

    def is_flat(hparams: Hparams) -> bool:
        tensor = hparams.header.tensors.get(hparams.full_name(f"{name}.weight"))
        return tensor is None or len(tensor.shape) == 1

    return (
        *only(is_flat, engine_values(name, "all_streams")),
        *only(lambda hparams: not is_flat(hparams), engine_values(name, "streams width")),
    )


def _final_connection(name: str) -> TensorSpecs:
    return (
        *_stream_norm(f"{name}_norm"),
        engine_matrix(f"{name}_down", "rank all_streams"),
        engine_matrix(f"{name}_up", "all_streams rank"),
    )


def _connection(name: str) -> TensorSpecs:
    merged = f"{name}_down_inject"
    return (
        *_stream_norm(f"{name}_norm"),
        *only(has(f"{merged}.weight"), engine_matrix(merged, "rank_and_streams all_streams")),
        *only(
            lacks(f"{merged}.weight"),
            engine_matrix(f"{name}_down", "rank all_streams"),
            engine_matrix(f"{name}_inject", "streams all_streams"),
        ),
        engine_matrix(f"{name}_up", "all_streams rank"),
    )


_SETTINGS = {"residuals": _residuals, "indexers": _indexers}
_SIZES: dict[str, Getter] = {
    **QWEN3_5.sizes,
    "streams": Key("hyper_connection.count", _Several),
    "all_streams": lambda hparams: hparams["streams"] * hparams["width"],
    "rank": Key("hyper_connection.low_rank", Size),
    "rank_and_streams": lambda hparams: hparams["rank"] + hparams["streams"],
    "index_head": Key("attention.indexer.key_length", Size),
    "index_heads": Key("attention.indexer.head_count", Size),
    "index_queries": lambda hparams: hparams["index_heads"] * hparams["index_head"],
    "table_rows": _table_rows,
    "table_cols": Key("embedding_length_per_layer_input", Size),
    "ngram_heads": lambda hparams: len(hparams["residuals"].ngrams.head_rows),
    "ngram_width": lambda hparams: hparams["ngram_heads"] * hparams["table_cols"],
    "ngram_taps": lambda hparams: hparams["residuals"].ngrams.taps,
    "scalar": lambda hparams: 1,
}
_BESIDE_FEED_FORWARD = (
    *_connection("hc_attn"),
    *MIXERS,
    *only(
        layer_is("full_attention"),
        engine_matrix("indexer.q_proj", "index_queries width"),
        engine_matrix("indexer.k_proj", "index_head width"),
        engine_values("indexer.q_norm", "index_head"),
        engine_values("indexer.k_norm", "index_head"),
    ),
    *only(
        _has_ngrams,
        engine_matrix("ple_key", "all_streams ngram_width"),
        engine_matrix("ple_value", "width ngram_width"),
        *_stream_norm("ple_norm_key"),
        *_stream_norm("ple_norm_query"),
        *_stream_norm("ple_norm_conv"),
        engine_values("ple_conv1d", "all_streams ngram_taps"),
    ),
    *_connection("hc_ffn"),
)

QWEN4 = Architecture(
    "qwen4exp",
    None,
    "Qwen3.8-Flash-Next, Qwen4-MoE",
    settings={**QWEN3_5_MOE.settings, **_SETTINGS},
    layer=(*_BESIDE_FEED_FORWARD, *MOE_AND_SHARED),
    top=(
        EMBEDDING,
        *_final_connection("output_hc"),
        *OUTPUT_LAYER,
        *only(
            _has_ngrams,
            replace(engine_values("per_layer_token_embd", "table_rows table_cols"), kind="table"),
            optional(engine_values("per_layer_token_embd", "scalar", suffix="scale")),
        ),
    ),
    sizes=_SIZES,
    forward=Forward(round_robin_value_heads=True, delta_net_gate="sigmoid"),
    fixed=QWEN3_5.fixed,
    expert_gate="silu",
    mtp=(
        engine_values("nextn.enorm", "width"),
        *_stream_norm("nextn.hnorm"),
        engine_matrix("nextn.eh_proj", "width two_widths"),
        *_final_connection("nextn.hc_head"),
    ),
    splits=False,
    on_vllm=False,
)
QWEN4_DENSE = replace(
    QWEN4,
    models="Qwen4",
    chosen_by="blk.0.ffn_down.weight",
    settings={**QWEN3_5.settings, **_SETTINGS},
    layer=(*_BESIDE_FEED_FORWARD, *mlp()),
    expert_gate=None,
)
RECORDS = (QWEN4, QWEN4_DENSE)
