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


# These check the kernels' arithmetic, which runs in the same interpreter without the stand-in.
NUMERICAL = ("test_kernels.py", "test_experts.py", "test_ranges.py", "test_self_tests.py")


def pytest_collection_modifyitems(config, items):
    """Of each numerical test, only the last case is repeated here."""
    numerical = [item for item in items if item.path.name in NUMERICAL]
    wanted = [item for item in numerical if not item.get_closest_marker("matrix")]
    last = {(item.path, item.originalname): item for item in wanted}
    repeats = {item for item in numerical if item.path.parent.name != "torch"} - {*last.values()}
    config.hook.pytest_deselected(items=list(repeats))
    items[:] = [item for item in items if item not in repeats]
