"""`pytest -p tests.standin.plugin` runs the GPU tests on the stand-in."""

import pytest

from . import install, machine

install()


@pytest.fixture(autouse=True)
def complaints():
    """A test fails on any that it has not taken out, even if a library swallowed the error."""
    yield machine.complaints
    left, machine.complaints[:] = list(machine.complaints), []
    assert not left, "\n".join(left)
