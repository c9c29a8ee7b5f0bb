"""Run the examples in the docs."""

import sys

import pytest
import torch

from tests.support.commands import run
from tests.support.docs import examples
from tests.support.two_ranks import torchrun

pytestmark = pytest.mark.usefixtures("beside_a_model")


def test_the_python_examples(gpu, capsys):
    names = {}
    for code in examples("docs/serving.md"):
        if "torchrun" not in code:
            exec(code, names)
    printed = capsys.readouterr().out
    assert "  packed " in printed and "<|begin|>Once upon a time a\n" in printed
    assert "torch.Size([2, 384]) torch.Size([2])" in printed
    assert "out_features=512, bias=False, Q4_K replayed" in printed


def test_the_python_api_page():
    names = {}
    for code in examples("docs/python.md"):
        exec(code, names)
    assert [names[part].shape for part in "qkv"] == [(2, 256), (2, 128), (2, 128)]
    assert names["cols"] == range(256, 512)


def test_the_readme(gpu, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", gpu.xp)
    run("convert", "model.gguf", "--arch", "sm_90")
    names = {}
    exec(*examples("README.md"), names)
    assert names["y"].shape == (4, 256) and "  packed " in capsys.readouterr().out


def test_the_torchrun_example(tmp_path, monkeypatch):
    if torch.cuda.device_count() < 2:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (code,) = (code for code in examples("docs/serving.md") if "torchrun" in code)
    (tmp_path / "serve.py").write_text(code)
    story = "Once upon a time a fox found a map, followed the river, and came home with a story."
    assert torchrun("serve.py", cwd=tmp_path).count(story) == 1
