import pytest

from tests.support.vllm_runs import environment


@pytest.fixture(scope="module", autouse=True)
def vllm_environment(tmp_path_factory):
    """One cache for all, or each start would inspect the model's class in a further process."""
    cache = {"VLLM_CACHE_ROOT": str(tmp_path_factory.getbasetemp() / "vllm")}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (environment() | cache).items():
            patch.setenv(name, value)
        yield
