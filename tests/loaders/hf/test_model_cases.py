"""Files as they really are: every case of ../shared/model-cases, judged by its own checker."""

import json
import runpy
import subprocess
import sys

import pytest

from tests.support.commands import ROOT

SHARED = ROOT.parent / "shared" / "model-cases"

if not SHARED.is_dir():
    pytest.skip("needs ../shared/model-cases", allow_module_level=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    subprocess.run([sys.executable, SHARED / "model_cases.py", folder], check=True)
    return folder


@pytest.mark.parametrize("name", runpy.run_path(str(SHARED / "model_cases.py"))["CASES"])
def test_the_case_holds(folder, name):
    listing = json.loads((folder / "expected.json").read_text())
    trial = runpy.run_path(str(SHARED / "check_cases.py"))["Trial"]
    case = trial(folder / f"{name}.gguf", listing["prompt_ids"], listing["cases"][name])
    assert case.fault() is None
