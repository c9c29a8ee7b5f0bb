"""Say which extra to install, before an import fails somewhere deep."""

import importlib

from qpack.format_spec.base.errors import QpackError

_PACKAGES = {"torch": ["torch"], "hf": ["torch", "transformers"], "hub": ["huggingface_hub"]}


class MissingExtraError(QpackError, ImportError):
    """An ImportError too, so that the usual guard around an optional import works."""


def require_extra(extra: str, feature: str) -> None:
    for package in _PACKAGES[extra]:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise MissingExtraError(
                f"{feature} needs {package} ({error}); install qpack's {extra} extra "
                f"(pip install '.[{extra}]' in a checkout)"
            ) from error
