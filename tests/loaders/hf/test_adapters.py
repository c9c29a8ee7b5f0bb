"""PEFT's adapters pass between transformers' own model and qpack's; and the page's other tools."""

import copy
import json
import shutil
from functools import partialmethod

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qpack
from qpack.hf import Generator, from_pretrained
from qpack.loaders.torch.modules import Linear
from tests.support.docs import examples
from tests.support.hub import local_hub
from tests.support.language_models import FIXTURE, IDS, greedy, logits_of, write_model
from tests.support.tiny_architectures import tiny_file

BIASED = {"attention_bias": True, "mlp_bias": True}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))


def adapt(model, targets, **options):
    return trained(model, peft.LoraConfig(target_modules=targets, **options))


def trained(model, config):
    """With every trainable value changed, as by training."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, config)
    for values in adapted.parameters():
        if values.requires_grad:
            values.detach().add_(torch.randn_like(values), alpha=0.05)
    return adapted.eval()


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("made_on", ["transformers", "qpack"])
@pytest.mark.parametrize(
    "name, settings, targets, bias",
    [
        ("llama", {}, None, "none"),
        ("llama", {}, "all-linear", "none"),
        ("llama", BIASED, ["k_proj", "up_proj"], "all"),
        ("qwen2", {}, ["q_proj", "v_proj"], "none"),
        ("qwen3", {}, "all-linear", "none"),
    ],
)
def test_an_adapter_gives_the_same_logits_on_the_other_model(
    tmp_path, name, settings, targets, bias, made_on
):
    written = write_model(tmp_path, name, **settings)
    models = [written.reference, from_pretrained(written.path, "cpu")[0]]
    maker, taker = models[::-1] if made_on == "qpack" else models
    plain, adapted = logits_of(maker), adapt(maker, targets, bias=bias)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert (logits_of(adapted) - plain).abs().max() > 0.1
    loaded = peft.PeftModel.from_pretrained(taker, tmp_path / "adapter")
    assert_near(logits_of(loaded), logits_of(adapted))


SOME = {"target_modules": ["q_proj", "up_proj", "down_proj"]}
VIRTUAL = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
KINDS = {
    "pattern": peft.LoraConfig(target_modules=r".*(q|v|up)_proj"),
    "fused and not": peft.LoraConfig(target_modules=["k_proj", "qkv_proj"]),
    "embedding": peft.LoraConfig(target_modules=["embed_tokens", "lm_head"]),
    "saved ends": peft.LoraConfig(modules_to_save=["embed_tokens", "lm_head", "norm"]),
    "saved inside": peft.LoraConfig(modules_to_save=["k_proj", "up_proj", "o_proj"]),
    "saved norms": peft.LoraConfig(target_modules=["o_proj"], modules_to_save=["input_layernorm"]),
    "prompt": peft.PromptTuningConfig(**VIRTUAL),
    "prefix": peft.PrefixTuningConfig(**VIRTUAL),
    "ia3": peft.IA3Config(**SOME, feedforward_modules=["down_proj"]),
    "oft": peft.OFTConfig(**SOME),
}


def assert_passes_between(maker, taker, config, folder):
    plain, adapted = logits_of(maker), trained(maker, copy.deepcopy(config))
    adapted.save_pretrained(folder, save_embedding_layers=False)
    expected = logits_of(adapted)
    assert (expected[:, -IDS.shape[1] :] - plain).abs().max() > 0.01
    assert_near(logits_of(loaded := peft.PeftModel.from_pretrained(taker, folder)), expected)
    with loaded.disable_adapter():
        assert_near(logits_of(loaded), plain)
    return adapted, loaded


@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_adapter_pass_both_ways(tmp_path, kind):
    written = write_model(tmp_path, num_hidden_layers=1, **BIASED)
    ours, tokenizer = from_pretrained(written.path, "cpu")
    assert_passes_between(ours, copy.deepcopy(written.reference), KINDS[kind], tmp_path)
    ours = from_pretrained(written.path, "cpu")[0]
    theirs, ours = assert_passes_between(written.reference, ours, KINDS[kind], tmp_path)
    if KINDS[kind].is_prompt_learning:
        with pytest.raises(qpack.QpackError, match="virtual tokens"):
            Generator(ours, tokenizer)
    else:
        list(reply := Generator(ours, tokenizer).stream("abc", 4))
        assert reply.tokens == greedy(theirs, tokenizer.encode("abc"), 4)


@pytest.mark.parametrize("kind", ["embedding", "saved ends"])
def test_gemmas_scaled_embedding_and_shifted_norms_take_adapters(tmp_path, kind):
    assert_passes_between(*same_weights("gemma2"), KINDS[kind], tmp_path)


def test_embeddings_that_an_adapter_saved_are_loaded_or_refused(tmp_path):
    written = write_model(tmp_path, num_hidden_layers=1)
    adapted = adapt(written.reference, ["embed_tokens", "lm_head"])
    written.reference.lm_head.weight.detach()[5] = 1
    adapted.save_pretrained(tmp_path, save_embedding_layers=True)
    model = from_pretrained(written.path, "cpu")[0]
    assert_near(logits_of(peft.PeftModel.from_pretrained(model, tmp_path)), logits_of(adapted))
    assert isinstance(model.model.embed_tokens.base_layer, qpack.torch.Embedding)
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    for key, message in {
        "lm_head.base_layer.weight": r"lm_head.base_layer has shape \(300, 128\)",
        "model.layers.0.mlp.gate_up_proj.lora_A.weight": "tensors for .*gate_up_proj",
    }.items():
        save_file(tensors | {f"base_model.model.{key}": torch.zeros(300, 128)}, file)
        with pytest.raises(qpack.QpackError, match=message):
            peft.PeftModel.from_pretrained(from_pretrained(written.path, "cpu")[0], tmp_path)


@pytest.mark.parametrize(
    "config, name",
    [
        (peft.LoraConfig(use_dora=True), "DoRA"),
        (peft.LoraConfig(use_dora=True, target_modules=["embed_tokens"]), "DoRA"),
        (peft.LoraConfig(init_lora_weights="pissa"), "pissa"),
        (peft.LoraConfig(trainable_token_indices=[3]), "trainable_tokens"),
        (peft.LoraConfig(modules_to_save=["mlp"]), "LlamaMLP in modules_to_save"),
        (peft.LoHaConfig(**SOME), "loha"),
        (peft.RandLoraConfig(**SOME), "randlora"),
        (peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1), "adaption_prompt"),
    ],
)
def test_what_cannot_work_is_refused_by_name(config, name):
    with pytest.raises(qpack.QpackError, match=name):
        peft.get_peft_model(from_pretrained(FIXTURE, "cpu")[0], config)


@pytest.mark.parametrize(
    ("options", "target", "cause"),
    [
        ({"bias": "lora_only"}, "q_proj", "bias='lora_only' cannot train"),
        ({"ensure_weight_tying": True}, "embed_tokens", "leave out ensure_weight_tying"),
    ],
)
def test_what_would_go_untrained_is_refused(tmp_path, options, target, cause):
    path = write_model(tmp_path, num_hidden_layers=1, tie_word_embeddings=True, **BIASED).path
    with pytest.raises(qpack.QpackError, match=cause):
        adapt(from_pretrained(path, "cpu")[0], [target], **options)
    adapt(from_pretrained(path, "cpu")[0], ["o_proj"], **options)


def test_a_saved_module_starts_with_its_second_scale(tmp_path):
    half = torch.full((1,), 0.5).numpy()
    path = write_model(tmp_path, tensors={"output.scale": half, "blk.0.attn_k.scale": half}).path
    plain = logits_of(model := from_pretrained(path, "cpu")[0])
    config = peft.LoraConfig(modules_to_save=["lm_head", "k_proj"])
    assert_near(logits_of(peft.get_peft_model(model, config)), plain)


def test_gpt2s_transposed_layers_are_not_saved_whole(tmp_path):
    model = from_pretrained(write_model(tmp_path, "gpt2", n_layer=1).path, "cpu")[0]
    with pytest.raises(qpack.QpackError, match="in modules_to_save"):
        adapt(model, ["c_attn"], modules_to_save=["c_proj"])


def test_all_linear_trains_what_it_does_in_transformers(tmp_path):
    def gradients(model):
        adapted = adapt(model, "all-linear")
        adapted(IDS, labels=IDS).loss.backward()
        return {name: one.grad for name, one in adapted.named_parameters() if one.requires_grad}

    written = write_model(tmp_path)
    assert_near(gradients(from_pretrained(written.path, "cpu")[0]), gradients(written.reference))


def test_an_adapter_on_the_fused_modules_keeps_the_files_order_of_rows(tmp_path):
    """As release 13a9d9f saved them. The reference has each merged into its parts."""
    written, tensors = write_model(tmp_path), {}
    parts = {"self_attn.qkv_proj": ["q", "k", "v"], "mlp.gate_up_proj": ["gate", "up"]}
    torch.manual_seed(0)
    for index, layer in enumerate(written.reference.model.layers):
        for fused, names in parts.items():
            parent = getattr(layer, fused.partition(".")[0])
            weights = [getattr(parent, f"{name}_proj").weight.detach() for name in names]
            sizes = [len(weight) for weight in weights]
            down, up = 0.1 * torch.randn(8, 128), 0.1 * torch.randn(sum(sizes), 8)
            prefix = f"base_model.model.model.layers.{index}.{fused}"
            tensors |= {f"{prefix}.lora_A.weight": down, f"{prefix}.lora_B.weight": up}
            for name, weight, change in zip(names, weights, (up @ down).split(sizes), strict=True):
                if name in ("q", "k"):
                    change = change.view(-1, 16, 2, 128).transpose(1, 2).reshape(-1, 128)
                weight += change
    peft.LoraConfig(target_modules=["qkv_proj", "gate_up_proj"]).save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    model = peft.PeftModel.from_pretrained(from_pretrained(written.path, "cpu")[0], tmp_path)
    assert_near(logits_of(model), logits_of(written.reference))


def test_adapters_add_no_quantized_product(monkeypatch):
    model = adapt(from_pretrained(FIXTURE, "cpu")[0], "all-linear")
    products, multiply = [], Linear._multiply
    monkeypatch.setattr(Linear, "_multiply", lambda *args: products.append(1) or multiply(*args))
    logits_of(model)
    assert len(products) == 2 * 4 + 1


def test_a_projection_takes_an_input_of_its_own(tmp_path):
    written, x = write_model(tmp_path, **BIASED), torch.randn(3, 128)
    model, name = from_pretrained(written.path, "cpu")[0], "model.layers.1.self_attn."
    own, theirs = (one.get_submodule(f"{name}k_proj") for one in (model, written.reference))
    assert_near([own(x), own.bias], [theirs(x), theirs.bias])
    listed = dict(model.named_modules())[f"{name}qkv_proj"]
    assert torch.equal(listed(x), model.get_submodule(f"{name}qkv_proj")(x))


OTHERS = [
    "phi3", "gemma4_text", "gpt_oss", "lfm2", "qwen3_5_text", "qwen2_moe", "granitemoe", "glm4_moe",
    "qwen3_next", "qwen3_5_moe_text",
]  # fmt: skip


def twin_and_model(name):
    """transformers' own model, with other weights."""
    model, _ = from_pretrained(tiny_file(name), "cpu")
    return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(model.config)), model


