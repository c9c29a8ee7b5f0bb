"""Check optional dependencies early, with an error that names the pip extra to install."""

import importlib

from qpack.format_spec.base.errors import QpackError
from qpack.system.console import quoted

_PACKAGES = {"torch": ["torch"], "hf": ["torch", "transformers"]}


class MissingExtraError(QpackError, ImportError):
    """Also an ImportError, so that `except ImportError` around an optional import works."""


def require_extra(extra: str, feature: str) -> None:
    for package in _PACKAGES[extra]:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise MissingExtraError(
                f"{feature} needs {package} ({error}); install qpack's {extra} extra "
                f"(pip install {quoted(f'.[{extra}]')} in a checkout)"
            ) from error
