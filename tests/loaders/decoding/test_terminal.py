"""`qpack chat` and `qpack generate` on a pseudo-terminal."""

import os
import pty
import select
import signal
from contextlib import suppress

from tests.loaders.decoding.talking import GREEDY, ON_CPU, talker
from tests.support.commands import start
from tests.support.language_models import FIXTURE, PROMPT, RECITED

# It shows each prompt, and scripts each reply but that to "forever".
PRELUDE = """
from qpack.loaders.decoding import llm
from qpack.loaders.decoding.text import separator
stream = llm.LLM.stream

def showing(self, prompt, **options):
    print(f"PROMPT{prompt.chat!r}", flush=True)
    if "forever" in prompt.chat.rpartition("u:")[2]:
        return stream(self, prompt, **options)
    reply = stream(self, prompt, **options | {"max_new_tokens": 2})
    list(reply)
    reply._said.clear()
    reply._note([separator.ReplyText("hm", True), separator.ReplyText("OK")])
    return reply

llm.LLM.stream = showing
"""
PASTE_ON, LEFT = "\x1b[?2004h", "\x1b[D"


def test_a_session(tmp_path):
    path = talker(tmp_path, max_position_embeddings=1 << 20, num_hidden_layers=1)
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    process = start("chat", path, *GREEDY, prelude=PRELUDE, env={"TERM": "xterm"}, **streams)
    os.close(theirs)

    def read_until(text):
        seen = b""
        while not seen.endswith(text.encode()):
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 1)
        return seen.decode()

    def enter(keys, until=PASTE_ON):
        """What is shown until the editor is ready for the next line."""
        os.write(ours, keys.encode())
        return read_until(until)

    try:
        read_until(PASTE_ON)
        shown = enter(f"13x\x7f{LEFT}2\r")
        assert "PROMPT'u:123;a:'" in shown and "tokens/s; 10 of 1,048,576" in shown
        assert "\x1b[2mhm\x1b[0m" in shown and "\x1b[0mOK\r\n" in shown
        assert {"/clear", "/system", "/bye"} <= set(enter("/help\r").replace("/", " /").split())
        assert "no command /nope" in enter("/nope\r")
        assert "PROMPT" not in enter("dropped\x03")
        enter("/system Be brief\r")
        shown = enter("\x1b[200~4\r\n/5\r6\x1b[201~\r")
        assert r"PROMPT's:Be brief;u:123;a:OK;u:4\n/5\n6;a:'" in shown
        enter("/clear\r")
        assert r"PROMPT's:Be brief;u:/a b\nc;a:'" in enter("/a b\x1b\rc\r")
        enter("forever\r", until="forever;a:'\r\n")
        os.read(ours, 1)
        process.send_signal(signal.SIGINT)
        assert "(cut short: Ctrl-C)" in read_until(PASTE_ON)
        assert "u:forever;a:" in enter("7\r")
        os.write(ours, b"/bye\r")
        assert process.wait(120) == 0
    finally:
        process.kill()
        os.close(ours)


def test_a_long_load_and_a_long_prefill_show_bars_that_go_before_the_text():
    prelude = "from qpack.cli.output import progress; progress._SECONDS_BEFORE_A_BAR = 0"
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    words = ("generate", FIXTURE, "-p", PROMPT, *ON_CPU)
    process = start(*words, prelude=prelude, env={"TERM": "xterm", "COLUMNS": "200"}, **streams)
    os.close(theirs)
    shown = b""
    # Linux reports the end of a pseudo-terminal as an error.
    with suppress(OSError), open(ours, "rb", buffering=0) as screen:
        while chunk := screen.read(4096):
            shown += chunk
    assert process.wait(120) == 0
    before, after = shown.decode().split(PROMPT + RECITED)
    assert f"Loading {FIXTURE}" in before and "Reading the prompt" in before
    assert "\x1b" not in after
