"""How every command behaves towards terminals, pipes and locales."""

import os
import pty
import re
from contextlib import suppress
from pathlib import Path

import pytest

import qpack
from qpack.cli.output import progress
from tests.support.commands import NO_THREADS, ROOT, finish, refusal, run, run_json, start
from tests.support.files import raw_gguf
from tests.support.files.artifacts import convert, convert_mixed, unpacked

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
LONG_NAME = "model.layers." + "very_long_part." * 12 + "weight"


def named(path, name, seed=0):
    text = raw_gguf.value(raw_gguf.STRING, name)
    metadata = [("general.name", text), (name, raw_gguf.value(raw_gguf.UINT8, seed))] * 2
    return raw_gguf.write(path, [raw_gguf.tensor(name, "Q4_K", 1, 256, seed=seed)], metadata)


def on_terminal(*args, stream="stdout", prelude=""):
    """What an 80-column terminal receives."""
    ours, theirs = pty.openpty()
    process = start(
        *args, prelude=prelude, env={"COLUMNS": "80", "TERM": "xterm"}, **{stream: theirs}
    )
    os.close(theirs)
    received = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as screen:
        while data := screen.read(4096):
            received += data
    assert finish(process).returncode == 0
    return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", received.decode())


def test_version():
    assert re.fullmatch(r"qpack .+ \(format 1\.0\)\n", run("--version").stdout)


@pytest.mark.parametrize("command", ["convert", "unpack", "inspect", "verify", "diff"])
def test_help_and_bad_usage(command):
    assert "--json" in run(command, "--help").stdout
    assert "Missing argument" in run(command, status=2).stderr


def test_help_lists_every_command():
    listed = re.findall(r"^  (\w+)  ", run("--help").stdout, re.MULTILINE)
    assert listed == [
        "list",
        "convert",
        "unpack",
        "inspect",
        "verify",
        "check",
        "diff",
        "eval",
        "bench",
        "serve",
        "generate",
        "chat",
        "doctor",
    ]


def test_an_unknown_command_is_bad_usage():
    assert "No such command" in run("display", status=2).stderr


@pytest.mark.parametrize("command", ["inspect", "check", "diff"])
def test_the_file_tools_import_no_gpu_or_serving_library(command):
    models = [ROOT / "fixtures" / "tiny-llama-Q4_K_M.gguf"] * (2 if command == "diff" else 1)
    prelude = "import atexit, sys; atexit.register(lambda: print(*sys.modules))"
    result = finish(start(command, *models, prelude=prelude))
    imported = set(result.stdout.splitlines()[-1].split())
    assert result.returncode == 0 and f"qpack.cli.{command}" in imported
    heavy = {"torch", "cupy", "transformers", "tokenizers", "matplotlib", "qpack.cli.bench"}
    assert not imported & heavy


def test_text_from_a_file_is_never_markup_or_a_control_code(tmp_path):
    name, shown = "[/red]:smile:{0}\x1b[2J\x9b\r\n\u202e", r"[/red]:smile:{0}\x1b[2J\x9b\r\n\u202e"
    a, b = named(tmp_path / "a", name), named(tmp_path / "b", name, seed=1)
    for status, *args in [
        (0, "convert", a, "-o", tmp_path / "a.qpack"),
        (0, "inspect", tmp_path / "a.qpack"),
        (0, "inspect", a, "--tensor", name),
        (0, "inspect", a, "--tensor", name, "--at", "0,0"),
        (2, "inspect", a, "--tensor", name, "--at", "9,9"),
        (1, "diff", a, b, "--values"),
    ]:
        output = run(*args, status=status).output
        assert shown in output
        assert output.replace("\n", "").isprintable()
    assert run_json("inspect", a)["tensors"][0]["name"] == name
    assert run("inspect", a, "--json").stdout.replace("\n", "").isprintable()


def test_a_long_name_stays_on_one_line_in_a_pipe(tmp_path):
    lines = run("inspect", named(tmp_path / "m", LONG_NAME)).stdout.splitlines()
    assert lines[-1].split()[:4] == [LONG_NAME, "1", "x", "256"]
    assert all(line == line.rstrip() for line in lines)


def test_a_long_name_folds_on_a_terminal_and_loses_nothing(tmp_path):
    lines = on_terminal("inspect", named(tmp_path / "m", LONG_NAME)).splitlines()
    assert max(map(len, lines)) <= 80
    assert "".join(line.split()[0] for line in lines[lines.index("Q4_K") + 1 :]) == LONG_NAME


@pytest.mark.parametrize("delay, is_shown", [(0, True), (3600, False)])
def test_a_terminal_gets_a_progress_bar_on_stderr_for_long_work(tmp_path, delay, is_shown):
    model, _ = convert_mixed(tmp_path)
    prelude = f"from qpack.cli.output import progress; progress._SECONDS_BEFORE_A_BAR = {delay}"
    command = ("convert", model, "-o", tmp_path / "out")
    shown = on_terminal(*command, stream="stderr", prelude=f"{NO_THREADS}\n{prelude}")
    assert ("Converting" in shown) == is_shown


