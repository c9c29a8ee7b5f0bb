"""The built-in server in a thread of the test's own process, where its steps can be watched."""

import http.client
import json
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import qpack
from qpack.loaders.decoding.generation_settings import Defaults
from qpack.loaders.models.generation_keys import SamplingOptions
from qpack.loaders.server.listening import listen
from qpack.loaders.server.served_model import ServedModel
from qpack.loaders.server.server import Server

JSON = {"Content-Type": "application/json"}


@contextmanager
def serving(path, parallel=8, device="cpu", **options):
    with (
        qpack.LLM(path, device, parallel=parallel, **options) as llm,
        listen("127.0.0.1", 0) as listener,
    ):
        model = ServedModel(llm, ["model.gguf"], Defaults(SamplingOptions(do_sample=True)))
        server = Server(model, parallel, [], "127.0.0.1")
        thread = threading.Thread(target=server.run, args=([listener],))
        port = listener.getsockname()[1]
        thread.start()
        try:
            yield SimpleNamespace(port=port, llm=llm, server=server)
        finally:
            server.should_exit = True
            thread.join()


def send(port, body, path="/v1/completions", headers=JSON):
    """Returns the connection, whose response is yet to be read."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("POST", path, json.dumps(body) if isinstance(body, dict) else body, headers)
    return connection


def answer_on(connection):
    """The status, and the body or a stream's events."""
    with connection.getresponse() as response:
        text = response.read().decode()
    connection.close()
    if not text.startswith("data: "):
        return response.status, json.loads(text)
    *events, done, _ = (event.removeprefix("data: ") for event in text.split("\n\n"))
    assert done == "[DONE]"
    return response.status, list(map(json.loads, events))


def post(port, body, path="/v1/completions", headers=JSON):
    return answer_on(send(port, body, path, headers))


def eventually(is_true):
    deadline = time.monotonic() + 60
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.002)
