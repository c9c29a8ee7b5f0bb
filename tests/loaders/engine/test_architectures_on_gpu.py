"""The engine's logits on a GPU against llama.cpp's, for a tiny model of each architecture."""

import pytest

from qpack.loaders.engine.engine import Feed
from testing.engines import logits_in_chunks, open_engine
from testing.products import relative_error
from tests.loaders.engine.texts import text
from tests.support.cpu import worst_error
from tests.support.llama_cpp import NAMES, OTHERS, RECORDED, Tiny
from tests.support.matrix import IS_EXHAUSTIVE

# About twenty roundings to float16.
HALF_TOLERANCE = 1e-2
# The others' settings change nothing that only a GPU does.
SOME_OTHERS = ["other/deepseek_v3", "other/gemma4_text", "other/lfm2_moe"]


@pytest.mark.parametrize("name", [*NAMES, *(OTHERS if IS_EXHAUSTIVE else SOME_OTHERS), *RECORDED])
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


def test_qwen3_vl_gives_llama_cpp_s_logits(gpu, tmp_path):
    tiny = Tiny("qwen3_moe")
    keys = {"rope.dimension_sections": [24, 20, 20, 0], "rope.freq_base": 5e6}
    path = tiny.changed(tmp_path, keys, architecture="qwen3vlmoe")
    tiny.ids = tiny.ids[:, :6]
    with open_engine(path, device="cuda", dtype="float32") as engine:
        logits = logits_in_chunks(engine, tiny.ids[0].tolist(), [-1])
    assert relative_error(logits[-1], tiny.ask_llama_cpp(path)) < tiny.tolerance


@pytest.mark.parametrize("name", ["recorded/qwen4_exp_text", "recorded/inkling2_loop_text"])
def test_a_sequence_its_fork_and_a_new_one_share_a_step_as_on_the_cpu(gpu, name):
    """The fork parts inside one of the indexer's blocks, after it has begun to drop some."""

    def logits_of(engine):
        sequence = engine.new_sequence()
        engine.logits([Feed(sequence, text(22), 0)])
        sequences = [sequence, sequence.fork(22), engine.new_sequence()]
        endings = [text(3, seed) for seed in (1, 2, 3)]
        return engine.logits(map(Feed, sequences, endings))

    path = Tiny(name).path()
    with open_engine(path, device="cuda", dtype="float32") as engine:
        assert worst_error(logits_of(engine), logits_of(open_engine(path))) < 1e-4
