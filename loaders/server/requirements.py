"""Checks that the built-in server's packages are installed, without importing them."""

from importlib import util

from qpack.loaders.core.extras import MissingExtraError
from qpack.system.console import quoted

INSTALL = f"pip install {quoted('.[server]')}"
_PACKAGES = ("starlette", "uvicorn")


def require_server(feature: str) -> None:
    for package in _PACKAGES:
        if util.find_spec(package) is None:
            raise MissingExtraError(
                f"{feature} needs {package}, which is not installed; install qpack's server extra "
                f"({INSTALL} in a clone)"
            )
