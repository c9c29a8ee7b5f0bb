"""Standard input, with and without -p."""

import json
import os
import subprocess
import sys

import pytest

from tests.loaders.decoding.talking import ON_CPU, piped, prompts_of, talker
from tests.support.commands import ROOT
from tests.support.language_models import TOKENS


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return talker(tmp_path_factory.mktemp("talker"), num_hidden_layers=1)


@pytest.mark.parametrize("form", [b"x\ny\n", b"x\r\ny\r\n", b"\xef\xbb\xbfx\r\ny\r\n"])
def test_piped_text_goes_before_the_prompt_however_it_was_saved(path, monkeypatch, form):
    asked = prompts_of(monkeypatch)
    for options in ([], ["-p", ""], ["-p", "z"], ["-p", "z", "--chat"]):
        piped(form, "generate", path, "-n", 1, *options, *ON_CPU)
    assert asked == ["xĊy", "xĊy", "xĊyĊĠz", "u:xĊyĊĠz;a:"]


@pytest.mark.parametrize("command", ["generate", "chat"])
@pytest.mark.parametrize("nothing", [b"", b"\n", b"\xef\xbb\xbf \r\n"])
def test_an_empty_pipe_is_an_error_unless_there_is_a_prompt(path, monkeypatch, command, nothing):
    asked = prompts_of(monkeypatch)
    assert "standard input is empty" in piped(nothing, command, path, *ON_CPU, status=2).stderr
    piped(nothing, command, path, "-p", "z", "-n", 1, *ON_CPU)
    assert asked == ["z" if command == "generate" else "u:z;a:"]


_IMPATIENT = """
import sys
from qpack.cli import main, text_input
text_input._SECONDS_FOR_A_PIPE = 0
main(["generate", sys.argv[1], "-p", "z", "-n", "1", "--json", "--device", "cpu"])
"""


def in_shell(line, path, **popen):
    """`qpack` in the line generates from the prompt "z", and has no patience with a pipe."""
    command = ["sh", "-c", line.replace("qpack", '"$0" -c "$1" "$2"'), sys.executable, _IMPATIENT]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.Popen([*command, path], env=environment, **pipes, **popen)


def prompt_of(process):
    output = process.stdout.read()
    assert process.wait() == 0, process.stderr.read()
    return "".join(TOKENS[token] for token in json.loads(output)["prompt_tokens"])


# nohup leaves a standard input that cannot be read.
@pytest.mark.parametrize("redirection", ["<&-", "0>/dev/null"])
def test_a_prompt_needs_no_standard_input(path, redirection):
    with in_shell(f"qpack {redirection}", path) as process:
        assert prompt_of(process) == "z"
        assert "standard input" not in process.stderr.read()


def test_a_command_that_pipes_nothing_is_not_passed_over_in_silence(path):
    with in_shell("true | qpack", path) as process:
        assert prompt_of(process) == "z"
        assert "standard input is empty" in process.stderr.read()


def test_a_pipe_that_a_parent_leaves_idle_is_not_waited_for(path):
    with in_shell("qpack; exit $?", path, stdin=subprocess.PIPE) as process:
        assert prompt_of(process) == "z"
        assert "nothing came from standard input" in process.stderr.read()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_slow_command_in_the_same_pipeline_is_waited_for(path):
    with in_shell("cat | qpack", path, stdin=subprocess.PIPE) as process:
        assert process.stderr.readline() == "waiting for standard input\n"
        process.stdin.write("x")
        process.stdin.close()
        assert prompt_of(process) == "xĠz"
