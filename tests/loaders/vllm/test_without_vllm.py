"""What `qpack serve` refuses before it imports vLLM, and the entry point under other releases."""

import os
import re
import shutil
import socket
import sys
import tomllib
from importlib import metadata
from types import SimpleNamespace

import pytest

import qpack
from qpack.loaders.gpu.runtime.install import Card
from qpack.loaders.models.architectures import RECORDS, architecture_of
from qpack.loaders.models.compatibility import why_not_on_vllm
from qpack.loaders.models.header import Header
from qpack.loaders.vllm import entry, requirements
from qpack.loaders.vllm.fingerprint import unchanged
from tests.support.commands import ROOT, finish, refusal, run, start
from tests.support.files.forge import chunk_offset, flip_bit
from tests.support.language_models import FIXTURE, write_model
from tests.support.llama_cpp import MORE_CLASSES, NAMES
from tests.support.tiny_architectures import tiny_file
from .models import MODELS, write


def vllm_refusal(model, *options):
    return refusal("serve", model, "--engine", "vllm", *options)


@pytest.fixture
def installed(monkeypatch):
    """Sets the version of vLLM that pip would report, or none."""

    def install(version):
        def look_up(_):
            if version is None:
                raise metadata.PackageNotFoundError
            return version

        monkeypatch.setattr(metadata, "version", look_up)

    return install


@pytest.fixture
def arg_utils(monkeypatch):
    """A module in the place of vLLM's, whose methods give back what they got."""

    class EngineArgs(SimpleNamespace):
        def create_engine_config(self, *others, **options):
            return dict(vars(self)), others, options

    def get_model_path(model, revision=None):
        raise OSError(f"{model} is not cached")

    module = SimpleNamespace(EngineArgs=EngineArgs, get_model_path=get_model_path)
    monkeypatch.setitem(sys.modules, "vllm.engine.arg_utils", module)
    return module


def test_the_pin_is_the_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"vllm=={requirements.VERSION}" in project["optional-dependencies"]["vllm"]


def test_every_architecture_that_is_not_refused_has_a_model_to_test(tmp_path):
    paths = [write(tmp_path / f"{name}.gguf", **model) for name, model in MODELS.items()]
    paths += map(tiny_file, [*NAMES, *MORE_CLASSES])
    tested = {architecture_of(Header.read(path, None)).model_class for path in paths}
    assert tested == {record.model_class for record in RECORDS if record.on_vllm}


@pytest.mark.parametrize(
    ("version", "cause"), [(None, "which is not installed"), ("0.36.0", "not 0.36.0")]
)
@pytest.mark.parametrize("model", [FIXTURE, "org/repo:Q4_K_M"])
def test_serve_says_which_vllm_it_needs(installed, monkeypatch, version, cause, model):
    installed(version)
    # So that nothing can be downloaded first.
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert re.search(rf"needs vLLM 0.35.0, {cause}; .*,vllm\]", vllm_refusal(model))


def test_a_build_of_the_pinned_release_is_taken(installed):
    installed(f"{requirements.VERSION}+cpu")
    assert requirements.require_vllm("this test") is None


def test_serve_refuses_before_any_slow_import(tmp_path):
    prelude = "import sys; sys.modules.update(torch=None, transformers=None, vllm=None)"
    path = write_model(tmp_path, "gpt2").path
    result = finish(start("serve", path, "--engine", "vllm", prelude=prelude))
    assert result.returncode == 2
    assert re.fullmatch(r"error: .* 'gpt2' \(GPT-2\), does not run on vLLM; .*\n", result.stderr)


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"metadata": {"tokenizer.ggml.model": None}}, [], "tokenizer"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, [], "lacks the tensor 'blk.1.ffn_up.weight'"),
        ({}, ["--tensor-parallel-size", 3], "3 ranks cannot share its 4 heads"),
        ({}, ["-tp", 8], "8 ranks cannot share its 4 heads"),
        ({}, ["--device", "tpu"], "--device is 'tpu'"),
    ],
)
def test_serve_names_the_cause(tmp_path, changes, options, cause):
    assert cause in vllm_refusal(write_model(tmp_path, **changes).path, *options)


NGRAM = """--speculative-config '{"method": "ngram", """


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--cpu-offload-gb 4", "--gpu-memory SIZE"),
        ("--cpu_offload_gb=4", "--gpu-memory SIZE"),
        ("-ngl 99", "--gpu-memory SIZE"),
        ("--n-cpu-moe 8", "--gpu-memory SIZE"),
        ("-c 4096", "use --context"),
        ("--draft small.gguf", "vLLM cannot honour --draft small.gguf"),
        ("--lora adapter.gguf", "vLLM cannot honour --lora"),
        ("--cache-memory 1GiB", "vLLM cannot honour --cache-memory"),
        ("--revision main", "org/repo@REVISION"),
        ("-q fp8", "with --quantization fp8: qpack loads the weights itself"),
        ("--load-format gguf", "qpack loads the weights itself"),
        ("--runner pooling", "only text generation"),
        ("--enable-eplb --enforce-eager", "with --enable-eplb: "),
        ("--model-impl vllm", "only on --model-impl transformers"),
        ("--enable-lora --lora-target-modules experts", "cannot apply LoRA to qpack's experts"),
        (
            '--speculative-config {"method":"mtp"}',
            f"no MTP layers; n-gram speculation needs none: {NGRAM}",
        ),
        ("--speculative-config.method qwen3_next_mtp", "no MTP layers"),
        ("--spec-method mtp --spec-tokens 1", "no MTP layers"),
        ('-sc {"model":"org/draft"}', "no draft model"),
        ("--spec-tokens 3", "no draft model"),
    ],
)
def test_serve_refuses_an_option_with_the_reason_and_without_vllm(installed, options, reason):
    installed(None)
    assert reason in vllm_refusal(FIXTURE, *options.split())


