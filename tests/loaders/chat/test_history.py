"""Saved chats, and the commands of `qpack chat`."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from qpack.system import files
from tests.loaders.decoding.talking import GREEDY, TEMPLATE, piped, prompts_of, talker
from tests.support.commands import ROOT

GOLDEN = ROOT / "fixtures" / "chats" / "first-release.json"
FILE = Path("chat.json")
HISTORY = ("--history", FILE)
EARLIER = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "x"}]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("talker")
    return talker(folder, num_hidden_layers=1, max_position_embeddings=2048)


@pytest.fixture
def chat(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def converse(lines, *options, status=0):
        return piped(lines, "chat", path, "-n", 2, *GREEDY, *options, status=status)

    return converse


@pytest.fixture
def asked(monkeypatch):
    return prompts_of(monkeypatch)


def saved(name=FILE):
    return json.loads(Path(name).read_bytes())


def turn(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def test_a_resumed_chat_goes_on_as_if_it_had_never_ended(chat):
    first, second = chat("é\n2\n", "--system", "S").stdout.splitlines()
    chat("é\n", "--system", "S", *HISTORY)
    assert chat("2\n", *HISTORY).stdout == f"{second}\n"
    assert saved() == [{"role": "system", "content": "S"}, *turn("é", first), *turn("2", second)]
    assert os.listdir() == [FILE.name] and FILE.stat().st_mode & 0o777 == 0o600


def test_the_first_releases_saved_chat_opens_and_loses_nothing(chat, asked):
    """If this fails, fix the code, never the file."""
    assert hashlib.sha256(GOLDEN.read_bytes()).hexdigest().startswith("d55baadc62d8c4cb")
    shutil.copy(GOLDEN, FILE)
    answer = chat("Thanks\n", *HISTORY).stdout.strip()
    assert saved() == [*saved(GOLDEN), *turn("Thanks", answer)]
    said = ["Answer briefly", "Which lake", "Baikal", "How deep", "1642", "1,642 m", "Thanks"]
    places = [asked[0].index(text.replace(" ", "Ġ")) for text in said]
    assert places == sorted(places)


def test_a_file_from_windows_or_javascript_is_the_same_chat(chat, asked):
    messages = [EARLIER[0] | {"title": "\ud83d"}, EARLIER[1]]
    FILE.write_text(json.dumps(messages, indent=1), "utf-8-sig", newline="\r\n")
    chat("2\n", *HISTORY)
    assert asked == ["u:1;a:x;u:2;a:"] and saved()[:2] == messages


def test_turns_that_leave_the_context_stay_in_the_file(chat, asked):
    chat("1\n2\n3\n4\n", "--context", 20, *HISTORY)
    chat("5\n", "--context", 20, *HISTORY)
    assert [message["content"] for message in saved()[::2]] == list("12345")
    assert asked[-1].startswith("u:4;")


def test_a_question_that_was_saved_unanswered_joins_the_next(chat, asked):
    strict = "{{ raise_exception('alternate') if messages | length is even else '' }}"
    Path("template").write_text(strict + TEMPLATE)
    FILE.write_text(json.dumps(EARLIER[:1]))
    chat("2\n", "--chat-template", "template", *HISTORY)
    assert asked == ["u:1ĊĊ2;a:"] and len(saved()) == 3


@pytest.mark.parametrize(
    "content",
    [b'[{"role": "user", "con', b'{"messages": []}', b"[1]", b"[{}]", b"[" * 10**5, b"\xff\xfe[\0"],
    ids=range(6),
)
def test_a_file_that_is_no_chat_is_refused_and_left_alone(chat, asked, content):
    FILE.write_bytes(content)
    for line, options in [("1", HISTORY), (f"/load {FILE}", ()), (f"/save {FILE}", ())]:
        assert f"error: {FILE} is not" in chat(f"{line}\n", *options, status=2).stderr
    assert FILE.read_bytes() == content and asked == []


def test_a_place_that_cannot_hold_a_chat_is_refused_at_once(chat, asked):
    os.mkfifo("pipe")
    for name in ("missing/chat.json", ".", "pipe"):
        assert f"cannot write {name}" in chat("1\n", "--history", name, status=2).stderr
    assert asked == []


def test_a_failed_save_leaves_the_old_file_whole(chat, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    FILE.write_text(json.dumps(EARLIER))
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in chat("2\n", *HISTORY, status=2).stderr
    assert saved() == EARLIER and os.listdir() == [FILE.name]


def test_a_link_and_its_files_mode_are_kept(chat):
    real = Path("real.json")
    real.touch()
    real.chmod(0o640)
    FILE.symlink_to(real)
    chat("1\n", *HISTORY)
    assert FILE.is_symlink() and len(saved(real)) == 2 and real.stat().st_mode & 0o777 == 0o640


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_it_keeps_its_owner_and_so_opens_to_no_other_group(chat):
    FILE.touch(0o640)
    os.chown(FILE, 1234, 5678)
    chat("1\n", *HISTORY)
    assert len(saved()) == 2 and (FILE.stat().st_uid, FILE.stat().st_gid) == (1234, 5678)


def test_its_folder_is_synced_once_it_has_the_new_file(chat, monkeypatch):
    synced = []
    monkeypatch.setattr(files, "sync_folder", lambda folder: synced.append((folder, len(saved()))))
    chat("1\n", *HISTORY)
    assert synced[-1] == (Path.cwd(), 2)


def test_what_another_program_saves_meanwhile_is_not_overwritten(chat, monkeypatch):
    def meanwhile(pieces):
        FILE.write_text(json.dumps(EARLIER))

    monkeypatch.setattr("qpack.cli.chat.session.say_reply", meanwhile)
    assert "another program has changed" in chat("2\n", *HISTORY, status=2).stderr
    assert saved() == EARLIER


def test_a_history_that_is_replaced_is_kept_beside_it(chat):
    Path("other.json").write_text(json.dumps(EARLIER))
    chat("2\n/load other.json\n3\n/clear\n4\n", *HISTORY)
    questions = [[m["content"] for m in saved(f"chat{n}.json")[::2]] for n in (".1", ".2", "")]
    assert questions == [["2"], ["1", "3"], ["4"]]


def test_save_and_load(chat, asked):
    answer = chat("1\n/save 'my chat.json'\n/clear\n2\n/load my chat.json\n3\n").stdout[:2]
    assert saved("my chat.json") == turn("1", answer)
    assert asked == ["u:1;a:", "u:2;a:", f"u:1;a:{answer};u:3;a:"]


def test_retry_replaces_the_last_reply_with_another_though_there_is_a_seed(chat, asked):
    options = ("--temperature", 5, "--seed", 1, "-n", 9, *HISTORY)
    first, second = chat("1\n/retry\n", *options).stdout.splitlines()
    assert first != second and asked == ["u:1;a:"] * 2 and saved() == turn("1", second)


@pytest.mark.parametrize(
    "lines, options",
    [
        ("/set temperature 3\n/set top-k 0", ["--temperature", 3, "--top-k", 0]),
        ("/set parameter repeat_penalty 9", ["--repetition-penalty", 9]),
        ("/set tokens=5", ["-n", 5]),
        ("/set temperature default", ["--temperature", 0.8]),
        ("/set system Be brief", ["--system", "Be brief"]),
        ("/set stop a e i o u 'x y' g k z", [f"--stop={text}" for text in "aeiougkz"]),
    ],
)
def test_set_acts_as_the_option_does(chat, lines, options):
    usual = ("--seed", 1, "-n", 30)
    found = chat(f"{lines}\n1\n", *usual).stdout
    assert found == chat("1\n", *usual, *options).stdout != chat("1\n", *usual).stdout


def test_set_lists_the_settings(chat):
    shown = chat("/set nothink\n/set\n").stdout.splitlines()
    assert {"tokens 2", "temperature 0.0", "top-k 40", "think False", "seed default"} <= set(shown)


def test_no_line_that_looks_like_a_command_reaches_the_model(chat, asked):
    wrong = ["/svae chat.json", " /Nope", "/save", "/load missing", "/retry", "/clear all"]
    wrong += ["/set top-p 2", "/set colour red", "/set seed", "/set stop 'a", "/set stop ''"]
    result = chat("\n".join([*wrong, "/help", "/EXIT", "1"]))
    assert result.stderr.count("error: ") == len(wrong) and asked == []


def test_other_lines_with_a_slash_are_messages(chat, asked):
    chat("/usr/bin\n/clear\n/no_think\n/clear\n\\/exit\n/clear\n//x\n")
    assert asked == ["u:/usr/bin;a:", "u:/no_think;a:", "u:/exit;a:", "u://x;a:"]
