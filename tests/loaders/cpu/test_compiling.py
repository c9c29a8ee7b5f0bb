"""Instruction sets, compilers, the cache of libraries, and the fallback to NumPy."""

import os
import shlex
import shutil
import sys
import threading
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from click.testing import CliRunner

import qpack
from qpack.cli import main
from qpack.loaders.cpu import catalog, engine, program
from qpack.loaders.cpu.compiler import Compiler, find_compilers
from qpack.loaders.cpu.machine import instruction_sets
from qpack.loaders.cpu.machine.instruction_sets import INSTRUCTION_SETS, supported_instruction_sets
from qpack.loaders.operators.batch import KvLayer
from testing.models import random_blocks
from testing.products import activations, true_product
from tests.support.commands import run_json
from tests.support.cpu import LIMITS, load_on_cpu, worst_error

BLOCKS, X = random_blocks("Q8_0", 20, 64), activations(3, 64, dtype="float32")
# Between them: mins, groups of 16, 8-bit codes, a lookup of nibbles, raw blocks with a codebook.
VARIED = ["q4_k/mma16", "q6_k/mma16", "q8_0/mma16", "iq4_nl/mma16", "iq2_xxs/raw", "float16"]
NATIVE, *SLOWER = supported_instruction_sets()
HERE = {one.name for one in (NATIVE, *SLOWER)}
NOT_HERE = [one for one in INSTRUCTION_SETS if one.name not in HERE]
SYSTEM = find_compilers()[0]
SEVEN = 'extern "C" __attribute__((visibility("default"))) int f() { return 7; }'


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
    cross = ziglang()
    latent = KvLayer(1, 40, 32, "float16", values_are_keys=True)
    matmul = catalog.matmul_source("iq4_nl/mma16", "int8")
    for source in (matmul, catalog.operators_source(), catalog.attention_source(latent)):
        assert cross.build(source, instructions)[:4] == b"\x7fELF"


@pytest.mark.matrix
def test_ziglang_stands_in_for_a_missing_compiler(tmp_path, monkeypatch):
    ziglang()
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_multiplies(load_on_cpu(tmp_path, {"w": BLOCKS}))
    assert engine.find_engine().compiler.name == "ziglang"
    assert_runs_the_engine_s_operators(engine.find_engine())


def fake_compiler(folder, refusal):
    """The system's compiler, which fails as an assembler does if the shell's `refusal` holds."""
    script = folder / "fake-c++"
    script.write_text(
        f'#!/bin/sh\necho >> "$0.calls"\nif {refusal}; then\n'
        "  printf 'a.s: Assembler messages:\\na.s:1: Error: no such instruction\\n' >&2; exit 1\n"
        f'fi\nPATH={shlex.quote(os.environ["PATH"])} exec {shlex.join(SYSTEM.command)} "$@"\n'
    )
    script.chmod(0o755)
    return Compiler("fake-c++", (str(script),), str(script))


def calls_of(fake):
    return Path(f"{fake.program}.calls").read_text().count("\n")


def seven_from(own, tests=None):
    (library,) = own.libraries([SEVEN], tests)
    return library.f()


@pytest.mark.parametrize("broken", [False, True], ids=["missing", "broken"])
def test_with_no_compiler_numpy_takes_over_with_one_warning(fresh, tmp_path, monkeypatch, broken):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    monkeypatch.setenv("CXX", fake_compiler(tmp_path, "true").program if broken else "")
    monkeypatch.setenv("PATH", str(tmp_path))
    tensors = {"w": BLOCKS, "other": random_blocks("Q4_K", 16, 256)}
    with pytest.warns(qpack.FallbackWarning, match=r"install g\+\+.*\[compiler\].*NumPy") as caught:
        model = load_on_cpu(tmp_path, tensors)
    assert len(caught) == 1 and model.report.instruction_set is None
    assert ("Error: no such instruction" in str(caught[0].message)) == broken
    assert [(t.path, t.fallback) for t in model.report.tensors] == [("raw", True)] * 2
    assert_multiplies(model)
    cpu = run_json("doctor", "--device", "cpu", status=1)["findings"][-1]
    assert (cpu["ok"], "NumPy" in cpu["found"], "[compiler]" in cpu["fix"]) == (False, True, True)


