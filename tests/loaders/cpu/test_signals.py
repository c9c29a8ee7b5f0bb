"""A mapped file that is overwritten while a kernel reads it, and other causes of SIGBUS."""

import os
import signal
import subprocess
import sys

import pytest

import qpack
from qpack.loaders.cpu import matrices
from testing.models import random_blocks
from testing.products import activations, make_artifact, same_bits
from tests.support.commands import ROOT

TENSORS = {"w": random_blocks("Q4_K", 512, 1024)}
X = activations(8, 1024, dtype="float32")
_LOAD = """
import faulthandler, mmap, os, resource, signal, sys, numpy, qpack
from qpack.loaders.cpu import matrices
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
path = sys.argv[1]
{before}
weight = qpack.load(path, "cpu", threads=3)["w"]
x = numpy.ones((8, 1024), "float32")
{after}
weight.matmul(x)
"""
# It is put back before the kernel's caller looks again, as when `cp` is fast.
_CUT_DURING_THE_KERNEL = """
def run(*arguments, run=matrices.run):
    content, status = open(path, "rb").read(), os.stat(path)
    os.truncate(path, 0)
    run(*arguments)
    open(path, "wb").write(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
matrices.run, intact_run = run, matrices.run
for _ in range(2):
    try:
        weight.matmul(x)
    except qpack.DamageError as error:
        print(error)
    matrices.run = intact_run
"""
_FAULT_ELSEWHERE = """
with open(path + ".other", "w+b") as file:
    file.truncate(8192)
    pages = mmap.mmap(file.fileno(), 8192)
    file.truncate(0)
    pages[5000]
"""
HANDLERS = {
    "none": {"before": "", "after": ""},
    "earlier": {"before": "faulthandler.enable()", "after": ""},
    "later": {"before": "", "after": "faulthandler.enable()"},
}


def run_after_loading(folder, code, **handlers):
    command = [
        sys.executable,
        "-c",
        _LOAD.format(**handlers) + code,
        make_artifact(folder, TENSORS),
    ]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("handler", HANDLERS)
def test_a_file_that_is_cut_during_a_kernel_is_an_error_from_then_on(tmp_path, handler):
    done = run_after_loading(tmp_path, _CUT_DURING_THE_KERNEL, **HANDLERS[handler])
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("model.qpack changed after it was loaded: it was cut") == 2


@pytest.mark.parametrize("handler", HANDLERS)
def test_a_fault_in_other_memory_still_reaches_its_handler_and_kills(tmp_path, handler):
    done = run_after_loading(tmp_path, _FAULT_ELSEWHERE, **HANDLERS[handler])
    assert done.returncode == -signal.SIGBUS
    assert done.stderr.count("Fatal Python error") == (0 if handler == "none" else 1)


def test_a_signal_that_is_sent_reaches_its_handler(tmp_path):
    handler = "signal.signal(signal.SIGBUS, lambda *_: print('caught'))"
    code = "os.kill(os.getpid(), signal.SIGBUS)\n" + _CUT_DURING_THE_KERNEL
    done = run_after_loading(tmp_path, code, before=handler, after="")
    assert done.stdout.startswith("caught\n") and done.stdout.count("it was cut") == 2


@pytest.mark.parametrize("is_put_back", [False, True])
def test_a_file_that_is_rewritten_during_a_kernel_gives_no_result(
    tmp_path, monkeypatch, is_put_back
):
    path = make_artifact(tmp_path, TENSORS)
    os.utime(path, (0, 0))
    weight, content = qpack.load(path, "cpu")["w"], path.read_bytes()

    def run(*arguments, run=matrices.run):
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), bytes(4096), len(content) - 4096)
            run(*arguments)
            if is_put_back:
                os.pwrite(file.fileno(), content, 0)

    monkeypatch.setattr(matrices, "run", run)
    with pytest.raises(qpack.DamageError, match=r"model\.qpack"):
        weight.matmul(X)


def test_a_file_that_is_replaced_by_a_rename_during_a_kernel_is_still_read(tmp_path, monkeypatch):
    path = make_artifact(tmp_path, TENSORS)
    weight = qpack.load(path, "cpu")["w"]
    expected = weight.matmul(X)

    def run(*arguments, run=matrices.run):
        (tmp_path / "model.gguf").replace(path)
        run(*arguments)

    monkeypatch.setattr(matrices, "run", run)
    assert same_bits(weight.matmul(X), expected)
