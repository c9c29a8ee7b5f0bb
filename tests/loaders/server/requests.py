"""Plain HTTP requests, which may be as wrong as a test likes."""

import http.client
import json

JSON = {"Content-Type": "application/json"}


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