def test_the_next_compiler_comes_before_the_next_instruction_set(fresh, tmp_path):
    fake = fake_compiler(tmp_path, "true")
    own = engine.CpuEngine([fake, SYSTEM], NATIVE, *SLOWER)
    with pytest.warns(qpack.QpackWarning, match="since fake-c.*Error: no such instruction"):
        assert seven_from(own) == 7
    assert (own.compiler, own.instructions) == (SYSTEM, NATIVE)
    # A later run neither waits for the failure again, nor complains.
    assert seven_from(engine.CpuEngine([fake, SYSTEM], NATIVE, *SLOWER)) == 7
    assert calls_of(fake) == 1


def test_an_instruction_that_is_refused_leads_to_the_next_set(fresh, tmp_path, monkeypatch):
    newest = replace(NATIVE, name="newest", flags=(*NATIVE.flags, "-DNEWEST"))
    fake = fake_compiler(tmp_path, 'echo "$@" | grep -q NEWEST && grep -q q8_0 -i kernel.cpp')
    monkeypatch.setattr(engine, "find_compilers", lambda: [fake])
    monkeypatch.setattr(engine, "supported_instruction_sets", lambda: [newest, NATIVE])
    monkeypatch.setattr(engine, "_engine_of", cache(engine.CpuEngine))
    with pytest.warns(qpack.FallbackWarning, match=f"slower {NATIVE.name}.*no such instruction"):
        model = load_on_cpu(tmp_path, {"w": BLOCKS})
    assert (model.report.instruction_set, model["w"].path) == (NATIVE.name, "packed")
    assert_multiplies(model)


@pytest.mark.filterwarnings("ignore::qpack.QpackWarning")
def test_a_failure_is_forgotten_after_a_day(fresh, tmp_path):
    fake = fake_compiler(tmp_path, '[ ! -e "$0.mended" ]')
    seven_from(engine.CpuEngine([fake, SYSTEM], NATIVE))
    Path(f"{fake.program}.mended").touch()
    (failure,) = (tmp_path / "cache").rglob("*.failed")
    os.utime(failure, (0, time.time() - 25 * 3600))
    seven_from(own := engine.CpuEngine([fake, SYSTEM], NATIVE))
    assert own.compiler == fake


@pytest.mark.filterwarnings("ignore::qpack.QpackWarning")
def test_a_failure_on_a_full_disk_is_not_remembered(fresh, tmp_path, monkeypatch):
    fake = fake_compiler(tmp_path, '[ ! -e "$0.mended" ]')
    full = shutil.disk_usage(tmp_path)._replace(free=4096)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    seven_from(own := engine.CpuEngine([fake, SYSTEM], NATIVE))
    assert own.compiler == SYSTEM
    Path(f"{fake.program}.mended").touch()
    seven_from(own := engine.CpuEngine([fake, SYSTEM], NATIVE))
    assert own.compiler == fake


def test_a_library_that_fails_its_self_test_comes_from_the_next_compiler(fresh):
    wrong = replace(SYSTEM, command=(*SYSTEM.command, "-Dreturn=return-"))
    tested = []
    test = engine.SelfTest("seven", lambda library: tested.append(library) or library.f() == 7)
    with pytest.warns(qpack.QpackWarning, match="kernel for seven.*failed its self-test"):
        assert seven_from(engine.CpuEngine([wrong, SYSTEM], NATIVE), {SEVEN: test}) == 7
    assert seven_from(engine.CpuEngine([wrong, SYSTEM], NATIVE), {SEVEN: test}) == 7
    assert len(tested) == 2


def test_an_interrupted_compiler_is_no_reason_to_try_the_next(fresh, tmp_path):
    script = tmp_path / "interrupted.py"
    script.write_text("raise KeyboardInterrupt")
    interrupted = Compiler("interrupted", (sys.executable, str(script)), str(script))
    with pytest.raises(KeyboardInterrupt):
        seven_from(engine.CpuEngine([interrupted, SYSTEM], NATIVE))


