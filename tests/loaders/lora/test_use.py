"""An adapter beside drafts, in the memory forecast, and on the command line."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import qpack
from qpack.format_spec.store import Store
from qpack.loaders.decoding.gpu_budget import fit_on_gpu
from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.engine.forecast import Forecast
from qpack.loaders.lora.reading import read_adapter
from testing.adapters import random_factors, write_adapter
from testing.engines import open_engine
from tests.support.commands import refusal, run, run_json
from tests.support.tiny_architectures import tiny_file

PROMPT = "one two one two one"


@pytest.fixture
def model():
    return tiny_file("llama", "Q4_K_M")


@pytest.fixture
def lora(model, tmp_path):
    return write_adapter(tmp_path / "tuned.gguf", model, random_factors(model, 16, size=1.0))


def text_of(model, **options):
    with qpack.LLM(model, "cpu", **options) as llm:
        return llm.generate(PROMPT, 12, temperature=0).text


def test_a_draft_model_of_another_architecture_runs_without_it(model, lora):
    text = text_of(model, lora=lora, draft="none")
    assert text != text_of(model, draft="none")
    assert text_of(model, lora=lora, draft=tiny_file("qwen3", "Q4_K_M")) == text


def test_the_forecast_has_the_weights_and_activations_of_the_run(gpu, model, lora):
    adapter = read_adapter(lora, ModelFile(model).hparams)
    with Store(model) as store:
        plain = Forecast.of(store, gpu.device.arch)
        adapted = Forecast.of(store, gpu.device.arch, lora=adapter)
    # In float16. A fused matrix has the ranks of all its parts.
    layer = 48 * (256 + 512) + 16 * (256 + 256) + 32 * (256 + 1024) + 16 * (512 + 256)
    assert adapted.weight_bytes - plain.weight_bytes == 2 * (2 * layer + 16 * (256 + 320))
    scratch = []
    for own in (None, adapter):
        with open_engine(model, device="cuda", lora=own) as engine:
            scratch.append(engine._scratch.nbytes)
    assert adapted.working_bytes(256) - plain.working_bytes(256) >= scratch[1] - scratch[0] > 0


def test_weights_are_offloaded_to_leave_room_for_it(gpu, model, lora, monkeypatch):
    with Store(model) as store:
        needed = Forecast.of(store, gpu.device.arch).total_bytes(20)
    monkeypatch.setattr(gpu.device, "free_bytes", lambda: needed)

    def limit_with(lora):
        options = {"dtype": None, "gpu_memory": None, "lora": lora}
        return fit_on_gpu(ModelFile(model), gpu.device, options, 20, False, False)[0]

    assert limit_with(None) is None
    assert limit_with(lora) is not None


def test_generate_and_chat_take_it(model, lora, tmp_path):
    words = (model, "-p", PROMPT, "-n", 12, "--temperature", 0, "--device", "cpu")
    text = text_of(model, lora=lora)
    assert run_json("generate", *words, "--lora", lora)["text"] == text
    (template := tmp_path / "template").write_text("{{ messages[-1].content }}")
    chat = ("chat", *words, "--chat-template", template)
    assert run(*chat, "--lora", lora).stdout != run(*chat).stdout


def test_an_adapter_that_is_named_as_the_model_points_to_the_option(lora, tmp_path):
    (folder := tmp_path / "peft").mkdir()
    (folder / "adapter_config.json").write_text("{}")
    save_file({"a": np.ones(64, np.float32)}, weights := folder / "adapter_model.safetensors")
    (only_gguf := tmp_path / "gguf").mkdir()
    (only_gguf / lora.name).symlink_to(lora)
    for path in (lora, folder, weights, only_gguf):
        assert "--lora" in refusal("generate", path, "-p", PROMPT, "--device", "cpu")
