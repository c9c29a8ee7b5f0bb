"""The plain install, from a wheel and from a git URL, used from outside the checkout."""

import os
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import pytest

from testing.checkout import copy_as_on_windows

ROOT = Path(__file__).parents[2]
USE = """
import sys
sys.modules.update(torch=None, cupy=None, transformers=None)
import numpy, qpack, qpack.cli.bench, qpack.cli.generate
from qpack.loaders.gpu.self_tests import listing

assert qpack.__file__.startswith(sys.argv[1])
assert all(kernel.name in kernel.source for kernel in listing.all_kernels())
qpack.convert(sys.argv[2], "m.qpack")
weight = qpack.load("m.qpack", "cpu")["blk.0.ffn_up.weight"]
assert weight.path == "packed" and weight.matmul(numpy.ones(weight.shape[1], "float32")).any()
reply = qpack.LLM("m.qpack", "cpu").generate([{"role": "user", "content": "Every morning"}])
assert reply.text.startswith(" the baker opens the shop")
"""


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    copy = tmp_path_factory.mktemp("repository")
    copy_as_on_windows(copy)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *arguments)
    return copy


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_plain_install_needs_neither_torch_nor_cupy(repository, tmp_path, origin):
    pip, site = [sys.executable, "-m", "pip"], tmp_path / "site"
    options = ["--no-deps", "--no-build-isolation", "--no-index"]
    source = f"git+{repository.as_uri()}"
    if origin == "wheel":
        run(*pip, "wheel", *options, "-w", tmp_path, repository)
        (source,) = tmp_path.glob("qpack_gguf-*.whl")
        names = zipfile.ZipFile(source).namelist()
        assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"qpack"}
    run(*pip, "install", *options, "--target", site, source)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    run(sys.executable, "-c", USE, site, ROOT / "fixtures" / "tiny-llama-Q4_K_M.gguf", **outside)
    assert "intact" in run(site / "bin" / "qpack", "verify", "m.qpack", **outside)
    assert (site / "qpack" / "format_spec" / "SPEC.md").exists()


def test_python_finds_all_of_qpack_in_a_clone_without_links(repository):
    code = "import qpack.converter.convert as module; print(module.__file__)"
    found = run(sys.executable, "-B", "-c", code, cwd=repository)
    assert found.strip() == str(repository / "converter" / "convert.py")


def test_importing_qpack_imports_neither_torch_nor_cupy():
    code = "import sys; from qpack import *; print({'torch', 'cupy'} & sys.modules.keys())"
    assert run(sys.executable, "-c", code, cwd=ROOT).strip() == "set()"


def test_the_demo_runs():
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    printed = run(sys.executable, ROOT / "examples" / "demo.py", env=env)
    assert "from gguf.dequantize" in printed and "  packed " in printed


def test_no_folder_has_over_20_python_files():
    folders = Counter(
        Path(name).parent for name in run("git", "ls-files", "*.py", cwd=ROOT).split()
    )
    assert folders.most_common(1)[0][1] <= 20, folders.most_common(1)
