"""A GPU's fused decode step, its cache, and its sampler."""

import pytest
import torch

from qpack.hf import from_pretrained
from qpack.loaders.decoding import sampling
from qpack.loaders.decoding.sampling import Sampling
from qpack.loaders.decoding.torch_steps import kv_cache
from qpack.loaders.decoding.torch_steps.decoder import Decoder
from qpack.loaders.decoding.torch_steps.sampler import Sampler
from qpack.loaders.hf import attention
from tests.support.language_models import IDS, logits_of, mean_divergence, write_model
from .test_generate import SOME, greedy

LOGITS = torch.tensor([[0.3, 2.0, -1.0, 1.5, 0.9, -torch.inf, 1.1]])


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3"])
def test_its_logits_are_the_unfused_models(gpu, tmp_path, monkeypatch, name):
    monkeypatch.setattr(kv_cache, "_LEAST_GROWTH", 16)
    written, ids = write_model(tmp_path, name, types={"attn_v": "Q5_0"}), IDS[0, :19]
    model, _ = from_pretrained(written.path, "cuda")
    step, found = Decoder(model, 64)._step, []
    with torch.inference_mode():
        for stop in range(14, len(ids) + 1):
            step.reserve(stop)
            given = ids[:stop].to(model.device)
            found.append(model.lm_head(step.run(given[-1:] if found else given)))
    logits = torch.cat(found).float().cpu()[None]
    assert "rotate_and_cache" in gpu.launched
    for unfused in (written.reference, model):
        assert mean_divergence(logits_of(unfused, ids[None])[:, 13:], logits) < 1e-4


def test_attention_reads_at_most_twice_the_live_length():
    for live in (*range(1, 5000), 131_071, 131_072):
        assert live <= kv_cache.cache_length(live) <= max(2 * live, 256)


def test_the_cache_grows_with_the_text_whatever_the_limit(tmp_path, monkeypatch):
    written = write_model(tmp_path, max_position_embeddings=100_000, num_hidden_layers=1)
    attend, calls = attention.scaled_dot_product_attention, []

    def noting(queries, keys, values, mask=None, is_causal=False, scale=None):
        calls.append((keys.shape[-2], mask is None, is_causal))
        return attend(queries, keys, values, mask, is_causal=is_causal)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", noting)
    decoder, prompt = Decoder(from_pretrained(written.path, "cpu")[0], 100_000), (SOME * 40)[:254]
    assert list(decoder.generate(prompt, 5)) == greedy(written.reference, prompt, 5)
    assert calls == [(254, True, True), *((n, False, False) for n in (256, 256, 512, 512))]
    assert list(decoder.generate(SOME, 3)) == greedy(written.reference, SOME, 3)
    assert calls[-1][0] == 256


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.7}, {"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.3},
     {"temperature": 2.0, "top_k": 5, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.5}],
)  # fmt: skip
def test_a_seed_gives_the_tokens_of_the_cpus_sampler(options):
    settings, prompt = Sampling(**options, seed=1), [1, 1, 4]
    on_cpu = sampling.Sampler(settings, prompt)
    sampler = Sampler(settings, 200, torch.device("cpu"), LOGITS.shape[1])
    sampler.start(prompt)
    found = [int(sampler.choose(LOGITS, torch.tensor([at]))) for at in range(len(prompt), 200)]
    assert found == [on_cpu.choose(LOGITS[0].numpy().copy()) for _ in found] and len(set(found)) > 1
