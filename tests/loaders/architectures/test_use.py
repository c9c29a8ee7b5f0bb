"""Each architecture as users and libraries treat a transformers model."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

from qpack.hf import from_pretrained
from qpack.loaders.models.header import Header
from qpack.loaders.models.read_hparams import read_hparams
from qpack.loaders.vllm.server_sizes import ServerSizes
from tests.support.language_models import logits_of
from tests.support.llama_cpp import NAMES, OTHERS, Tiny

# One for each of qpack's own modules and hooks.
DISTINCT = ["gpt_oss", *(f"other/{n}" for n in ("gemma4_text", "deepseek_v3", "qwen3_5_text"))]


@pytest.mark.parametrize("name", NAMES)
def test_an_f32_file_has_llama_cpp_s_logits(name):
    tiny = Tiny(name)
    model, _ = from_pretrained(tiny.path("F32"), "cpu")
    assert tiny.error(logits_of(model, tiny.ids)[0, -1], "F32") < tiny.tolerance


@pytest.mark.parametrize("name", NAMES)
def test_every_matrix_is_held_once_as_the_file_has_it(name):
    path = Tiny(name).path()
    model, _ = from_pretrained(path, "cpu")
    floats = [t for t in [*model.parameters(), *model.buffers()] if t.is_floating_point()]
    # The largest is a convolution's few taps.
    assert max(t.numel() for t in floats) <= 2048
    held = {t.data_ptr(): t.nbytes for t in [*model.parameters(), *model.buffers()]}
    assert 0.95 < sum(held.values()) / path.stat().st_size < 1.01


@pytest.mark.torch
@pytest.mark.parametrize("name", [*DISTINCT, "other/lfm2", "other/phi3", "other/qwen3_next"])
def test_a_padded_batch_generates_what_whole_passes_choose(name):
    """Phi-3's first row passes its original context of 32 on the way."""
    tiny = Tiny(name)
    model, _ = from_pretrained(tiny.path("F32"), "cpu")
    ids, mask = tiny.ids[0, :60].view(2, 30), torch.ones(2, 30, dtype=torch.int64)
    mask[1, :7] = 0
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True}
    found = model.generate(ids, attention_mask=mask, output_logits=True, **options)
    for row, start in enumerate([0] if "phi3" in name else [0, 7]):
        expected = logits_of(model, found.sequences[row : row + 1, start:-1])[0, -1]
        torch.testing.assert_close(found.logits[-1][row], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", DISTINCT)
def test_a_copy_in_16_bits_is_close_and_has_gradients(name):
    tiny = Tiny(name)
    model = copy.deepcopy(from_pretrained(tiny.path(), "cpu", dtype="float16")[0])
    embedded = model.get_input_embeddings()(tiny.ids).requires_grad_()
    logits = model(inputs_embeds=embedded).logits[0, -1]
    assert model.dtype == logits.dtype == torch.float16
    assert tiny.error(logits.detach()) < 0.02
    (gradient,) = torch.autograd.grad(logits[0], embedded)
    assert gradient.isfinite().all() and gradient[0, -3].any()


def test_the_routers_logits_can_be_recorded():
    tiny = Tiny("qwen3_moe")
    model, _ = from_pretrained(tiny.path("F32"), "cpu")
    found = model(tiny.ids[:, :5], output_router_logits=True).router_logits
    assert [tuple(logits.shape) for logits in found] == [(5, 8)] * 2


@pytest.mark.parametrize("name", ["gemma4_text", *(n for n in OTHERS if "gemma3" not in n)])
def test_the_server_s_forecast_sizes_the_cache_that_the_model_fills(name):
    tiny = Tiny(name)
    model, _ = from_pretrained(tiny.path("F32"), "cpu")
    layers = model(tiny.ids[:, :3], use_cache=True).past_key_values.layers
    # On a GPU, only the recurrent states stay in float32.
    sizes = {"keys": 2, "values": 2, "conv_states": 2, "recurrent_states": 4}
    expected = sum(
        size * part.numel()
        for layer in layers
        for name, size in sizes.items()
        for part in tree_leaves(getattr(layer, name, None))
        if part is not None
    )
    forecast = ServerSizes(read_hparams(Header.read(tiny.path(), None)))
    assert forecast.cache_bytes(3, tokens=3, sequences=0) == expected
