import shutil
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, which has model.gguf. No code page has all the letters of its name."""
    own = tmp_path / "modèles 模型 🦊"
    own.mkdir()
    shutil.copy(FIXTURES / "tiny-llama-Q4_K_M.gguf", own / "model.gguf")
    monkeypatch.chdir(own)
    return own


@pytest.fixture
def golden():
    """Files that were written on Linux."""
    return FIXTURES / "golden"
