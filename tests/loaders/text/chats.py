"""Tokenizers with published chat templates, and replies whose tokens are given."""

import re
from functools import cache

import pytest

from qpack.loaders.decoding.reply import Reply
from qpack.loaders.decoding.request import Request
from tests.support.inputs import VOCABULARIES, missing
from tests.support.vocabularies import CONTROL, byte_level, own_tokenizer_of

CONTEXT = 1 << 20
QUESTION = {"role": "user", "content": "When is the next boat?"}
_MARKER = re.compile(r"<[|\uff5c][^<>\s]+>|<[^<>\s]+\|>|\[/?[A-Z_]{4,}\]")

needs_templates = pytest.mark.skipif(
    not VOCABULARIES.is_dir(), reason=missing("llama.cpp's templates")
)


def template_names():
    """Those of chat models. The others make speech, or take only a text to translate."""
    names = sorted(path.stem for path in VOCABULARIES.glob("templates/*.jinja"))
    return [name for name in names if not re.search("tts|ASR|translategemma", name)]


@cache
def published(name, *more_markers):
    """Whatever looks like a control token in the template is one."""
    template = (VOCABULARIES / "templates" / f"{name}.jinja").read_text()
    # The time of day could change between two renderings.
    template = re.sub("%[HMS]", "", template)
    markers = dict.fromkeys([*_MARKER.findall(template), *more_markers], CONTROL)
    return own_tokenizer_of(byte_level(added=markers) | {"chat_template": template})


def reciting(tokenizer, prompt, said, stops=()):
    """`said` is a text, or an iterator of ids."""
    if isinstance(said, str):
        said = iter(tokenizer.encode(said, add_special_tokens=False))
    request = Request(prompt.ids, CONTEXT, stop_tokens=[tokenizer.eos_id])
    return Reply(tokenizer, prompt, request, said, CONTEXT, stops)


def finished(tokenizer, prompt, said, stops=()):
    reply = reciting(tokenizer, prompt, said, stops)
    assert "".join(reply) == reply.text
    return reply