def test_long_work_logs_progress_apart_from_the_json(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    _, artifact = convert_mixed(tmp_path)
    assert re.search(r"Verifying: (.+) of \1\n\Z", run("verify", artifact, "--json").stderr)
    assert run_json("verify", artifact)["ok"]


def test_an_ascii_locale_escapes_what_it_cannot_show_and_finds_the_source(tmp_path):
    model = raw_gguf.write(tmp_path / "modèle.gguf", [raw_gguf.tensor("名", "Q4_K", 1, 256)])
    artifact = tmp_path / "é.qpack"
    converted, inspected, verified = (
        finish(start(*args, env=ASCII_LOCALE))
        for args in [
            ("convert", model, "-o", artifact, "--weightless"),
            ("inspect", artifact),
            ("verify", artifact),
        ]
    )
    assert [(r.returncode, r.stderr) for r in (converted, inspected, verified)] == [(0, "")] * 3
    assert r"\u540d" in inspected.stdout
    assert "matches its source" in verified.stdout
    assert artifact.read_bytes() == convert(model, weightless=True).read_bytes()


def test_a_path_that_is_not_utf8_works(tmp_path):
    model = raw_gguf.write_mixed(tmp_path / os.fsdecode(b"caf\xe9.gguf"))
    artifact = model.with_suffix(".qpack")
    assert run_json("convert", model, "-o", artifact)["output"] == str(artifact)
    assert r"caf\udce9.qpack is intact" in run("verify", artifact, "--source", model).stdout


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_ends_quietly_and_is_not_a_no(tmp_path, flags):
    model, _ = convert_mixed(tmp_path)
    reader, writer = os.pipe()
    os.close(reader)
    result = finish(start("diff", model, model, *flags, stdout=writer))
    os.close(writer)
    assert (result.returncode, result.stderr) == (2, "")


def test_a_closed_stderr_does_not_stop_a_conversion(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    model = named(tmp_path / "repeats-a-key", "w")
    result = finish(start("convert", model, "-o", tmp_path / "out", stderr=writer))
    os.close(writer)
    assert (result.returncode, (tmp_path / "out").exists()) == (0, True)


def test_a_full_standard_output_is_a_failed_write(tmp_path):
    model, _ = convert_mixed(tmp_path)
    with Path("/dev/full").open("w") as full:
        result = finish(start("inspect", model, stdout=full))
    assert result.returncode == 2
    assert result.stderr == "error: cannot write to standard output: No space left on device\n"


@pytest.mark.parametrize("closed", [[0], [2], [1], [0, 1, 2]], ids=str)
def test_closed_streams_stop_no_work_and_are_not_a_no(tmp_path, closed):
    model = named(tmp_path / "repeats-a-key", "w")
    expected = 2 if 1 in closed else 0

    def status(*args):
        return finish(start(*args, preexec_fn=lambda: [os.close(fd) for fd in closed])).returncode

    assert status("convert", model, "-o", tmp_path / "out") == expected
    assert unpacked(tmp_path / "out") == model.read_bytes()
    assert (status("inspect", model), status("--help")) == (expected, expected)
    assert (status("verify", "--bad"), status("verify", tmp_path / "lost")) == (2, 2)


@pytest.mark.parametrize("args", [["verify", "--bad"], ["nothing"], [], ["verify", "--help"]])
def test_usage_into_a_closed_pipe_is_an_error(args):
    reader, writer = os.pipe()
    os.close(reader)
    assert finish(start(*args, stdout=writer, stderr=writer)).returncode == 2
    os.close(writer)


def test_a_crash_is_not_a_no():
    prelude = "from qpack.converter import verify; verify.verify = None"
    result = finish(start("verify", __file__, prelude=prelude))
    assert result.returncode == 2 and "TypeError" in result.stderr


@pytest.mark.parametrize("module", ["click", "qpack.format_spec", "numpy", "gguf"])
def test_ctrl_c_during_an_import_gives_no_traceback(tmp_path, module):
    prelude = f"""
import signal, sys
def hook(event, args):
    if event == "import" and args[0] == {module!r}:
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ImportError("as an extension module would report it")
sys.addaudithook(hook)
"""
    result = finish(start("inspect", tmp_path, prelude=prelude))
    assert (result.returncode, result.stderr) == (130, "interrupted\n")


def test_an_error_names_flags_on_the_command_line_and_arguments_in_python(tmp_path):
    model, output = ROOT / "fixtures" / "tiny-llama-Q4_K_M.gguf", tmp_path / "m.qpack"
    qpack.convert(model, output, weightless=True)
    assert refusal("convert", model, "-o", output).endswith("pass --force to replace it\n")
    assert refusal("unpack", output, "-o", tmp_path / "m.gguf").endswith("with --source\n")
    assert "--device is 'tpu'" in refusal("generate", model, "-p", "a", "--device", "tpu")
    with pytest.raises(qpack.QpackError, match="pass force=True to replace it"):
        qpack.convert(model, output)
