"""The models with random weights have the tensors that their architectures need."""

import ctypes
from dataclasses import replace

import pytest

from qpack.format_spec.store import Store
from qpack.loaders.models.compatibility import can_run
from tests.support.inputs import LLAMA_CPP_PROGRAMS, VOCABULARIES, missing
from tools.shapes import __main__ as shapes
from tools.shapes.models import MODELS

GGML = LLAMA_CPP_PROGRAMS.parent / "lib" / "libggml-base.so"


@pytest.mark.skipif(not (GGML.exists() and VOCABULARIES.is_dir()), reason=missing("llama.cpp"))
def test_a_small_part_of_a_model_can_be_run(tmp_path):
    model = MODELS["qwen3.5-moe"]()
    model.keys.update(block_count=4, expert_count=8)
    model.tensors[:] = [
        with_eight_experts(tensor)
        for tensor in model.tensors
        if not tensor.name.startswith(("blk.4", "blk.5", "blk.6", "blk.7"))
    ]
    shapes.write(tmp_path / "model.gguf", model, ctypes.CDLL(str(GGML)), VOCABULARIES)
    with Store(tmp_path / "model.gguf") as store:
        assert can_run(store) == (True, "")
    (tmp_path / "model.gguf").unlink()


def with_eight_experts(tensor):
    if tensor.name.endswith(("_exps.weight", "ffn_gate_inp.weight")):
        return replace(tensor, shape=(8, *tensor.shape[1:]))
    return tensor
