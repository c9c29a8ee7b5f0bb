"""A program written against a release keeps working. If this fails, fix the code."""

import inspect

import pytest

import qpack
from tools.record_surface import FIXTURES, surface

RECORDS = sorted(FIXTURES.glob("releases/*.txt"))

# Where a released default gave a result, its successor gives the same: auto takes any usable GPU.
_DEVICE = "qpack {} --device: a value, by default {}"
WIDENED = {_DEVICE.format(c, "cuda"): _DEVICE.format(c, "auto") for c in ("chat", "generate")}
# These switched between torch's steps and qpack's, and no step is torch's any more.
WITHDRAWN = {"qpack bench --without rotary", "qpack bench --without short_attention"}


@pytest.fixture(scope="module")
def today():
    return set(surface())


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.stem)
def test_every_released_fact_still_holds(today, record):
    facts = record.read_text().splitlines()
    assert "qpack.load(device='cuda')" in facts
    assert [fact for fact in facts if WIDENED.get(fact, fact) not in today | WITHDRAWN] == []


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
