"""A program written against a release keeps working. If this fails, fix the code."""

import pytest

from tools.record_surface import FIXTURES, surface

RECORDS = sorted(FIXTURES.glob("releases/*.txt"))


@pytest.fixture(scope="module")
def today():
    return set(surface())


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.stem)
def test_every_released_fact_still_holds(today, record):
    facts = record.read_text().splitlines()
    assert "qpack.load(device='cuda')" in facts
    assert [fact for fact in facts if fact not in today] == []
