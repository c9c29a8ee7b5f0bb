"""Instruction sets, compilers, the cache of libraries, and the fallback to NumPy."""

import platform
import sys
from dataclasses import replace

import pytest

import qpack
from qpack.loaders.cpu import catalog, compiler, engine, program
from qpack.loaders.cpu.compiler import Compiler, find_compilers
from qpack.loaders.cpu.instruction_sets import INSTRUCTION_SETS, supported_instruction_sets
from qpack.loaders.operators.batch import KvLayer
from tests.support.commands import run_json
from tests.support.cpu import LIMITS, load_on_cpu, worst_error
from tests.support.models import random_blocks
from tests.support.products import activations, true_product

BLOCKS, X = random_blocks("Q8_0", 20, 64), activations(3, 64, dtype="float32")
# Between them: mins, groups of 16, 8-bit codes, a lookup of nibbles, raw blocks with a codebook.
VARIED = ["q4_k/mma16", "q6_k/mma16", "q8_0/mma16", "iq4_nl/mma16", "iq2_xxs/raw", "float16"]
NATIVE, *SLOWER = supported_instruction_sets()
NOT_HERE = [one for one in INSTRUCTION_SETS if one not in (NATIVE, *SLOWER)]


def by_name(instruction_sets):
    return pytest.mark.parametrize("instructions", instruction_sets, ids=lambda one: one.name)


def ziglang():
    pytest.importorskip("ziglang")
    return find_compilers()[-1]


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    """No engine yet, and an empty cache."""
    monkeypatch.setattr(engine, "_engine_of", engine.CpuEngine)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def assert_multiplies(model):
    assert worst_error(model["w"].matmul(X), true_product(X, BLOCKS.values)) < LIMITS["exact"]


def assert_runs_the_engine_s_operators(own):
    shapes = [KvLayer(1, 80, 80, "float16"), KvLayer(1, 40, 32, "float32", values_are_keys=True)]
    attentions = [program.attention_test(own.driver, shape) for shape in shapes]
    for source, test in [program.operators_test(own.driver), *attentions]:
        assert test.passes(*own.libraries([source]))


@pytest.mark.matrix
@by_name(SLOWER)
def test_the_slower_instruction_sets_of_this_cpu_pass_the_self_tests(instructions):
    own = engine.CpuEngine(find_compilers(), instructions)
    assert all(own.kernel(format, "int8") for format in VARIED)
    assert own.kernel("q4_k/mma16", "exact")
    assert_runs_the_engine_s_operators(own)


@pytest.mark.matrix
@by_name(NOT_HERE)
def test_the_other_instruction_sets_compile(instructions):
    zig = ziglang()
    command = [
        word.replace(platform.machine() + "-linux", instructions.machine + "-linux")
        for word in zig.command
    ]
    cross = Compiler(zig.name, tuple(command), zig.program)
    assert (
        cross.build(catalog.matmul_source("iq4_nl/mma16", "int8"), instructions)[:4] == b"\x7fELF"
    )


@pytest.mark.matrix
def test_ziglang_stands_in_for_a_missing_compiler(tmp_path, monkeypatch):
    ziglang()
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_multiplies(load_on_cpu(tmp_path, {"w": BLOCKS}))
    assert engine.find_engine().compiler.name == "ziglang"
    assert_runs_the_engine_s_operators(engine.find_engine())


@pytest.mark.parametrize("broken", [False, True], ids=["missing", "broken"])
def test_with_no_compiler_numpy_takes_over_with_one_warning(fresh, tmp_path, monkeypatch, broken):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    monkeypatch.setenv(*(("CXX", "false") if broken else ("PATH", str(tmp_path))))
    tensors = {"w": BLOCKS, "other": random_blocks("Q4_K", 16, 256)}
    with pytest.warns(qpack.FallbackWarning, match=r"install g\+\+.*\[compiler\].*NumPy") as caught:
        model = load_on_cpu(tmp_path, tensors)
    assert len(caught) == 1 and model.report.instruction_set is None
    assert [(t.path, t.fallback) for t in model.report.tensors] == [("raw", True)] * 2
    assert_multiplies(model)
    cpu = run_json("doctor", status=1)["findings"][-1]
    assert (cpu["ok"], "NumPy" in cpu["found"], "[compiler]" in cpu["fix"]) == (False, True, True)


def test_a_kernel_that_is_wrong_is_never_used(tmp_path, monkeypatch):
    source = catalog.matmul_source
    monkeypatch.setattr(engine, "_engine_of", engine.CpuEngine)
    monkeypatch.setattr(
        catalog, "matmul_source", lambda *key: source(*key).replace("step /= 254", "step /= 2540")
    )
    with pytest.warns(qpack.FallbackWarning, match="q8_0/mma16.*failed its self-test"):
        assert_multiplies(load_on_cpu(tmp_path, {"w": BLOCKS}))


def test_a_library_is_built_once_for_each_cpu_and_again_if_it_is_damaged(
    fresh, tmp_path, monkeypatch
):
    built, build, own = [], Compiler.build, find_compilers()[0]
    monkeypatch.setattr(Compiler, "build", lambda *given: built.append(given) or build(*given))

    def builds(instructions):
        assert (
            own.load(
                'extern "C" __attribute__((visibility("default"))) int f() { return 7; }',
                instructions,
            ).f()
            == 7
        )
        return len(built)

    assert [builds(NATIVE), builds(NATIVE)] == [1, 1]
    (path,) = (tmp_path / "cache").rglob("*.so")
    damaged = path.read_bytes()[:1000]
    path.unlink()
    path.write_bytes(damaged)
    assert builds(NATIVE) == 2
    assert builds(replace(NATIVE, features=("another",))) == 3
    monkeypatch.setattr(compiler, "cache_folder", lambda: path / "not a folder")
    assert builds(NATIVE) == 4


def test_doctor_reports_the_cpus_path():
    cpu = run_json("doctor", status=1)["findings"][-1]
    assert (cpu["subject"], cpu["ok"]) == ("CPU", True) and NATIVE.name in cpu["found"]
