"""Whatever goes wrong while writing, earlier files stay intact and nothing is left behind."""

import errno
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import qpack
from qpack.format_spec.base.errors import DamageError, UsageError
from tests.support.commands import finish, refusal, run, start
from tests.support.files import forge
from tests.support.files.artifacts import chunks_of, convert, names_in, unpacked
from tests.support.files.raw_gguf import write_mixed

PAUSE_WHILE_WRITING = """
import time
from qpack.converter.output import Output
append = Output.append
def pause(self, data):
    append(self, data)
    if self.position > 40_000:
        print("paused", flush=True)
        time.sleep(100)
Output.append = pause
"""
FILES = ["model.gguf", "model.qpack", "out"]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out").write_text("earlier")
    model = write_mixed(tmp_path / "model.gguf")
    convert(model)
    return model


@pytest.fixture(params=[("convert", "model.gguf"), ("unpack", "model.qpack")], ids=lambda p: p[0])
def command(request, model):
    return (*request.param, "-o", "out", "--force")


def assert_nothing_changed():
    assert Path("out").read_text() == "earlier"
    assert names_in(Path()) == FILES


def signalled(command, number):
    process = start(*command, prelude=PAUSE_WHILE_WRITING)
    assert process.stdout.readline() == "paused\n"
    process.send_signal(number)
    return finish(process)


def test_ctrl_c(command):
    result = signalled(command, signal.SIGINT)
    assert (result.returncode, result.stderr) == (130, "interrupted\n")
    assert_nothing_changed()


@pytest.mark.parametrize("next_output", ["out", "model.qpack"])
def test_the_next_run_clears_what_a_kill_left(command, next_output):
    assert signalled(command, signal.SIGKILL).returncode == -signal.SIGKILL
    assert Path("out").read_text() == "earlier"
    assert len(names_in(Path())) == len(FILES) + 1
    run("convert", "model.gguf", "-o", next_output, "--force")
    assert names_in(Path()) == FILES
    assert unpacked(next_output) == Path("model.gguf").read_bytes()


def test_a_file_that_cannot_grow(command):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))"
    result = finish(start(*command, prelude=limit, env={"PYTHONDONTWRITEBYTECODE": "1"}))
    assert (result.returncode, result.stderr) == (2, "error: cannot write out: File too large\n")
    assert_nothing_changed()


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("pwrite", errno.ENOSPC),
        ("fsync", errno.EIO),
        ("ftruncate", errno.EIO),
        ("open", errno.EROFS),
    ],
)
def test_a_failed_system_call(command, monkeypatch, call, code):
    def fail(*arguments, real=os.open):
        if call == "open" and not arguments[1] & os.O_WRONLY:
            return real(*arguments)
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(os, call, fail)
        assert f"cannot write out: {os.strerror(code)}" in refusal(*command)
    assert_nothing_changed()


def test_a_read_error(command, monkeypatch):
    preadv = os.preadv

    def fail_late(fd, buffers, offset):
        if offset > 40_000:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return preadv(fd, buffers, offset)

    monkeypatch.setattr(os, "preadv", fail_late)
    assert f"cannot read {command[1]}: Input/output error" in refusal(*command)
    assert_nothing_changed()


def test_short_reads_and_writes_lose_nothing(model, monkeypatch):
    preadv, pwrite = os.preadv, os.pwrite
    monkeypatch.setattr(os, "preadv", lambda fd, views, at: preadv(fd, [views[0][:999]], at))
    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: pwrite(fd, data[:777], at))
    assert convert(model, "short").read_bytes() == Path("model.qpack").read_bytes()


def overlapping_conversions(model, second_output, **options):
    """The second starts while the first is half written. Returns both futures."""
    half_written, may_finish = threading.Event(), threading.Event()

    def wait(*_):
        half_written.set()
        assert may_finish.wait(60)

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(qpack.convert, model, "new", progress=wait, **options)
        assert half_written.wait(60)
        second = pool.submit(qpack.convert, model, second_output, arch="sm_70", **options)
        try:
            if second_output == "new":
                with pytest.raises(TimeoutError):
                    second.result(timeout=0.2)
            else:
                second.result(timeout=60)
        finally:
            may_finish.set()
    return first, second