@pytest.mark.parametrize(
    "options",
    [
        "--cpu-offload-gb 0 --quantization qpack --max-model-len -1 --no-enable-eplb",
        '--speculative-config {"method":"ngram","num_speculative_tokens":4}',
        "-sc.method=ngram -sc.num_speculative_tokens 4 -cc.mode 0",
        "--spec-model ngram --spec-tokens 4",
    ],
)
def test_serve_passes_other_options_on(installed, options):
    installed(None)
    assert "which is not installed" in vllm_refusal(FIXTURE, *options.split())


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("gemma4_text", ["-pp", 2], "between the stages of a pipeline"),
        ("other/gemma4_text", ["-tp", 2], "its 4 heads and 1 key and value heads"),
        ("other/qwen3_next", ["-tp", 4], "its 2 linear attention heads"),
        ("gpt_oss", ["--chat-template", "chat.jinja"], "with Harmony"),
    ],
)
def test_serve_refuses_what_an_architecture_cannot_do(tmp_path, monkeypatch, name, options, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    assert cause in vllm_refusal(tiny_file(name), *options)


@pytest.mark.parametrize(
    ("cards", "version", "cause"),
    [
        ([Card("Tesla V100", 70, "580.95")], "0.35.0", "sm_75 or later, and Tesla V100 is sm_70"),
        ([Card("H100", 90, "570.86")], "0.35.0", "driver 580 or later, not 570.86"),
        ([Card("H100", 90, "570.86")], "0.36.0+cu129", "not 0.36.0"),
        ([Card("Tesla V100", 70, "580.95"), Card("H100", 90, "580.95")], "0.36.0", "not 0.36.0"),
    ],
)
def test_serve_checks_the_gpu_before_it_imports_vllm(installed, monkeypatch, cards, version, cause):
    installed(version)
    monkeypatch.setattr(requirements, "list_cards", lambda: cards)
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert cause in vllm_refusal(FIXTURE)


def test_a_fingerprint_tells_another_file_from_a_copy_on_another_machine(tmp_path, monkeypatch):
    path = str(shutil.copyfile(FIXTURE, tmp_path / "model.gguf"))

    def check(expected, action=lambda: None):
        with unchanged(path, None, expected) as found:
            action()
        return found

    def replace():
        os.replace(shutil.copyfile(FIXTURE, tmp_path / "copy"), path)

    first = check(None)
    assert check(first) == first
    with pytest.raises(qpack.QpackError, match="changed while the server was starting"):
        check(first, replace)
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    check(first)
    write(path, **MODELS["llama"])
    with pytest.raises(qpack.QpackError, match="changed while the server was starting"):
        check(first)


def test_serve_refuses_a_routers_bias(tmp_path):
    path = write(tmp_path / "model.gguf", **MODELS["mixtral"] | {"biased": ["ffn_gate_inp"]})
    assert "its routers have a bias" in vllm_refusal(path)


def test_the_verdict_is_serves_own(tmp_path):
    assert why_not_on_vllm(Header.read(FIXTURE, None)) is None
    path = write_model(tmp_path, "gpt2").path
    assert why_not_on_vllm(Header.read(path, None)) in vllm_refusal(path)


def test_serve_finds_a_damaged_weight(tmp_path):
    qpack.convert(FIXTURE, path := tmp_path / "model.qpack")
    flip_bit(path, chunk_offset(path, "blk.0.ffn_up.weight"))
    assert "blk.0.ffn_up.weight" in vllm_refusal(path)


def test_serve_needs_a_whole_file_and_first(tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(FIXTURE.read_bytes()[:-4096])
    assert "cut.gguf" in vllm_refusal(cut)
    assert "cannot read" in vllm_refusal(tmp_path / "absent.qpack")
    assert "MODEL must come before" in refusal("serve", "--api-key", "key", FIXTURE)


@pytest.mark.parametrize("option", ["-h", "--help"])
def test_serves_help(option):
    assert "--tensor-parallel-size" in run("serve", option).stdout


@pytest.mark.parametrize(
    "given", [{"model": "org/repo"}, {"model": "model.gguf", "quantization": "gguf"}, {}]
)
def test_another_release_gets_its_own_models_unchanged(installed, arg_utils, given):
    installed("9.0")
    entry.register()
    once = arg_utils.EngineArgs.create_engine_config
    entry.register()
    assert arg_utils.EngineArgs.create_engine_config is once
    assert arg_utils.EngineArgs(**given).create_engine_config(1, b=2) == (given, (1,), {"b": 2})
    with pytest.raises(OSError, match="org/repo is not cached"):
        arg_utils.get_model_path("org/repo")


@pytest.mark.parametrize(
    "given", [{"model": "model.qpack"}, {"model": "model.gguf", "quantization": "qpack"}]
)
def test_another_release_refuses_ours(installed, arg_utils, given):
    installed("9.0")
    entry.register()
    with pytest.raises(qpack.QpackError, match=r"needs vLLM 0\.35\.0, not 9\.0"):
        arg_utils.EngineArgs(**given).create_engine_config()


@pytest.mark.parametrize("module", [None, SimpleNamespace()])
def test_a_release_without_the_hooks_is_not_touched(monkeypatch, module):
    monkeypatch.setitem(sys.modules, "vllm.engine.arg_utils", module)
    entry.register()
    assert not getattr(module, "__dict__", None)
