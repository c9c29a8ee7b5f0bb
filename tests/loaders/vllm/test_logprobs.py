"""`vllm.LLM` against qpack.hf: every token's log-probability, at each step of two requests."""

import re

import peft
import pytest
import torch

import qpack
from qpack.hf import from_pretrained
from qpack.loaders.hf.rotary import fixed_context
from qpack.loaders.models.header import Header
from qpack.loaders.sources import locate
from tests.support.files.nvfp4 import IN_NVFP4, in_nvfp4
from tests.support.hub import local_hub
from tests.support.inputs import TINY, missing
from tests.support.language_models import FIXTURE, PROMPT, RECITED, write_model
from tests.support.llama_cpp import MORE_CLASSES, NAMES, Tiny
from tests.support.variations import SAME_MODEL, YARN
from tests.support.vllm_runs import TEXT, interpret_triton, needs_vllm, run_cases
from .models import CONTEXT, MODELS, write

pytestmark = needs_vllm

# Written by llama.cpp's converter, and tested if `make models` has built them.
CONVERTED = [*NAMES, *MORE_CLASSES, "other/qwen3_5_text"]
# Copies of those, in other layouts or with other keys.
CHANGED = {
    "both merged pairs": SAME_MODEL["both merged pairs"],
    "DeepSeek's old kv_b": SAME_MODEL["DeepSeek's old kv_b"],
    "softmax, and another epsilon": (
        "other/deepseek_v3",
        {"expert_gating_func": 1, "attention.layer_norm_rms_epsilon": 0.1},
        None,
    ),
    "Qwen3-VL": ("qwen3", {"rope.dimension_sections": [24, 20, 20, 0]}, None, "qwen3vl"),
    "a scaled YaRN": ("other/qwen3_5_text", YARN | {"rope.scaling.attn_factor": 1.2}, None),
}
SCALED = {f"NVFP4 {name}": case for name, case in IN_NVFP4.items()}
# vLLM multiplies by a dense copy of this one.
SCALED["NVFP4 kv_b"] = ("deepseek_v3", r".*attn_kv_b", *SAME_MODEL["DeepSeek's old kv_b"][1:])
ADAPTED = ["adapter", "adapter on an MoE model"]
# The others differ from a converted model only in their sizes.
AWKWARD = [name for name in MODELS if name not in ("gemma2", "granite", "qwen3", "smollm3")]
PIPELINED = ["llama", "gemma3", "qwen3moe", "converted lfm2", "converted qwen3_5_moe_text"]
COMPILED, HUB_NAME = {"enforce_eager": False}, "org/repo:Q4_K_M"
INTERPRETED = {"dtype": "float16", "interpreted": True}
# Room for 1,024 tokens.
SMALL_CACHE = {"max_model_len": -1, "kv_cache_memory_bytes": 1 << 20}
OVERRIDES = {"hf_overrides": {"max_position_embeddings": 60}, "as_function": True}
BARRING = {
    "tokenizer.ggml.suppress_tokens": [3, 200],
    "general.sampling.temp": 0.0,
    "general.sampling.penalty_repeat": 1.25,
}


