"""What the property tests share: Hypothesis's settings, and a small model to damage."""

import os
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from hypothesis import HealthCheck, settings

from . import raw_gguf
from .artifacts import convert


def examples(count):
    factor = int(os.environ.get("QPACK_FUZZ", "0"))
    return settings(
        max_examples=count * (factor or 1),
        derandomize=not factor,
        database=None,
        deadline=10_000,
        suppress_health_check=[HealthCheck.too_slow],
    )


@contextmanager
def model_file(content):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        path.write_bytes(content)
        yield path


TENSORS = [
    raw_gguf.tensor("a", "Q4_K", 2, 33, 256),
    raw_gguf.tensor("b", "F16", 5),
    raw_gguf.tensor("c", "Q8_0", 3, 64),
]
METADATA = [
    raw_gguf.LLAMA,
    ("general.alignment", raw_gguf.value(raw_gguf.UINT32, 32)),
    ("split.count", raw_gguf.value(raw_gguf.UINT16, 0)),
    ("tokens", raw_gguf.array(raw_gguf.STRING, [raw_gguf.value(raw_gguf.STRING, "ab")] * 2)),
    ("nested", raw_gguf.array(raw_gguf.ARRAY, [raw_gguf.array(raw_gguf.UINT8, [])])),
]
MODEL = raw_gguf.build(TENSORS, METADATA)


@cache
def artifact_bytes(**options):
    with model_file(MODEL) as model:
        return convert(model, **options).read_bytes()
