"""Stop texts, and how a reply takes its tokens."""

import pytest

from qpack.loaders.decoding.text.prompts import Prompt
from qpack.loaders.decoding.text.reasoning import Phase, ReasoningTracker
from qpack.loaders.decoding.text.text_stream import StopFinder
from tests.support.vocabularies import CONTROL, byte_level, own_tokenizer_of
from .chats import finished, reciting

THINK = ["<think>", "</think>"]
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]


def chat(markers, text="a"):
    added = dict.fromkeys([*markers, "<|user|>"], CONTROL)
    tokenizer = own_tokenizer_of(byte_level(added=added) | {"chat_template": "{{ 0 }}"})
    return tokenizer, Prompt(tokenizer.encode(text), text)


@pytest.mark.parametrize(
    "pieces, stops, shown, has_stopped",
    [
        (["xa", "a", "ab", "y"], ["aab"], ["x", "a"], True),
        (["xa", "c", "a"], ["ab"], ["x", "ac", "a"], False),
        (["abcd"], ["cd", "bc"], ["a"], True),
        (["ab"], ["ab"], [], True),
    ],
)
def test_only_what_may_start_a_stop_text_waits(pieces, stops, shown, has_stopped):
    finder = StopFinder(stops)
    texts = [*map(finder.add, pieces), finder.flush()]
    assert (list(filter(None, texts)), finder.has_stopped) == (shown, has_stopped)


@pytest.mark.parametrize(
    "said, stop, reasoning, answer, has_stopped",
    [
        ("a<|user|>b", "<|user|>", "", "a", True),
        ("a\n<|user|>b", "\n<|user|>", "", "a", True),
        ("a<|user|>b", "<|user|>c", "", "ab", False),
        ("a<|user|>b", "user", "", "ab", False),
        ("<think>a.b</think>c.d", ".", "a.b", "c", True),
        ("<think>a</think>\n\nb\n\nc", "\n\n", "a", "b", True),
        ("<think>a<|user|>b</think>c", "<|user|>", "ab", "c", False),
        ("<think>a</think>b", "</think>", "a", "", True),
        ("<think>a</think>b", "think", "a", "b", False),
    ],
)
def test_a_stop_text_ends_the_answer(said, stop, reasoning, answer, has_stopped):
    reply = finished(*chat(THINK), said, [stop])
    assert (reply.reasoning, reply.text) == (reasoning, answer)
    assert (reply.stopped_by == "stop text") == has_stopped


def test_a_reply_advances_a_token_at_a_time_and_closes_its_source():
    tokenizer, prompt = chat(THINK)
    source = (token for token in tokenizer.encode("axyb"))
    reply = reciting(tokenizer, prompt, source, ["xy"])
    assert [reply.advance(), reply.advance(), len(reply.tokens)] == [[("a", False)], [], 2]
    assert not reply.is_finished
    assert [reply.advance(), reply.is_finished, list(source)] == [[], True, []]

    source = (token for token in tokenizer.encode("axyb"))
    reply = reciting(tokenizer, prompt, source)
    next(reply)
    reply.close()
    assert [list(reply), list(source), reply.text, reply.stopped_by] == [[], [], "a", "closed"]


@pytest.mark.parametrize(
    "markers, prompt, said, phase, opening",
    [
        ([], "a", "", Phase.ANSWER, []),
        (THINK, "a", "", Phase.UNDECIDED, ["<think>"]),
        (THINK, "a", "{", Phase.ANSWER, []),
        (THINK, "a", "\n<think>{", Phase.REASONING, []),
        (THINK, "a<think>\n", "", Phase.REASONING, []),
        (THINK, "a<think>\n", "b</think>", Phase.ANSWER, []),
        (THINK, "a<think></think>\n", "", Phase.ANSWER, []),
        (["<|channel>", "<channel|>"], "a", "<|channel>", Phase.REASONING, []),
        (HARMONY, "a", "", Phase.UNDECIDED, ["<|channel|>"]),
        (HARMONY, "a", "<|channel|>analysis<|message|>b<|end|>", Phase.UNDECIDED, ["<|start|>"]),
        (HARMONY, "a", "<|channel|>final", Phase.REASONING, []),
        (HARMONY, "a", "<|channel|>final<|message|>", Phase.ANSWER, []),
    ],
)
def test_the_tracker_tells_where_a_reply_is(markers, prompt, said, phase, opening):
    tokenizer, encoded = chat(markers, prompt)
    tracker = ReasoningTracker(tokenizer, encoded)
    for token in tokenizer.encode(said):
        tracker.add(token)
    assert (tracker.phase, list(map(tokenizer.token, tracker.opening_tokens()))) == (phase, opening)
