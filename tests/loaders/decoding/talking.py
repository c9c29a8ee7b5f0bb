"""Models that talk without end, and ways to ask them."""

import numpy as np

from qpack.loaders.decoding.runner import Runner
from tests.support.commands import run
from tests.support.language_models import (
    TOKENS,
    write_model,
)

ON_CPU = ("--device", "cpu")
GREEDY = (*ON_CPU, "--temperature", 0)


TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


LETTERS = [index for index, token in enumerate(TOKENS) if token in set("abcdefgijklmnopqrsuvwxyz")]


def talker(folder, name="llama", template=TEMPLATE, **settings):
    """It writes only letters, whose text gives the same tokens again, and never ends."""
    head = np.zeros((len(TOKENS), 128), np.float32)
    head[LETTERS] = np.random.default_rng(0).normal(0, 0.1, (len(LETTERS), 128))
    metadata = {"tokenizer.chat_template": template} | settings.pop("metadata", {})
    return write_model(
        folder, name, metadata=metadata, tensors={"output.weight": head}, **settings
    ).path


def piped(text, *args, status=0):
    return run(*args, status=status, stdin=text)


def requests_of(monkeypatch, describe=lambda request: request):
    """Each request that reaches the model, as `describe` gives it."""
    requests = []
    generate = Runner.generate

    def noting(runner, request):
        requests.append(describe(request))
        return generate(runner, request)

    monkeypatch.setattr(Runner, "generate", noting)
    return requests


def prompts_of(monkeypatch):
    return requests_of(
        monkeypatch, lambda request: "".join(TOKENS[token] for token in request.prompt)
    )


def by_transformers(model, tokenizer, text, count, **options):
    ids = tokenizer(text, return_tensors="pt").input_ids
    output = model.generate(input_ids=ids, max_new_tokens=count, **options)
    return tokenizer.decode(output[0, ids.shape[1] :])