@pytest.mark.parametrize("name", OTHERS)
def test_all_linear_means_the_same_in_other_architectures(name):
    theirs, ours = (
        {
            key: one.shape
            for key, one in adapt(model, "all-linear").named_parameters()
            if "lora" in key
        }
        for model in twin_and_model(name)
    )
    assert theirs == ours


def same_weights(name):
    """The twin gets each matrix as what the model makes of the identity."""
    twin, model = twin_and_model(name)

    def matrix(module, *ids):
        eye = torch.eye(module.in_features)
        return (module(eye, *ids) - module(0 * eye, *ids)).movedim(0, -1)

    def stack(module):
        return matrix(module, torch.arange(module.qpack.shape[0]).expand(module.in_features, -1))

    values = model.state_dict()
    for path, theirs in twin.named_modules():
        if path.endswith("kv_b_proj"):
            owner = model.get_submodule(path.rpartition(".")[0])
            halves = stack(owner.k_b_proj).mT, stack(owner.v_b_proj)
            values[f"{path}.weight"] = torch.cat(halves, 1).flatten(0, 1)
        elif isinstance(theirs, torch.nn.Linear):
            values[f"{path}.weight"] = matrix(model.get_submodule(path))
        elif path.endswith(".experts"):
            for part in ("gate_up", "down"):
                ours = model.get_submodule(f"{path}.{part}")
                rows = torch.arange(ours.out_features)
                if part == "gate_up" and name == "gpt_oss":
                    rows = rows.view(2, -1).T.flatten()
                held = stack(ours)[:, rows]
                values[f"{path}.{part}_proj"] = held.mT if name == "gpt_oss" else held
                if ours.bias is not None:
                    values[f"{path}.{part}_proj_bias"] = ours.bias[:, rows]
        elif name == "gemma2" and path.endswith("norm"):
            values[f"{path}.weight"] = values[f"{path}.weight"] - 1
        elif hasattr(theirs, "weight") and f"{path}.weight" not in values:
            values[f"{path}.weight"] = model.get_submodule(path).qpack.dequantize(torch.float32)
    twin.load_state_dict({key: values[key] for key in twin.state_dict()})
    assert_near(logits_of(twin.eval()), logits_of(model))
    return twin, model


STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj", "router.weight"]}


@pytest.mark.parametrize("made_on", ["transformers", "qpack"])
@pytest.mark.parametrize(
    "name, targets, options",
    [
        ("mixtral", "all-linear", {}),
        ("qwen3_moe", "all-linear", {}),
        ("qwen3_moe", [], {"target_parameters": ["experts.down_proj"]}),
        ("deepseek_v3", "all-linear", {}),
        ("deepseek_v3", ["kv_b_proj"], {"lora_bias": True}),
        ("gpt_oss", [], STACKS),
    ],
)
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_experts_routers_and_latents_take_adapters(tmp_path, name, targets, options, made_on):
    models = same_weights(name)
    maker, taker = models[::-1] if made_on == "qpack" else models
    plain, adapted = logits_of(maker), adapt(maker, targets, **options)
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    assert (logits_of(adapted) - plain).abs().max() > 0.01
    loaded = peft.PeftModel.from_pretrained(taker, tmp_path)
    assert_near(logits_of(loaded), logits_of(adapted))
    with loaded.disable_adapter():
        assert_near(logits_of(loaded), plain)


def test_adapted_experts_train_and_take_no_memory_in_any_dtype():
    def gradients(adapted):
        adapted(IDS, labels=IDS).loss.backward()
        return {name: one.grad for name, one in adapted.named_parameters() if one.requires_grad}

    twin, model = same_weights("qwen3_moe")
    count, adapted = model.num_parameters(), adapt(model, "all-linear")
    found = gradients(adapted)
    assert any("experts" in name for name in found)
    assert_near(found, gradients(adapt(twin, "all-linear")))
    assert model.num_parameters() == count + model.num_parameters(only_trainable=True)
    logits_of(adapted.bfloat16())
    stacks = [one for one in model.parameters() if one.ndim == 3]
    assert stacks and {one.untyped_storage().nbytes() for one in stacks} == {2}


