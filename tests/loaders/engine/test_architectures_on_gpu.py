"""The engine's logits on a GPU against llama.cpp's, for a tiny model of each architecture."""

import pytest

from testing.engines import logits_in_chunks, open_engine
from tests.support.llama_cpp import NAMES, OTHERS, RECORDED, Tiny
from tests.support.matrix import IS_EXHAUSTIVE

# About twenty roundings to float16.
HALF_TOLERANCE = 1e-2
# The others' settings change nothing that only a GPU does.
SOME_OTHERS = OTHERS if IS_EXHAUSTIVE else ["other/deepseek_v3", "other/gemma4_text"]


@pytest.mark.parametrize("name", [*NAMES, *SOME_OTHERS, *RECORDED])
def test_a_prompt_and_then_a_graph_give_llama_cpp_s_logits(gpu, name):
    """The interpreter takes float32, which shows the least slip, and CUDA float16.

    bfloat16 would tip some of these random routers' choices. So would float16 in the looped model,
    which rounds a token's numbers over a hundred times in a row.
    """
    tiny = Tiny(name)
    is_half = gpu.is_cuda and "loop" not in name
    dtype = "float16" if is_half else "float32"
    with open_engine(tiny.path(), device="cuda", dtype=dtype) as engine:
        logits = logits_in_chunks(engine, tiny.ids[0].tolist(), [-2, -1])
    assert engine.backend.has_graph
    assert tiny.error(logits[-1]) < (HALF_TOLERANCE if is_half else tiny.tolerance)
    is_tiled = any(name.startswith("tiled_attention") for name in gpu.launched)
    assert is_tiled == is_half
