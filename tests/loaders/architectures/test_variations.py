"""What real files do and the tiny ones do not: other keys, other tensors and other layouts."""

from contextlib import nullcontext

import gguf
import numpy as np
import pytest

import qpack
from qpack.hf import from_pretrained
from qpack.loaders.hf.rotary import fixed_context
from testing.products import relative_error
from tests.support.commands import run_json
from tests.support.language_models import logits_of, mean_divergence, paths_of
from tests.support.llama_cpp import Tiny, open_llm
from tests.support.variations import (
    SAME_MODEL,
    YARN,
    layers_with,
)

MXFP4 = gguf.GGMLQuantizationType.MXFP4


def by_transformers(tiny, path):
    return logits_of(from_pretrained(path, "cpu")[0], tiny.ids)[0, -1].numpy()


def by_the_engine(tiny, path):
    with open_llm(path) as llm:
        return llm.logits(tiny.ids[0].tolist())[-1]


@pytest.fixture(params=[by_transformers, by_the_engine], ids=["transformers", "engine"])
def last_logits(request):
    return request.param


def dropping(name):
    return lambda tensors: [tensors.pop(layer + name) for layer in layers_with(tensors, name)]


def adding_biases(*matrices):
    def change(tensors):
        for name in matrices:
            noise = np.random.default_rng(0).normal(0, 1, len(tensors[f"{name}.weight"]))
            tensors[f"{name}.bias"] = noise.astype(np.float32)

    return change


@pytest.mark.parametrize("case", SAME_MODEL)
def test_another_layout_of_the_same_model_has_its_logits(tmp_path, last_logits, case):
    name, keys, change = SAME_MODEL[case]
    tiny = Tiny(name)
    path = tiny.changed(tmp_path, keys, change)
    assert tiny.error(last_logits(tiny, path), "F32") < tiny.tolerance
    assert run_json("inspect", path)["servable"] is True


@pytest.mark.parametrize("name", ["other/glm4_moe", "other/qwen3_5_text", "other/deepseek_v3"])
def test_layers_that_predict_further_tokens_are_not_loaded(tmp_path, name):
    tiny = Tiny(name)
    layers = from_pretrained(tiny.path(), "cpu")[0].config.num_hidden_layers

    def change(tensors):
        for key in [key for key in tensors if key.startswith("blk.1.")]:
            tensors[key.replace("blk.1.", f"blk.{layers}.")] = tensors[key]
        tensors[f"blk.{layers}.nextn.eh_proj.weight"] = np.ones((64, 128), np.float32)

    path = tiny.changed(tmp_path, {"block_count": layers + 1, "nextn_predict_layers": 1}, change)
    model, _ = from_pretrained(path, "cpu")
    assert tiny.error(logits_of(model, tiny.ids)[0, -1], "F32") < tiny.tolerance
    assert not [key for key in model.qpack if key.startswith(f"blk.{layers}.")]
    assert tiny.error(by_the_engine(tiny, path), "F32") < tiny.tolerance


@pytest.mark.parametrize("holds_it", [False, True])
def test_an_mtp_layer_that_is_declared_but_not_counted_costs_no_real_one(
    tmp_path, last_logits, holds_it
):
    tiny = Tiny("other/glm4_moe")
    names = ["blk.2.nextn.eh_proj.weight", "blk.2.attn_norm.weight"] * holds_it
    added = dict.fromkeys(names, np.ones(64, np.float32))
    path = tiny.changed(tmp_path, {"nextn_predict_layers": 1}, lambda found: found.update(added))
    with nullcontext() if holds_it else pytest.warns(qpack.QpackWarning, match="all 2 layers"):
        assert tiny.error(last_logits(tiny, path), "F32") < tiny.tolerance


def test_an_mtp_layer_that_is_counted_may_have_been_removed(tmp_path, last_logits):
    tiny = Tiny("other/glm4_moe")
    path = tiny.changed(tmp_path, {"block_count": 3, "nextn_predict_layers": 1})
    assert tiny.error(last_logits(tiny, path), "F32") < tiny.tolerance


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("other/llama", {"rope.freq_base_swa": 100.0}),
        ("other/llama", {"rope.dimension_sections": [4, 4, 4, 4]}),
        ("other/llama", {"rope.dimension_count_swa": 16}),
        ("qwen3", {"rope.scaling.factor": 2.0, "rope.scaling.yarn_beta_fast": 4.0}),
    ],
)
def test_a_rope_key_of_other_models_is_ignored_as_llama_cpp_does(tmp_path, last_logits, name, keys):
    tiny = Tiny(name)
    path = tiny.changed(tmp_path, keys)
    found = last_logits(tiny, path)
    assert relative_error(found, tiny.ask_llama_cpp(path)) < tiny.tolerance