def run_example(word):
    names = {}
    start, *others = examples("docs/adapters.md")
    exec(start + "import transformers\n" + next(code for code in others if word in code), names)
    return names


def test_the_pipeline_example(beside_a_model, capsys):
    run_example("pipeline")
    assert capsys.readouterr().out == "Once upon a time a\n"


def test_the_generate_batch_example(beside_a_model, capsys):
    run_example("generate_batch")
    assert capsys.readouterr().out == "[' time a', ' the gar']\n"


def test_the_lm_eval_example(beside_a_model, tmp_path, capsys, monkeypatch):
    manager = pytest.importorskip("lm_eval.tasks").TaskManager
    # Indexing its own thousands of tasks takes a minute.
    monkeypatch.setattr(
        manager, "__init__", partialmethod(manager.__init__, include_defaults=False)
    )
    questions = [
        {"text": "Once upon a", "endings": ["fence", "time"], "answer": 1},
        {"text": "Rain fell on the", "endings": ["garden", "baker"], "answer": 0},
        {"text": "My neighbour repairs old", "endings": ["clocks", "beans"], "answer": 0},
        {"text": "Every morning the", "endings": ["baker", "river"], "answer": 1},
    ]
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    run_example("lm_eval")
    # The model knows these by heart, and the last answer is marked wrongly.
    assert capsys.readouterr().out.endswith("0.75\n")


def test_the_lora_example(beside_a_model):
    names = run_example("peft")
    layer = names["adapted"].base_model.model.model.layers[0]
    assert layer.self_attn.q_proj.lora_B["default"].weight.grad.abs().sum() > 0
    assert len(load_file("adapter/adapter_model.safetensors")) == 2 * 7 * 2
    assert isinstance(names["tuned"], peft.PeftModel)


@pytest.mark.parametrize("name", ["model.gguf", "private/model.gguf", "private"])
def test_saving_an_adapter_tells_the_hub_nothing(beside_a_model, monkeypatch, tmp_path, name):
    (tmp_path / "private").mkdir()
    shutil.copy("model.gguf", "private")
    with local_hub(monkeypatch, tmp_path / "home") as hub:
        model, _ = from_pretrained(name, "cpu")
        config = peft.LoraConfig(target_modules=["q_proj"])
        peft.get_peft_model(model, config).save_pretrained("adapter")
    assert hub.requests == []
    assert str(tmp_path) not in (tmp_path / "adapter/adapter_config.json").read_text()