def capped(nbytes):
    return {"model_loader_extra_config": {"gpu_memory": nbytes}}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    paths = {name: write(folder / f"{name}.gguf", **model) for name, model in MODELS.items()}
    found = {name: {"model": path, "quantization": "qpack"} for name, path in paths.items()}
    if TINY.is_dir():
        exactly = {"quantization": "qpack", "dtype": "float32", "max_model_len": 128}
        for name in CONVERTED:
            own = {"model": Tiny(name).path(), "prompt": Tiny(name).ids[0].tolist()}
            found[f"converted {name}"] = exactly | own
        for index, (case, (name, *changes)) in enumerate(CHANGED.items()):
            found[case] = exactly | {"model": Tiny(name).changed(folder / str(index), *changes)}
        for case, (name, *changes) in SCALED.items():
            path, _ = in_nvfp4(Tiny(name), tmp_path_factory.mktemp("scaled"), *changes)
            found[case] = exactly | {"model": path}

    qpack.convert(FIXTURE, artifact := folder / "elsewhere.qpack", weightless=True)
    found["weightless"] = {"model": artifact, "model_loader_extra_config": {"source": FIXTURE}}

    written = write_model(tmp_path_factory.mktemp("adapted"))
    lora = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(written.reference, lora).save_pretrained(folder / "adapter")
    found["adapter"] = {"model": written.path, "quantization": "qpack", "enable_lora": True}
    found["adapter"]["adapter"] = folder / "adapter"

    lora = peft.LoraConfig(r=8, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    routed = from_pretrained(paths["mixtral"], "cpu")[0]
    peft.get_peft_model(routed, lora).save_pretrained(folder / "routed")
    found[ADAPTED[1]] = found["mixtral"] | {"enable_lora": True, "adapter": folder / "routed"}
    return found


@pytest.fixture(scope="module")
def ordinary(tmp_path_factory):
    """A model in transformers' own format, and a GGUF of the same weights."""
    written = write_model(folder := tmp_path_factory.mktemp("ordinary"))
    written.reference.save_pretrained(folder / "saved")
    from_pretrained(written.path, "cpu")[1].save_pretrained(folder / "saved")
    return folder / "saved", written.path


@pytest.fixture(scope="module")
def one_rank(cases, ordinary, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    other_type = write(folder / "other.gguf", **MODELS["mixtral"], kind="Q5_0")
    qpack.convert(other_type, packed := folder / "packed.qpack", arch="sm_90")
    unquantized = {"model": ordinary[0], "dtype": "float32"}
    routed = from_pretrained(cases["mixtral"]["model"], "cpu")[0]
    lora = peft.LoraConfig(r=8, target_modules=[], target_parameters=["experts.down_proj"])
    peft.get_peft_model(routed, lora).save_pretrained(folder / "experts")
    keys = {"context_length": 4096, "rope.scaling.factor": 4.0}
    stretched = write(folder / "linear.gguf", **MODELS["llama"], keys=keys)
    two_endings = write(folder / "endings.gguf", **MODELS["llama"], ending=70)
    barring = write(folder / "barring.gguf", **MODELS["gemma2"], general=BARRING)
    if TINY.is_dir():
        cases = cases | {
            "unclaimed": cases["converted gpt_oss"] | {"stock": True},
            "NVFP4, compiled": cases["NVFP4 some experts"] | COMPILED,
            "routed in bfloat16": cases["converted glm4_moe"] | {"dtype": "bfloat16"},
        }
    cases = {
        "ordinary, before": unquantized,
        **cases,
        "ordinary, after": unquantized,
        "on the hub": {"model": HUB_NAME, "quantization": "qpack"},
        "long rope": cases["phi3"] | {"max_model_len": CONTEXT},
        "bfloat16": cases["llama"] | {"dtype": "bfloat16"},
        "two endings": cases["llama"] | {"model": two_endings, "forced": 70},
        "compiled": cases["mixtral"] | COMPILED,
        "compiled again": cases["mixtral"] | COMPILED | {"model": other_type},
        "interpreted": INTERPRETED | {"model": packed},
        "capped": INTERPRETED | {"model": packed} | capped(packed.stat().st_size // 2),
        "on a small GPU": INTERPRETED | {"model": packed, "capacity": 1 << 30},
        "adapter on experts": cases[ADAPTED[1]] | {"adapter": folder / "experts"},
        "stretched": cases["llama"] | SMALL_CACHE | {"model": stretched},
        "barring": cases["gemma2"] | {"model": barring},
        "overridden": cases["six heads with one key head, and some biases"] | OVERRIDES,
        "unasked": {"model": FIXTURE},
        "offloaded by vLLM": cases["llama"] | {"cpu_offload_gb": 1},
        "mistyped": {"model": "modle.qpack"},
    }
    with pytest.MonkeyPatch.context() as patch, local_hub(patch, folder / "home") as hub:
        hub.publish("org/repo", {"tiny-Q4_K_M.gguf": FIXTURE.read_bytes()})
        locate(HUB_NAME)
        patch.setenv("HF_HUB_OFFLINE", "1")
        return cases, run_cases(folder, cases)


@pytest.fixture(scope="module")
def two_ranks(cases, tmp_path_factory):
    cases = {name: one for name, one in cases.items() if name not in MODELS.keys() - AWKWARD}
    cases = cases | {"expert parallel": cases["mixtral"] | {"enable_expert_parallel": True}}
    cases["interpreted"] = cases["mixtral"] | INTERPRETED
    cases["capped"] = cases["interpreted"] | capped(cases["mixtral"]["model"].stat().st_size // 4)
    split = {name: options | {"tensor_parallel_size": 2} for name, options in cases.items()}
    split |= {
        f"staged {name}": cases[name] | {"pipeline_parallel_size": 2}
        for name in PIPELINED
        if name in cases
    }
    return split, run_cases(tmp_path_factory.mktemp("two"), split)


def result_of(run, name):
    cases, results = run
    if name not in cases:
        pytest.skip(missing("the tiny models"))
    assert "error" not in results[name], results[name]["error"]
    return results[name]


def ranks_of(run, name):
    return result_of(run, name)["ranks"]


def distance(run, name, path=None):
    result, options = result_of(run, name), run[0][name]
    source = options.get("model_loader_extra_config", {}).get("source")
    model, tokenizer = from_pretrained(path or options["model"], "cpu", source=source)
    assert result["encoded"] == tokenizer.encode(TEXT)
    if "adapter" in options:
        model = peft.PeftModel.from_pretrained(model, options["adapter"])
    differences = []
    with torch.no_grad(), fixed_context(model, options.get("max_model_len")):
        for ids, found in zip(result["ids"], result["logprobs"], strict=True):
            expected = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
            differences.append((found - expected).abs().max())
    return torch.stack(differences).max().item()


def assert_is_llama_cpps(run, name):
    """Log-probabilities are logits less a constant, which is taken from llama.cpp's."""
    tiny = Tiny(name)
    found = result_of(run, f"converted {name}")["logprobs"][0][tiny.ids.shape[1] - 1]
    assert tiny.error(found + torch.from_numpy(tiny.logits()).logsumexp(0)) < tiny.tolerance
    assert distance(run, f"converted {name}") < 1e-3
    held = set().union(*(rank["bytes"] for rank in ranks_of(run, f"converted {name}")))
    quantized = {tensor.name for tensor in matrices_in(run, f"converted {name}")}
    assert {name for name in quantized - held if not re.search(r"attn_[kv]_b\.", name)} == set()


def assert_scales_are_applied(run, case, folder):
    name, *changes = SCALED[case]
    _, expanded = in_nvfp4(Tiny(name), folder, *changes)
    assert distance(run, case, expanded) < 1e-3


def assert_experts_are_offloaded(run):
    found, expected = (result_of(run, name) for name in ("capped", "interpreted"))
    assert all(map(torch.equal, found["logprobs"], expected["logprobs"]))
    for rank in found["ranks"]:
        pinned = {name for name, home in rank["homes"].items() if home == "pinned"}
        assert pinned == {name for name in rank["homes"] if re.search("_exps|token_embd", name)}
        assert 0 < rank["hit rate"] < 1
    assert {home for rank in expected["ranks"] for home in rank["homes"].values()} == {"gpu"}


def matrices_in(run, name):
    tensors = Header.read(run[0][name]["model"], None).tensors.values()
    return [tensor for tensor in tensors if tensor.type.name != "F32"]


def test_ngram_speculation_changes_no_logprob(tmp_path, monkeypatch):
    interpret_triton(monkeypatch)
    ngram = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 2}
    options = {"quantization": "qpack", "speculative_config": ngram, "disable_log_stats": False}
    repeated = from_pretrained(FIXTURE, "cpu")[1].encode(PROMPT + RECITED + PROMPT)
    barring = write(tmp_path / "barring.gguf", **MODELS["mixtral"], general=BARRING)
    cases = {
        "repeated": options | {"model": FIXTURE, "prompt": repeated},
        "barring": options | {"model": barring},
    }
    run = cases, run_cases(tmp_path, cases)
    accepted, drafted = result_of(run, "repeated")["drafts"]
    assert 0 < accepted < drafted and distance(run, "repeated") < 1e-3
    for logprobs in result_of(run, "barring")["logprobs"]:
        assert {tuple(row.isinf().nonzero().flatten().tolist()) for row in logprobs} == {(3, 200)}


@pytest.mark.xdist_group("one rank")
class TestOneRank:
    @pytest.mark.parametrize("name", [*MODELS, *CHANGED, *ADAPTED, "weightless", "long rope"])
    def test_logprobs(self, one_rank, name):
        assert distance(one_rank, name) < 1e-3

    def test_an_engine_in_the_caller_s_process_stops_at_a_second_stop_token(self, one_rank):
        assert result_of(one_rank, "two endings")["finish reason"] == "stop"

    @pytest.mark.parametrize("name", CONVERTED)
    def test_each_architecture_stays_quantized_and_agrees_with_llama_cpp(self, one_rank, name):
        assert_is_llama_cpps(one_rank, name)

    @pytest.mark.parametrize("case", SCALED)
    def test_second_scales(self, one_rank, tmp_path, case):
        assert_scales_are_applied(one_rank, case, tmp_path)

    def test_a_matrix_that_no_layer_claims_is_refused(self, one_rank):
        result_of(one_rank, "converted gpt_oss")
        assert "takes its matrix 'blk.0.ffn_gate_exps.weight'" in one_rank[1]["unclaimed"]["error"]

    def test_a_routing_bias_is_never_rounded(self, one_rank):
        (rank,) = ranks_of(one_rank, "routed in bfloat16")
        with qpack.load(Tiny("glm4_moe").path(), "cpu") as model:
            stored = model["blk.1.exp_probs_b.bias"].dequantize(torch.float32)
        assert torch.equal(rank["routing biases"][0], stored)

    def test_suppressed_tokens_stay_out_under_a_soft_cap(self, one_rank):
        for logprobs in result_of(one_rank, "barring")["logprobs"]:
            barred = [row.isinf().nonzero().flatten().tolist() for row in logprobs]
            assert barred == [[3, 200]] * len(logprobs)

    def test_a_file_can_ask_for_greedy_decoding(self, one_rank):
        expected = {"temperature": 0, "repetition_penalty": 1.25}
        assert result_of(one_rank, "barring")["sampling"] == expected

    def test_a_context_with_a_linear_rope_shrinks_to_fit_the_cache(self, one_rank):
        assert 512 < result_of(one_rank, "stretched")["context"] <= 1024
        assert distance(one_rank, "stretched") < 1e-3

    def test_overrides_may_be_a_function(self, one_rank):
        assert result_of(one_rank, "overridden")["context"] == 60
        assert distance(one_rank, "overridden") < 1e-3

    def test_a_name_on_the_hub_while_offline(self, one_rank):
        assert distance(one_rank, "on the hub", FIXTURE) < 1e-3

    def test_other_models_are_left_alone(self, one_rank, ordinary):
        for name in ("ordinary, before", "ordinary, after"):
            assert distance(one_rank, name, ordinary[1]) < 1e-3
            assert ranks_of(one_rank, name)[0]["bytes"] == {}
        assert result_of(one_rank, "ordinary, before")["imported"] == ["qpack.loaders.vllm.entry"]

    @pytest.mark.parametrize(
        ("name", "cause"),
        [
            ("unasked", "a recognized configuration file"),
            ("offloaded by vLLM", "with cpu_offload_gb=1: "),
            ("adapter on experts", "but received ['model.layers.0.mlp.experts'"),
            ("mistyped", "cannot read modle.qpack"),
        ],
    )
    def test_what_is_refused(self, one_rank, name, cause):
        assert cause in one_rank[1][name]["error"]

    def test_the_context_is_the_files(self, one_rank):
        contexts = {name: result_of(one_rank, name)["context"] for name in MODELS}
        assert contexts == dict.fromkeys(MODELS, CONTEXT) | {"phi3": 56}

    @pytest.mark.parametrize("name", MODELS)
    def test_matrices_are_held_once_and_as_the_file_has_them(self, one_rank, name):
        (rank,) = ranks_of(one_rank, name)
        assert rank["bytes"] == {t.name: t.nbytes for t in matrices_in(one_rank, name)}
        # Routers and norms have been copied into vLLM's own layers, and freed.
        assert not [one for one in rank["loaded"] if re.search("norm|gate_inp", one)]
        assert rank["largest parameter"] <= 1024

    def test_bfloat16_does_not_round_the_rotary_frequencies(self, one_rank):
        (wide,), (narrow,) = (ranks_of(one_rank, name) for name in ("llama", "bfloat16"))
        assert torch.equal(narrow["frequencies"][0], wide["frequencies"][0])
        assert 1e-3 < distance(one_rank, "bfloat16") < 0.5

    # The second file differs from the first only in its types, of which vLLM's cache knows nothing.
    @pytest.mark.parametrize("name", ["compiled", "compiled again"])
    def test_under_the_piecewise_compiler(self, one_rank, name):
        assert distance(one_rank, name) < 1e-3
        assert result_of(one_rank, name)["compiled pieces"] == 5

    def test_second_scales_under_the_piecewise_compiler(self, one_rank):
        assert distance(one_rank, "NVFP4, compiled") < 1e-3
        assert result_of(one_rank, "NVFP4, compiled")["compiled pieces"] == 5

    def test_on_the_kernels_in_float16(self, one_rank):
        result = result_of(one_rank, "interpreted")
        (rank,) = result["ranks"]
        assert rank["paths"] == ["packed"]
        kinds = {(name.partition("_")[0], name.endswith("_routed")) for name in result["launched"]}
        assert kinds >= {("dequantize", False), ("matmul", False), ("matmul", True)}
        assert distance(one_rank, "interpreted") < 0.05
        assert [y.isfinite().all() for y in rank["padding"]] == [True, True]

    def test_offloaded_experts_give_the_same_bits(self, one_rank):
        assert_experts_are_offloaded(one_rank)

    def test_weights_give_way_to_what_vllm_needs(self, one_rank):
        found, expected = (result_of(one_rank, name) for name in ("on a small GPU", "interpreted"))
        assert set(found["ranks"][0]["homes"].values()) == {"pinned"}
        assert all(map(torch.equal, found["logprobs"], expected["logprobs"]))


@pytest.mark.xdist_group("two ranks")
class TestTwoRanks:
    @pytest.mark.parametrize(
        "name",
        [
            *AWKWARD,
            *CHANGED,
            *ADAPTED,
            "weightless",
            "expert parallel",
            *(f"staged {name}" for name in PIPELINED),
        ],
    )
    def test_logprobs(self, two_ranks, name):
        assert distance(two_ranks, name) < 1e-3

    @pytest.mark.parametrize("name", CONVERTED)
    def test_each_architecture_stays_quantized_and_agrees_with_llama_cpp(self, two_ranks, name):
        assert_is_llama_cpps(two_ranks, name)

    @pytest.mark.parametrize("case", SCALED)
    def test_second_scales(self, two_ranks, tmp_path, case):
        assert_scales_are_applied(two_ranks, case, tmp_path)

    @pytest.mark.parametrize("name", ["llama", "phi3", "mixtral", "qwen3moe", "expert parallel"])
    def test_each_rank_holds_only_its_part(self, two_ranks, name):
        first, second = (rank["bytes"] for rank in ranks_of(two_ranks, name))
        for tensor in matrices_in(two_ranks, name):
            held = (first[tensor.name], second[tensor.name])
            if tensor.name.endswith("ffn_down.weight"):
                assert held == (tensor.nbytes * 3 // 5,) * 2
            elif tensor.name.startswith("blk."):
                assert held == (tensor.nbytes // 2,) * 2
            else:
                assert held == (160 * tensor.row_bytes, 101 * tensor.row_bytes)

    def test_each_stage_holds_only_its_layers(self, two_ranks):
        first, second = (set(rank["bytes"]) for rank in ranks_of(two_ranks, "staged llama"))
        names = {tensor.name for tensor in matrices_in(two_ranks, "staged llama")}
        assert first == {name for name in names if name.startswith(("token_embd", "blk.0."))}
        assert second == names - first

    def test_each_rank_has_its_own_expert_cache(self, two_ranks):
        assert_experts_are_offloaded(two_ranks)
