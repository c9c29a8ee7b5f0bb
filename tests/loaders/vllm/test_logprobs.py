"""`vllm.LLM` against qpack.hf: every token's log-probability, at each step of two requests."""

import peft
import pytest
import torch

import qpack
from qpack.hf import from_pretrained
from qpack.loaders.hf.rotary import fixed_context
from qpack.loaders.models.header import Header
from qpack.loaders.sources import locate
from tests.support.hub import local_hub
from tests.support.inputs import TINY, missing
from tests.support.language_models import FIXTURE, write_model
from tests.support.vllm_runs import TEXT, needs_vllm, run_cases
from .models import CONTEXT, MODELS, write

pytestmark = needs_vllm

# Written by llama.cpp's converter, and tested if `make models` has built them.
CONVERTED = ["llama", "qwen3", "gemma3_text", "phi3", "mixtral", "qwen3_moe", "granitemoe"]
SHARED = [*MODELS, *(f"converted {name}" for name in CONVERTED), "weightless", "adapter"]
PIPELINED = ["llama", "gemma3", "phi3", "qwen3moe", "granitemoe"]
COMPILED, HUB_NAME = {"enforce_eager": False}, "org/repo:Q4_K_M"


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    paths = {name: write(folder / f"{name}.gguf", **model) for name, model in MODELS.items()}
    for name in CONVERTED:
        if (path := TINY / f"{name}-Q4_K_M.gguf").exists():
            paths[f"converted {name}"] = path
    found = {name: {"model": path, "quantization": "qpack"} for name, path in paths.items()}

    qpack.convert(FIXTURE, artifact := folder / "elsewhere.qpack", weightless=True)
    found["weightless"] = {"model": artifact, "model_loader_extra_config": {"source": FIXTURE}}

    written = write_model(tmp_path_factory.mktemp("adapted"))
    lora = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(written.reference, lora).save_pretrained(folder / "adapter")
    found["adapter"] = {"model": written.path, "quantization": "qpack", "enable_lora": True}
    found["adapter"]["adapter"] = folder / "adapter"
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
    cases = {
        "ordinary, before": unquantized,
        **cases,
        "ordinary, after": unquantized,
        "on the hub": {"model": HUB_NAME, "quantization": "qpack"},
        "long rope": cases["phi3"] | {"max_model_len": CONTEXT},
        "bfloat16": cases["llama"] | {"dtype": "bfloat16"},
        "compiled": cases["mixtral"] | COMPILED,
        "compiled again": cases["mixtral"] | COMPILED | {"model": other_type},
        "interpreted": {"model": packed, "dtype": "float16", "interpreted": True},
        "unasked": {"model": FIXTURE},
        "offloaded": cases["llama"] | {"cpu_offload_gb": 1},
        "mistyped": {"model": "modle.qpack"},
    }
    with pytest.MonkeyPatch.context() as patch, local_hub(patch, folder / "home") as hub:
        hub.publish("org/repo", {"tiny-Q4_K_M.gguf": FIXTURE.read_bytes()})
        locate(HUB_NAME)
        patch.setenv("HF_HUB_OFFLINE", "1")
        return cases, run_cases(folder, cases)


@pytest.fixture(scope="module")
def two_ranks(cases, tmp_path_factory):
    cases = cases | {"expert parallel": cases["mixtral"] | {"enable_expert_parallel": True}}
    split = {name: options | {"tensor_parallel_size": 2} for name, options in cases.items()}
    split |= {f"staged {name}": cases[name] | {"pipeline_parallel_size": 2} for name in PIPELINED}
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


def matrices_in(run, name):
    tensors = Header.read(run[0][name]["model"], None).tensors.values()
    return [tensor for tensor in tensors if tensor.type.name != "F32"]


@pytest.mark.xdist_group("one rank")
class TestOneRank:
    @pytest.mark.parametrize("name", [*SHARED, "long rope"])
    def test_logprobs(self, one_rank, name):
        assert distance(one_rank, name) < 1e-3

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
            ("offloaded", "with cpu_offload_gb=1"),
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

    def test_on_the_kernels_in_float16(self, one_rank):
        result = result_of(one_rank, "interpreted")
        (rank,) = result["ranks"]
        assert rank["paths"] == ["packed"]
        kinds = {(name.partition("_")[0], name.endswith("_routed")) for name in result["launched"]}
        assert kinds >= {("dequantize", False), ("matmul", False), ("matmul", True)}
        assert distance(one_rank, "interpreted") < 0.05
        assert [y.isfinite().all() for y in rank["padding"]] == [True, True]


@pytest.mark.xdist_group("two ranks")
class TestTwoRanks:
    @pytest.mark.parametrize(
        "name", [*SHARED, "expert parallel", *(f"staged {name}" for name in PIPELINED)]
    )
    def test_logprobs(self, two_ranks, name):
        assert distance(two_ranks, name) < 1e-3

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