OTHER_MODEL = {
    "another period of windows": ("gemma3_text", {"attention.sliding_window_pattern": 2}, None),
    "no window": ("gemma3_text", {"attention.sliding_window": None}, None),
    "another base in windows": ("gemma3_text", {"rope.freq_base_swa": 100.0}, None),
    "a scale on two ropes": ("gemma3_text", {"rope.scaling.attn_factor": 1.2}, None),
    "Gemma 2's defaults": (
        "gemma2",
        dict.fromkeys(["attention.sliding_window", "attn_logit_softcapping"]),
        None,
    ),
    "Gemma 4's default cap": ("other/gemma4_text", {"final_logit_softcapping": None}, None),
    "no output scale": ("other/gemma4_text", {}, dropping("layer_output_scale.weight")),
    "no scale for each expert": ("other/gemma4_text", {}, dropping("ffn_down_exps.scale")),
    "Ministral without YaRN": ("other/ministral3", {"rope.scaling.type": "none"}, None),
    "softmax with groups": ("other/deepseek_v3", {"expert_gating_func": 1}, None),
    "no correction": ("other/deepseek_v3", {}, dropping("exp_probs_b.bias")),
    "no log multiplier": ("other/deepseek_v3", {"rope.scaling.yarn_log_multiplier": None}, None),
    "YaRN on part of a head": ("other/qwen3_5_text", YARN, None),
    "biases in one layer": ("mixtral", {}, adding_biases("blk.1.attn_k", "blk.0.attn_output")),
    "one bias in an MLP": ("granite", {}, adding_biases("blk.1.ffn_up")),
}


@pytest.mark.parametrize("case", OTHER_MODEL)
def test_a_change_to_the_model_is_followed_as_llama_cpp_does(tmp_path, last_logits, case):
    name, keys, change = OTHER_MODEL[case]
    tiny = Tiny(name)
    path = tiny.changed(tmp_path, keys, change)
    expected, found = tiny.ask_llama_cpp(path), last_logits(tiny, path)
    assert relative_error(found, expected) < tiny.tolerance < tiny.error(found, "F32")


def test_mxfp4_experts_stay_quantized(tmp_path, gpu):
    def as_mxfp4(finish):
        def change(tensors):
            for name in [name for name in tensors if name.endswith("_exps.weight")]:
                tensors[name] = finish(gguf.quantize(tensors[name], MXFP4))

        return change

    tiny = Tiny("gpt_oss")
    path = tiny.changed(tmp_path / "blocks", change=as_mxfp4(lambda blocks: (blocks, MXFP4)))
    expanded = tiny.changed(tmp_path, change=as_mxfp4(lambda data: gguf.dequantize(data, MXFP4)))
    model, _ = from_pretrained(path, "cpu")
    assert model.model.layers[0].mlp.experts.down.qpack.type == "MXFP4"
    assert paths_of(model) == {"replayed"}
    expected = tiny.ask_llama_cpp(expanded)
    for found in (logits_of(model, tiny.ids)[0, -1].numpy(), by_the_engine(tiny, path)):
        assert relative_error(found, expected) < tiny.tolerance
    on_gpu, ids = from_pretrained(path, "cuda", dtype="float16")[0], tiny.ids[:, :2]
    assert mean_divergence(logits_of(model, ids), logits_of(on_gpu, ids)) < 1e-4
    assert [name for name in gpu.launched if "mxfp4" in name and "routed" in name]


