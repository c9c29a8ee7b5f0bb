"""The plugin under vLLM's CUDA platform, in a graph, against qpack.hf on the CPU."""

import pytest
import torch

from qpack.hf import from_pretrained
from testing.outlines import QWEN3_30B, write_outline
from tests.support.inputs import VLLM_PACKAGES
from tests.support.vllm_runs import run_cases
from . import graph_runs
from .models import MODELS, write

pytestmark = [
    pytest.mark.standin,
    pytest.mark.skipif(not VLLM_PACKAGES, reason="needs vLLM: see `make test-cuda`"),
]


# One test, since each worker that took a part of it would import vLLM again.
def test_models_replay_on_the_second_gpu_with_and_without_offloading(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "qpack")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    paths = {
        name: write(tmp_path / f"tiny-{name}.gguf", **MODELS[name])
        for name in ("qwen3", "qwen3moe")
    }
    cases = {name: {"model": path, "dtype": "float16"} for name, path in paths.items()}
    half = {"gpu_memory": paths["qwen3moe"].stat().st_size // 2}
    cases["capped"] = cases["qwen3moe"] | {"model_loader_extra_config": half}
    cases["no room"] = cases["qwen3moe"] | {"gpu_memory_utilization": 0.01}
    large = write_outline(tmp_path, QWEN3_30B)
    cases["large"] = {"model": large, "skip_tokenizer_init": True, "config_only": True}
    cases["large, as asked"] = cases["large"] | {"max_num_seqs": 100}

    found = run_cases(tmp_path, cases, ("testing.standin", graph_runs.__name__))
    assert not (errors := [one["error"] for one in found.values() if "error" in one]), errors[0]
    assert [one["sequences"] for one in found.values()] == [256, 256, 256, 16, 16, 100]
    for name, path in paths.items():
        with torch.no_grad():
            logits = from_pretrained(path, "cpu")[0](torch.tensor(graph_runs.PROMPTS)).logits
        assert (found[name]["logprobs"] - logits.log_softmax(-1)).abs().max() < 0.05
        assert (found[name]["devices"], found[name]["homes"]) == (["cuda:1"], ["gpu"])
    for name in ("capped", "no room"):
        assert torch.equal(found[name]["logprobs"], found["qwen3moe"]["logprobs"])
    assert found["capped"]["hit rate"] > 0 and found["no room"]["homes"] == ["pinned"]
    assert (found["no room"]["complaints"], found["no room"]["uses the first GPU"]) == ([], False)
