"""Files as they really are: every case of tests/model_cases."""

import json
import subprocess
import sys

import pytest

from tests.model_cases import model_cases
from tests.model_cases.check_cases import Trial


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    subprocess.run([sys.executable, model_cases.__file__, folder], check=True)
    return folder


@pytest.mark.parametrize("in_engine", [False, True], ids=["transformers", "engine"])
@pytest.mark.parametrize("name", model_cases.CASES)
def test_the_case_holds(folder, name, in_engine):
    listing = json.loads((folder / "expected.json").read_text())
    case = Trial(folder / f"{name}.gguf", listing["prompt_ids"], listing["cases"][name], in_engine)
    assert case.fault() is None
