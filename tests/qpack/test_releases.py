"""A program that follows a release's manual keeps working. If this fails, fix the code."""

import inspect

import pytest

import qpack
from tools.record_surface import FIXTURES, surface

RECORDS = sorted(FIXTURES.glob("releases/*.txt"))

# Changed on purpose. CHANGELOG.md gives the upgrade step for each.
WITHDRAWN = {
    "qpack chat --activations is exact by default",
    "qpack generate --activations is exact by default",
    "qpack serve --activations is exact by default",
    "qpack.LLM(activations='exact')",
}


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.stem)
def test_every_released_fact_still_holds(record):
    facts = set(record.read_text().splitlines())
    assert "qpack.load(device='cuda')" in facts
    assert sorted(facts - surface() - WITHDRAWN) == []


@pytest.mark.parametrize("module", [qpack, qpack.torch, qpack.hf], ids=lambda m: m.__name__)
def test_every_public_name_has_a_docstring(module):
    for name in module.__all__:
        value = getattr(module, name)
        own = [
            base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("qpack")
        ]
        members = [getattr(value, key) for base in own for key in vars(base) if key[0] != "_"]
        documented = [m for m in members if inspect.isfunction(m) or isinstance(m, property)]
        assert value.__doc__ and all(map(inspect.getdoc, documented)), name
