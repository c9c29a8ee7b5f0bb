"""2,000 mixed requests from 16 clients, a tenth of them malformed or cut off."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

import qpack
from tests.support.language_models import FIXTURE, PROMPT, RECITED
from .both_servers import ANIMAL, ANIMAL_FORMAT
from .processes import started
from .requests import JSON, post, send

CHAT = "/v1/chat/completions"
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0, "stop": ["the"]},
    {"temperature": 0, "presence_penalty": 1.5},
    {"temperature": 1.5, "top_k": 20},
    {"temperature": 2, "top_p": 0.9},
]
JUNK = [None, -1, 1e300, 2**70, "", "\0", [], [[]], [None], {}, {"type": []}, True, [{"role": 1}]]
PARAMETERS = ["messages", "n", "stop", "seed", "tools", "tool_choice", "logit_bias", "top_k", "x"]
PARAMETERS += ["temperature", "response_format", "chat_template_kwargs", "repetition_penalty"]


def make_case(llm, index):
    """A request, and the texts that `LLM` gives for it when it is alone."""
    text = (PROMPT + RECITED)[index % 7 : 8 + index % 61]
    options = OPTIONS[index % len(OPTIONS)]
    body = {"max_tokens": 1 + index % 9, "n": 2 if index % 11 == 0 else 1, "seed": index, **options}
    if index % 13 == 0:
        body["response_format"] = ANIMAL_FORMAT
        options = options | {"schema": ANIMAL}
    prompt = text if index % 2 else [{"role": "user", "content": text}]
    body["prompt" if index % 2 else "messages"] = prompt
    if index % 3 == 0:
        body["logprobs"] = 2 if index % 2 else True
    seeds = range(index, index + body["n"])
    return body, [llm.generate(prompt, body["max_tokens"], seed=s, **options).text for s in seeds]


def assert_answered(port, body, expected, stream):
    path = CHAT if "messages" in body else "/v1/completions"
    status, answer = post(port, body | {"stream": stream}, path)
    assert status == 200, answer
    texts = [""] * len(expected)
    for event in answer if stream else [answer]:
        for choice in event["choices"]:
            message = choice.get("delta") or choice.get("message")
            texts[choice["index"]] += message["content"] if message else choice["text"]
    assert texts == expected


def misbehave(port, rng):
    body = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 2}
    text = json.dumps(body)
    match rng.randrange(4):
        case 0:
            assert post(port, text[: rng.randrange(len(text))], CHAT)[0] == 400
        case 1:
            body[rng.choice(PARAMETERS)] = rng.choice(JUNK)
            status, answer = post(port, body, CHAT)
            assert status in (200, 400), (body, answer)
        case 2:
            send(port, text[:20], CHAT, JSON | {"Content-Length": str(len(text))}).close()
        case 3:
            body |= {"max_tokens": 200, "ignore_eos": True, "stream": rng.random() < 0.5}
            connection = send(port, body, CHAT)
            if body["stream"]:
                with connection.getresponse() as response:
                    assert response.readline().startswith(b"data: ")
            connection.close()


def act(port, cases, index):
    rng = random.Random(index)
    if index % 10 == 0:
        misbehave(port, rng)
    else:
        assert_answered(port, *rng.choice(cases), stream=rng.random() < 0.5)


def test_no_wrong_reply_no_500_and_no_growth_in_memory(tmp_path):
    with qpack.LLM(FIXTURE, "cpu", draft="none", keep_cache=False) as llm:
        cases = [make_case(llm, index) for index in range(150)]
    with (
        started(FIXTURE, "--cache-memory", "1MiB", log=tmp_path / "log") as server,
        ThreadPoolExecutor(16) as clients,
    ):
        opening = server.log.read_text()
        sizes = []
        for first in range(0, 2000, 500):
            list(clients.map(partial(act, server.port, cases), range(first, first + 500)))
            sizes.append(psutil.Process(server.pid).memory_info().rss)
        assert server.log.read_text() == opening
    # The first half fills the caches, and the threads' heaps.
    assert sizes[-1] < 1.03 * sizes[1]
