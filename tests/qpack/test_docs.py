"""Run the examples in the docs."""

import json
import re
import shlex
import shutil
import sys

import pytest
import torch

from qpack.loaders.hf.tokenizer import build
from tests.support.commands import ROOT, run
from tests.support.language_models import FIXTURE
from tests.support.two_ranks import torchrun

PAGE = (ROOT / "docs" / "serving.md").read_text()


def examples(language, page=PAGE):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def beside_a_model(tmp_path, monkeypatch):
    shutil.copy(FIXTURE, tmp_path / "model.gguf")
    monkeypatch.chdir(tmp_path)


def test_the_python_examples(gpu, capsys):
    names = {}
    for code in examples("python"):
        if "torchrun" not in code:
            exec(code, names)
    printed = capsys.readouterr().out
    assert "  packed " in printed and "<|begin|>Once upon a time a\n" in printed
    assert "torch.Size([2, 384]) torch.Size([2])" in printed
    assert "out_features=512, bias=False, Q4_K replayed" in printed
    assert names["down"].weight.grad.abs().sum() > 0


def test_the_python_api_page():
    names = {}
    for code in examples("python", (ROOT / "docs" / "python.md").read_text()):
        exec(code, names)
    assert [names[part].shape for part in "qkv"] == [(2, 256), (2, 128), (2, 128)]
    assert names["cols"] == range(256, 512)


def test_the_readme(gpu, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", gpu.xp)
    run("convert", "model.gguf", "--arch", "sm_90")
    names = {}
    exec(*examples("python", (ROOT / "README.md").read_text()), names)
    assert names["y"].shape == (4, 256) and "  packed " in capsys.readouterr().out


def test_the_commands(gpu):
    (commands,) = examples("sh")
    plain, chat = (run(*shlex.split(line)[1:]) for line in commands.splitlines())
    assert plain.stdout == "Once upon a time a\n" and "replayed" in plain.stderr
    assert json.loads(chat.stdout)["text"].startswith(" the baker opens the shop")


def test_the_torchrun_example(tmp_path, monkeypatch):
    if torch.cuda.device_count() < 2:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (code,) = (code for code in examples("python") if "torchrun" in code)
    (tmp_path / "serve.py").write_text(code)
    story = "Once upon a time a fox found a map, followed the river, and came home with a story."
    assert torchrun("serve.py", cwd=tmp_path).count(story) == 1


def test_the_page_lists_each_pre_tokenizer():
    row = re.search(r"^\| byte-level BPE \|(.*)", PAGE, re.MULTILINE)[1]
    assert re.findall("`(.*?)`", row) == list(build.SPLITTINGS)
