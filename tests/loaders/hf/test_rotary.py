"""vLLM's `hf_overrides` may change a configuration's RoPE, and the engine's must then follow it."""

from types import SimpleNamespace

import pytest
import torch
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

import qpack
from qpack.loaders.hf.pretrained import read_config
from qpack.loaders.hf.rotary import rebuild_rotary
from qpack.loaders.models.header import Header
from tests.support.tiny_architectures import tiny_file

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def body_with(override):
    header = Header.read(tiny_file("qwen3"), None)
    config = read_config(header)
    config.rope_parameters |= override
    return SimpleNamespace(config=config, rotary_emb=Qwen3RotaryEmbedding(config)), header


@pytest.mark.parametrize(
    "override",
    [
        {"rope_theta": 777.0},
        {"rope_type": "linear", "factor": 3.0},
        YARN,
        YARN | {"attention_factor": 1.5, "beta_fast": 8.0},
        YARN | {"mscale": 0.7, "mscale_all_dim": 0.3},
    ],
)
def test_an_overridden_rope_is_that_of_transformers(override):
    body, header = body_with(override)
    expected = body.rotary_emb
    rebuild_rotary(body, header, "cpu")
    assert body.rotary_emb is not expected
    torch.testing.assert_close(body.rotary_emb.inv_freq, expected.inv_freq, rtol=1e-6, atol=0)
    assert body.rotary_emb.attention_scaling == pytest.approx(expected.attention_scaling)


def test_a_rope_type_that_no_gguf_has_is_refused():
    body, header = body_with({"rope_type": "dynamic", "factor": 2.0})
    with pytest.raises(qpack.QpackError, match="rope_type is 'dynamic'"):
        rebuild_rotary(body, header, "cpu")
