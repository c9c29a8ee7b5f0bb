"""The engine's logits against llama.cpp's, for a tiny model of each architecture."""

import pytest

import qpack
from qpack.loaders.cpu import engine as cpu_engine
from qpack.loaders.operators.base import NumpyProgram
from testing.engines import all_logits, logits_in_chunks, open_engine
from tests.support.llama_cpp import NAMES, OTHERS, RECORDED, RECORDED_OTHERS, Tiny


def assert_has_llama_cpp_s_logits(engine, tiny):
    ids = tiny.ids[0].tolist()
    assert tiny.error(all_logits(engine, ids)[-1]) < tiny.tolerance
    assert tiny.error(logits_in_chunks(engine, ids, [-4, -1])[-1]) < tiny.tolerance


@pytest.mark.parametrize("name", [*NAMES, *OTHERS, *RECORDED])
def test_the_numpy_forms(name, monkeypatch):
    monkeypatch.setattr(cpu_engine, "find_compilers", list)
    tiny = Tiny(name)
    with pytest.warns(qpack.FallbackWarning, match="no C\\+\\+ compiler"):
        engine = open_engine(tiny.path())
    assert_has_llama_cpp_s_logits(engine, tiny)


@pytest.mark.parametrize("name", [*NAMES, *OTHERS, *RECORDED])
def test_the_kernels_with_no_operator_left_to_numpy(name, monkeypatch):
    tiny = Tiny(name)
    engine = open_engine(tiny.path())
    monkeypatch.delattr(NumpyProgram, "run")
    assert_has_llama_cpp_s_logits(engine, tiny)


@pytest.mark.parametrize("kind", ["F32", "Q4_0"])
@pytest.mark.parametrize("name", [*RECORDED, *RECORDED_OTHERS])
def test_prompts_of_several_pages_of_which_an_indexer_keeps_little(name, kind):
    prompts = [Tiny(name, prompt) for prompt in range(3)]
    engine = open_engine(prompts[0].path(kind), context=512)
    logits = all_logits(engine, prompts[-1].ids[0].tolist())
    for tiny in prompts:
        assert tiny.error(logits[tiny.ids.shape[1] - 1], kind) < tiny.tolerance