def test_a_kernel_that_is_wrong_is_never_used(tmp_path, monkeypatch):
    source = catalog.matmul_source
    monkeypatch.setattr(engine, "_engine_of", lambda *_: engine.CpuEngine([SYSTEM], NATIVE))
    monkeypatch.setattr(
        catalog, "matmul_source", lambda *key: source(*key).replace("1 / 254.f", "1 / 2540.f")
    )
    with pytest.warns(qpack.FallbackWarning, match="q8_0/mma16.*failed its self-test"):
        assert_multiplies(load_on_cpu(tmp_path, {"w": BLOCKS}))


def test_a_library_is_built_once_for_each_cpu_and_again_if_it_is_damaged(
    fresh, tmp_path, monkeypatch
):
    fake = fake_compiler(tmp_path, "false")

    def builds(instructions):
        assert seven_from(engine.CpuEngine([fake], instructions)) == 7
        return calls_of(fake)

    assert [builds(NATIVE), builds(NATIVE)] == [1, 1]
    (path,) = (tmp_path / "cache").rglob("*.so")
    damaged = path.read_bytes()[:1000]
    path.unlink()
    path.write_bytes(damaged)
    assert builds(NATIVE) == 2
    assert builds(replace(NATIVE, features=("another",))) == 3
    monkeypatch.setenv("XDG_CACHE_HOME", str(path / "not a folder"))
    assert builds(NATIVE) == 4


def test_a_cached_file_that_cannot_be_replaced_leaves_no_litter(fresh, tmp_path):
    seven_from(engine.CpuEngine([SYSTEM], NATIVE))
    (path,) = (tmp_path / "cache").rglob("*.so")
    path.unlink()
    path.mkdir()
    assert seven_from(engine.CpuEngine([SYSTEM], NATIVE)) == 7
    assert set(path.parent.iterdir()) == {path, path.with_suffix(".checksum")}


def test_libraries_are_compiled_side_by_side(fresh, monkeypatch):
    meeting, build = threading.Barrier(3, timeout=60), Compiler.build

    def build_with_the_others(*arguments):
        meeting.wait()
        return build(*arguments)

    monkeypatch.setattr(Compiler, "build", build_with_the_others)
    monkeypatch.setattr(engine, "usable_cpus", lambda: 3)
    monkeypatch.setattr(engine, "available_memory", lambda: 1 << 40)
    sources = [SEVEN.replace("7", digit) for digit in "123"]
    libraries = engine.CpuEngine([SYSTEM], NATIVE).libraries(sources)
    assert [library.f() for library in libraries] == [1, 2, 3]


def test_only_a_first_run_says_that_it_is_compiling(fresh):
    first, second = (CliRunner().invoke(main, ["doctor", "--device", "cpu"]) for _ in range(2))
    assert first.stderr.count("compiling") == 1 and "compiling" not in first.stdout
    assert second.stderr == ""


def test_a_cxx_that_is_no_command_is_ignored(monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    usual = find_compilers()
    monkeypatch.setenv("CXX", "g++ '")
    with pytest.warns(qpack.QpackWarning, match=r"ignoring \$CXX.*no closing quotation"):
        assert find_compilers() == usual


def test_doctor_reports_the_cpus_path():
    findings = run_json("doctor", "--device", "cpu")["findings"]
    (cpu,) = (finding for finding in findings if finding["subject"] == "CPU")
    assert cpu["ok"] and NATIVE.name in cpu["found"]


@pytest.mark.parametrize(
    "name, is_amd", [("AMD Ryzen 7 7700X", True), ("Intel(R) Core(TM) i7-12700", False)]
)
def test_only_amds_cpus_get_non_temporal_prefetches(monkeypatch, name, is_amd):
    monkeypatch.setattr(instruction_sets, "cpu_name", lambda: name)
    assert {"-DAMD_CPU" in one.flags for one in supported_instruction_sets()} == {is_amd}
