"""transformers' ways to generate give the right tokens or an error, and never others in silence."""

import numpy as np
import pytest
import torch
import transformers

import qpack
from qpack.hf import from_pretrained
from tests.support.language_models import write_model
from tests.support.llama_cpp import Tiny

ORIGINAL = 16
TEXT = torch.arange(5, 45)[None]


def in_a_batch(model, prompts, count):
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=count, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=8),
    )
    return list(results.values())


@pytest.fixture
def overflowing(tmp_path):
    return write_model(tmp_path, tensors={"blk.0.ffn_norm.weight": np.full(128, 1e3, "f")}).path


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}], ids=str
)
def test_generate_names_an_overflow(overflowing, options):
    model, _ = from_pretrained(overflowing, "cpu", dtype="float16")
    with pytest.raises(qpack.QpackError, match=r"overflow float16, so try .*bfloat16"):
        model.generate(TEXT[:, :4], max_new_tokens=2, **options)
    model, _ = from_pretrained(overflowing, "cpu", dtype="bfloat16")
    assert model.generate(TEXT[:, :4], max_new_tokens=2, min_new_tokens=2, **options).numel() == 6


def test_generate_batch_names_an_overflow(overflowing):
    model, _ = from_pretrained(overflowing, "cpu", dtype="float16")
    (result,) = in_a_batch(model, [[5, 6, 7]], 2)
    assert "overflow float16" in result.error and not result.generated_tokens


@pytest.fixture
def phi3(tmp_path):
    path = Tiny("other/phi3").changed(tmp_path, {"rope.scaling.original_context_length": ORIGINAL})
    return from_pretrained(path, "cpu")[0]


def cache_after(model, length, kind="dynamic"):
    if kind == "static":
        cache = transformers.StaticCache(config=model.config, max_cache_len=64)
    else:
        cache = transformers.DynamicCache(config=model.config)
    continued(model, cache, 0, length)
    return cache


def continued(model, cache, start, stop):
    # The cache's place among the arguments has outlasted its name.
    return model(TEXT[:, start:stop], None, None, cache).logits[0, -1]


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("cached", "length", "mixes"),
    [(8, 16, False), (17, 20, False), (16, 17, True), (4, 30, True)],
)
def test_a_cache_takes_only_one_kind_of_rope_factors(phi3, kind, cached, length, mixes):
    cache = cache_after(phi3, cached, kind)
    if mixes:
        with pytest.raises(qpack.QpackError, match="pass the whole text again"):
            continued(phi3, cache, cached, length)
        assert cache.get_seq_length() == cached
    else:
        expected = continued(phi3, None, 0, length)
        torch.testing.assert_close(
            continued(phi3, cache, cached, length), expected, atol=1e-4, rtol=0
        )


def test_a_cropped_cache_still_has_long_keys(phi3):
    cache = cache_after(phi3, 20)
    cache.crop(-12)
    with pytest.raises(qpack.QpackError, match="pass the whole text again"):
        continued(phi3, cache, 8, 9)
    expected = continued(phi3, None, 0, 24)
    torch.testing.assert_close(continued(phi3, cache, 8, 24), expected, atol=1e-4, rtol=0)


def test_a_compiled_model_does_not_mix_them_either(phi3):
    torch.compiler.reset()
    compiled = torch.compile(phi3, fullgraph=True, backend="eager")
    cache = cache_after(phi3, ORIGINAL - 1, "static")
    continued(compiled, cache, ORIGINAL - 1, ORIGINAL)
    with pytest.raises(RuntimeError, match="pass the whole text again"):
        continued(compiled, cache, ORIGINAL, ORIGINAL + 1)


def without_a_cache(model, ids, count):
    for _ in range(count):
        ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    return ids[0, -count:].tolist()


@pytest.mark.parametrize("padding", [0, 3])
def test_generate_prefills_again_where_the_factors_change(phi3, padding):
    ids = torch.nn.functional.pad(TEXT[:, :12], (padding, 0))
    found = phi3.generate(ids, attention_mask=ids > 0, max_new_tokens=10, eos_token_id=None)
    assert found[0, -10:].tolist() == without_a_cache(phi3, TEXT[:, :12], 10)


def test_drafts_may_cross_the_original_context_and_be_rejected(phi3):
    ids = TEXT[:, :7].repeat(1, 2)
    found = phi3.generate(ids, max_new_tokens=10, prompt_lookup_num_tokens=4, eos_token_id=None)
    assert found[0, -1] == without_a_cache(phi3, found[:, :-1], 1)[0]


def test_generate_batch_keeps_to_the_factors_that_its_longest_text_needs(phi3):
    for length in (4, 30):
        (result,) = in_a_batch(phi3, TEXT[:, :length].tolist(), 6)
        assert result.generated_tokens == without_a_cache(phi3, TEXT[:, :length], 6)