def test_a_context_can_choose_the_long_factors_for_a_short_prompt(tmp_path):
    """llama.cpp runs with a context of 256, and the prompt is shorter than 128."""
    tiny = Tiny("other/phi3")
    path = tiny.changed(tmp_path, {"rope.scaling.original_context_length": 128})
    model, _ = from_pretrained(path, "cpu")
    with fixed_context(model, 256):
        assert tiny.error(logits_of(model, tiny.ids)[0, -1], "F32") < tiny.tolerance
    with fixed_context(model, 128):
        short = logits_of(model, tiny.ids)
    assert tiny.error(short[0, -1], "F32") > 0.01
    assert short.equal(logits_of(model, tiny.ids))
    assert tiny.error(by_the_engine(tiny, path), "F32") < tiny.tolerance
    found = qpack.LLM(path, "cpu", context=128, activations="exact").logits(tiny.ids[0].tolist())
    assert relative_error(found, short[0].numpy()) < tiny.tolerance


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("gemma2", {"rope.freq_base_swa": 500.0}, "rope.freq_base_swa' is not 10000.0"),
        ("gemma2", {"attention.key_length_swa": 64}, "key_length_swa' is not 128"),
        ("gemma3_text", YARN, "'yarn', not linear .*rope.scaling.type"),
        ("gemma4_text", {"attention.shared_kv_layers": 3}, "shared_kv_layers' is 3"),
        ("gemma4_text", {"feed_forward_length": [512, 1024] * 2}, "feed_forward_length' is wrong"),
        ("gemma4_text", {"attention.sliding_window_pattern": [True] * 4}, "last layer that slides"),
        ("gemma4_text", {"rope.dimension_count_swa": 32}, "dimension_count_swa' is not 64"),
        ("phi3", {"rope.scaling.factor": 2.0}, "'linear', not longrope"),
        ("other/ministral3", {"rope.scaling.mscale": 0.5}, "mscale' is a RoPE setting that"),
        ("other/gemma4_text", {"rope.local.freq_base": 100.0}, "freq_base' is a RoPE setting that"),
        ("qwen3", {"rope.of_a_later_release": 1}, "release' is a RoPE setting that"),
        ("mixtral", {"expert_group_count": 2}, "expert_group_count' puts the experts in groups"),
        ("mixtral", {"expert_used_count": 5}, "expert_used_count' is 5, of only 4"),
        ("mixtral", {"expert_used_count": [1, 2]}, "expert_used_count' is wrong: it differs"),
        ("qwen3", {"attention.head_count": [4]}, "1 values for 2 layers"),
        ("qwen3", YARN | {"rope.scaling.yarn_log_multiplier": 1.0}, "yarn_log_multiplier' is set"),
        ("deepseek_v3", {"expert_gating_func": 4}, "expert_gating_func' is 4"),
        ("deepseek_v3", {"expert_group_count": 3}, "expert_group_count' is 3"),
        ("deepseek_v3", {"attention.temperature_scale": 0.5}, "temperature_scale' is not 0"),
        ("deepseek_v3", {"rope.scaling.attn_factor": 0.5}, "attn_factor' is not 1"),
        ("glm4_moe", {"rope.dimension_sections": [8, 8, 8, 8]}, "leaves some pairs unturned"),
        ("qwen3_5_text", {"rope.dimension_sections": [16, 8, 8, 0]}, "leaves some pairs unturned"),
        ("qwen3_5_text", {"rope.section_order": "zyxt"}, "section_order' is not tyxz"),
        ("qwen3_5_text", {"ssm.inner_size": 512}, "ssm.inner_size' is not 256"),
        ("qwen3_5_text", {"nextn_predict_layers": 4}, "only MTP layers"),
        ("lfm2", {"attention.sliding_window": 8}, "sliding_window' is not 0"),
        ("qwen3", {"pooling_type": 1}, "an embedding model .*pooling_type"),
        ("qwen3", {"pooling_type": 4}, "a reranker"),
        ("qwen3", {"/adapter.type": "lora"}, "a LoRA adapter"),
        ("qwen3", {"/general.type": "mmproj"}, "a multimodal projector"),
        ("qwen3", {"/imatrix.chunk_count": 4}, "an importance matrix"),
        ("qwen3", {"/prism.hadamard.version": 2}, "rotated basis.*prism.hadamard.version"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_cannot_be_followed_is_refused_by_name(tmp_path, name, keys, message):
    path = Tiny(name).changed(tmp_path, keys)
    with pytest.raises(qpack.QpackError, match=message) as caught:
        from_pretrained(path, "cpu")
    with pytest.raises(qpack.QpackError, match=message):
        qpack.LLM(path, "cpu")
    assert str(caught.value).endswith(run_json("inspect", path)["why_not_servable"] or "nothing")


@pytest.mark.parametrize(
    "key", ["rope.scaling.yarn_attn_factor", "rope.scaling.yarn_ext_factor", "attention.scale"]
)
def test_arithmetic_that_llama_cpp_ignores_is_ignored_with_a_warning(tmp_path, last_logits, key):
    tiny = Tiny("other/llama")
    with pytest.warns(qpack.QpackWarning, match=f"'llama.{key}' is ignored") as caught:
        found = last_logits(tiny, tiny.changed(tmp_path, {key: 0.5}))
    assert len(caught) == 1 and tiny.error(found, "F32") < tiny.tolerance


def test_barred_tokens_are_never_generated(tmp_path):
    tiny = Tiny("other/llama")
    best = int(by_transformers(tiny, tiny.path("F32")).argmax())
    path = tiny.changed(tmp_path, {"/tokenizer.ggml.suppress_tokens": [best, 9999]})
    model, _ = from_pretrained(path, "cpu")
    assert model.generation_config.suppress_tokens == [best]
    assert model.generate(tiny.ids, max_new_tokens=1)[0, -1] != best
    assert qpack.LLM(path, "cpu").generate(tiny.ids[0].tolist(), 1).tokens != [best]


@pytest.mark.parametrize("name, architecture", [("qwen3", "qwen3vl"), ("qwen3_moe", "qwen3vlmoe")])
def test_qwen3_vl_is_qwen3_on_text(tmp_path, last_logits, name, architecture):
    """These are the published sections, of which llama.cpp leaves two pairs still."""
    tiny = Tiny(name)
    keys = {"rope.dimension_sections": [24, 20, 20, 0], "n_deepstack_layers": 1}
    path = tiny.changed(tmp_path, keys | {"rope.freq_base": 5e6}, architecture=architecture)
    assert relative_error(last_logits(tiny, path), tiny.ask_llama_cpp(path)) < tiny.tolerance
