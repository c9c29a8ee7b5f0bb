"""Where `make models` puts what the tests compare with, and what a test says without it."""

import os
from pathlib import Path

_BUILT = Path(__file__).parents[2] / ".cache" / "models"
TINY = Path(os.environ.get("QPACK_TEST_ARCHITECTURES", _BUILT / "tiny")).absolute()
VOCABULARIES = Path(os.environ.get("QPACK_TEST_VOCABULARIES", _BUILT / "source" / "models"))
LLAMA_CPP_PROGRAMS = _BUILT / "llama.cpp" / "bin"
VLLM_PACKAGES = [*_BUILT.parents[1].glob(".venv-vllm/lib/*/site-packages")]


def missing(what):
    return f"needs {what}: run `make models`"
