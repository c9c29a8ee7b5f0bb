"""Writes models into a store of Ollama's."""

import hashlib
import json
from pathlib import Path

from qpack.loaders.sources import ollama


def put(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)
    return Path(path)


def blob(data):
    digest = hashlib.sha256(data).hexdigest()
    put(ollama.stores()[0] / "blobs" / f"sha256-{digest}", data)
    return f"sha256:{digest}"


def manifest_of(**layers):
    listed = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": blob(data), "size": 1}
        for kind, data in layers.items()
    ]
    return json.dumps({"schemaVersion": 2, "layers": listed or None}).encode()


def pull(place, **layers):
    return put(ollama.stores()[0] / place, manifest_of(**layers))
