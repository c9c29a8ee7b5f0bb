import itertools

import pytest

from qpack.loaders.decoding.drafts import timing


@pytest.fixture(autouse=True)
def steady_clock(monkeypatch):
    """Whatever is timed takes a second, so that what is drafted does not depend on the machine."""
    monkeypatch.setattr(timing, "perf_counter", itertools.count().__next__)
