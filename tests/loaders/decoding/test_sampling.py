"""The NumPy sampler, against transformers' rules."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers

import qpack
from qpack.loaders.decoding.sampling.sampler import Sampler, Sampling, candidates
from tests.support.commands import run, run_json
from tests.support.language_models import write_model

LOGITS = np.float32([0.3, 2.0, -1.0, 1.5, 0.9, -np.inf, 1.1])
OPTIONS = [
    {"temperature": 0.7},
    {"top_k": 3},
    {"top_p": 0.6},
    {"top_p": 0.0},
    {"min_p": 0.3},
    {"top_p": 0.9, "min_p": 0.01},
    {"top_p": 0.3, "min_p": 1e-4},
    {"temperature": 2.0, "top_k": 5, "top_p": 0.8, "min_p": 0.1},
]


def by_transformers(logits, options):
    """The probabilities that `generate` draws from."""
    config = transformers.GPT2Config(n_layer=0, n_embd=4, n_head=1, vocab_size=len(logits))
    model = transformers.GPT2LMHeadModel(config)
    model.lm_head.register_forward_hook(lambda *_: torch.tensor(logits)[None, None])
    asked = {"do_sample": True, "output_scores": True, "return_dict_in_generate": True, "top_k": 0}
    output = model.generate(
        torch.tensor([[0]]), max_new_tokens=1, use_cache=False, pad_token_id=1, **asked | options
    )
    return output.scores[0][0].double().softmax(-1).numpy()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_tokens_are_drawn_as_transformers_would(options):
    expected, draws = by_transformers(LOGITS, options), 2000
    sampler = Sampler(Sampling(**options, seed=1), [0])
    found = Counter(sampler.choose(LOGITS.copy()) for _ in range(draws))
    assert set(found) == set(np.flatnonzero(expected))
    shares = [found[token] / draws for token in range(len(expected))]
    assert shares == pytest.approx(expected, abs=0.035)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_large_vocabulary_keeps_transformers_tokens_and_sorts_few(options, monkeypatch):
    logits = np.random.default_rng(0).normal(0, 4, 262_144).astype(np.float32)
    expected, sorted_sizes, sort = by_transformers(logits, options), [0], np.sort
    monkeypatch.setattr(np, "sort", lambda values: sorted_sizes.append(len(values)) or sort(values))
    ids, weights = candidates(logits, Sampling(**options))
    assert ids.tolist() == np.flatnonzero(expected).tolist()
    assert np.allclose(weights / weights.sum(), expected[ids], rtol=1e-4, atol=0)
    assert max(sorted_sizes) < len(logits) // 10


def test_top_k_keeps_ties_and_top_p_cuts_among_them():
    logits = np.float32([1, 0, 1, 1, 1])
    for options in ({"top_k": 2}, {"top_p": 0.4}, {"top_p": 0.0}):
        ids, _ = candidates(logits, Sampling(**options))
        assert len(ids) == np.count_nonzero(by_transformers(logits, options)) and 1 not in ids


def test_a_vocabulary_that_is_all_suppressed_is_an_error():
    with pytest.raises(qpack.QpackError, match="every token is suppressed"):
        Sampler(Sampling(), [0], range(len(LOGITS))).choose(LOGITS.copy())


def test_a_seed_repeats_a_text_and_no_seed_does_not(tmp_path):
    path = write_model(tmp_path, metadata={"tokenizer.ggml.eos_token_id": None}).path

    def tokens(*options):
        return run_json("generate", path, "-p", "a", "-n", 12, "--device", "cpu", *options)[
            "tokens"
        ]

    hot = ("--temperature", 2)
    assert tokens(*hot, "--seed", 1) == tokens(*hot, "--seed", 1) != tokens(*hot, "--seed", 2)
    assert tokens(*hot) != tokens(*hot)
    assert tokens() == tokens("--top-k", 1) == tokens("--temperature", 0) == tokens("--min-p", 1)


@pytest.mark.parametrize(
    "option, value",
    [("--temperature", -1), ("--temperature", "nan"), ("--top-p", 2), ("--top-k", -1)],
)
def test_bad_sampling_is_refused(option, value):
    assert option in run("generate", "-p", "a", option, value, status=2).stderr
