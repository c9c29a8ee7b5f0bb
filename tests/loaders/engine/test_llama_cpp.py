"""The engine's logits against llama.cpp's, for a tiny model of each architecture."""

import pytest

import qpack
from qpack.loaders.cpu import engine as cpu_engine
from qpack.loaders.operators.base import NumpyProgram
from testing.engines import all_logits, logits_in_chunks, open_engine
from tests.support.llama_cpp import NAMES, OTHERS, Tiny


def assert_has_llama_cpp_s_logits(engine, tiny):
    ids = tiny.ids[0].tolist()
    assert tiny.error(all_logits(engine, ids)[-1]) < tiny.tolerance
    assert tiny.error(logits_in_chunks(engine, ids, [-4, -1])[-1]) < tiny.tolerance


@pytest.mark.parametrize("name", [*NAMES, *OTHERS])
def test_the_numpy_forms(name, monkeypatch):
    monkeypatch.setattr(cpu_engine, "find_compilers", list)
    tiny = Tiny(name)
    with pytest.warns(qpack.FallbackWarning, match="no C\\+\\+ compiler"):
        engine = open_engine(tiny.path())
    assert_has_llama_cpp_s_logits(engine, tiny)


@pytest.mark.parametrize("name", [*NAMES, *OTHERS])
def test_the_kernels_with_no_operator_left_to_numpy(name, monkeypatch):
    tiny = Tiny(name)
    engine = open_engine(tiny.path())
    monkeypatch.delattr(NumpyProgram, "run")
    assert_has_llama_cpp_s_logits(engine, tiny)
