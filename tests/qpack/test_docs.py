"""Run the examples in the docs."""

import re
import shutil

import pytest
import torch

from tests.support.commands import ROOT, run
from tests.support.docs import examples
from tests.support.language_models import FIXTURE, write_model
from tests.support.two_ranks import torchrun

pytestmark = pytest.mark.usefixtures("beside_a_model")
MANUAL = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]


def test_the_python_examples(gpu, capsys):
    names = {}
    for code in examples("docs/transformers.md"):
        if "torchrun" not in code:
            exec(code, names)
    printed = capsys.readouterr().out
    assert "  packed " in printed and "<|begin|>Once upon a time a\n" in printed
    assert "torch.Size([2, 384]) torch.Size([2])" in printed
    assert "out_features=384, bias=False, Q6_K replayed" in printed


@pytest.mark.parametrize("name", ["fixture", "gpt2", "qwen2"])
def test_the_python_api_page_works_on_any_model(tmp_path, name):
    shutil.copy(FIXTURE if name == "fixture" else write_model(tmp_path, name).path, "model.gguf")
    names = {}
    for code in examples("docs/python.md"):
        exec(code, names)
    vocabulary = names["embedding"].shape[0]
    assert names["logits"].shape == (2, vocabulary)
    assert names["rows"] == range((vocabulary + 1) // 2, vocabulary)


def test_the_readmes_commands_need_no_gpu(no_gpu):
    (block,) = (code for code in examples("README.md", "sh") if "qpack convert" in code)
    convert, chat = (line.partition("#")[0].split()[1:] for line in block.splitlines())
    run(*convert)
    assert run(*chat, "-p", "Every morning").stdout.startswith(" the baker opens the shop")


def test_the_manual_has_at_most_18000_words():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 18_000


def test_every_link_leads_somewhere():
    for page in MANUAL:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            headings = re.findall(
                r"(?m)^#+ (.*)", (page.parent / (target or page.name)).read_text()
            )
            anchors = [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
            assert anchor in ["", *anchors], f"{page.name}: {target}#{anchor}"


def test_the_torchrun_example(tmp_path, monkeypatch):
    if torch.cuda.device_count() < 2:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (code,) = (code for code in examples("docs/transformers.md") if "torchrun" in code)
    (tmp_path / "split.py").write_text(code)
    story = "Once upon a time a fox found a map, followed the river, and came home with a story."
    assert torchrun("split.py", cwd=tmp_path).count(story) == 1
