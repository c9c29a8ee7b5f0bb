"""`pytest -p testing.standin.plugin` runs the GPU tests on the stand-in."""

import pytest

from . import install, machine

install()


@pytest.fixture(autouse=True)
def complaints():
    """A test fails on any that it has not taken out, even if a library swallowed the error."""
    yield machine.complaints
    left = list(machine.complaints)
    machine.complaints[:] = []
    assert not left, "\n".join(left)


# These are about CUDA itself, or about each of transformers' classes, so all their cases run.
IN_FULL = ("test_cuda", "test_cupy", "test_planted_faults", "test_architectures", "test_offloading")


def pytest_collection_modifyitems(config, items):
    """Other tests have run without the stand-in already, so only one case of each is repeated."""
    sampled = [item for item in items if not item.path.name.startswith(IN_FULL)]
    wanted = (item for item in sampled if not item.get_closest_marker("matrix"))
    last = {(item.path, item.originalname): item for item in wanted}
    repeats = set(sampled) - set(last.values())
    config.hook.pytest_deselected(items=list(repeats))
    items[:] = [item for item in items if item not in repeats]