def test_two_forced_conversions_to_one_path_leave_the_later_one_whole(model):
    first, second = overlapping_conversions(model, "new", force=True)
    assert (first.exception(), second.exception()) == (None, None)
    assert forge.read_manifest("new")["target"]["family"] == "row32"
    assert unpacked("new") == model.read_bytes()
    assert names_in(Path()) == sorted([*FILES, "new"])


def test_without_force_the_later_of_two_conversions_is_refused(model):
    first, second = overlapping_conversions(model, "new")
    assert first.exception() is None
    assert isinstance(second.exception(), UsageError)
    assert forge.read_manifest("new")["target"]["family"] == "mma16"
    assert names_in(Path()) == sorted([*FILES, "new"])


def test_clearing_leftovers_spares_a_run_that_is_alive(model):
    first, _ = overlapping_conversions(model, "other")
    assert unpacked(first.result().output) == model.read_bytes()


def test_an_input_named_like_a_leftover_is_spared(model):
    renamed = model.rename(f".qpack-{'0' * 16}.partial")
    run("convert", renamed, "-o", "new")
    assert renamed.exists()


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_the_input_is_never_overwritten(command, link):
    name, content = command[1], Path(command[1]).read_bytes()
    if link:
        link(name, "alias")
    assert "is the input" in refusal(*command[:2], "-o", "alias" if link else name, "--force")
    assert Path(name).read_bytes() == content


def test_a_weightless_artifacts_source_is_an_input_too(model):
    assert "is the input" in refusal(
        "unpack", convert(model, "w", weightless=True), "-o", model, "--force"
    )


def rewrite_keeping_the_time(path):
    before = path.stat()
    # A file's times advance in ticks of a few milliseconds.
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        forge.flip_bit(path, before.st_size - 1)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "one bit": lambda path: forge.flip_bit(path, 50_000),
    "shrinks": lambda path: os.truncate(path, 20_000),
    "grows": lambda path: os.truncate(path, 200_000),
    "keeps its time": rewrite_keeping_the_time,
}


@pytest.mark.parametrize("weightless", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_source_that_changes_during_conversion_is_an_error(model, change, weightless):
    os.utime(model, (1000, 1000))
    pending = [CHANGES[change]]

    def meddle(*_):
        while pending:
            pending.pop()(model)

    with chunks_of(1000), pytest.raises(DamageError, match="changed while it was being read"):
        qpack.convert(model, "out", force=True, weightless=weightless, progress=meddle)
    assert_nothing_changed()


def test_a_source_that_shrinks_while_its_header_is_read_is_an_error(model):
    prelude = f"""
import os
from qpack.format_spec.gguf import header
header._check_version = lambda version: os.truncate({str(model)!r}, 0)
"""
    result = finish(start("convert", model, "-o", "out", "--force", prelude=prelude))
    assert result.returncode == 2
    assert "changed while it was being read" in result.stderr
    assert_nothing_changed()


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o666, 0o750], ids=oct)
def test_a_replaced_file_keeps_its_permissions(command, monkeypatch, mode):
    Path("out").chmod(mode)
    pwrite, while_writing = os.pwrite, set()
    monkeypatch.setattr(
        os,
        "pwrite",
        lambda fd, *a: while_writing.add(os.fstat(fd).st_mode & 0o077) or pwrite(fd, *a),
    )
    run(*command)
    assert (Path("out").stat().st_mode & 0o777, while_writing) == (mode, {mode & 0o077})


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("allowed", [True, False])
def test_it_keeps_its_owner_or_else_opens_to_no_other_group(command, monkeypatch, allowed):
    def refuse(*_):
        raise PermissionError

    os.chown("out", 1234, 5678)
    Path("out").chmod(0o640)
    if not allowed:
        monkeypatch.setattr(os, "fchown", refuse)
    run(*command)
    found = Path("out").stat()
    expected = (1234, 5678, 0o640) if allowed else (0, os.getegid(), 0o600)
    assert (found.st_uid, found.st_gid, found.st_mode & 0o777) == expected


@pytest.mark.parametrize("name", ["newdir/", "newdir/.", "out/", ""])
def test_a_folder_s_name_never_becomes_a_file(command, name):
    assert "is a folder; name a file" in refusal(*command[:2], "-o", name, "--force")
    assert_nothing_changed()
