"""The supported architectures. Each model family's module lists its records in `RECORDS`."""

from importlib import import_module
from pkgutil import iter_modules

from qpack.loaders.models.header import Header
from .record import Architecture

_MODULES = [import_module(f".{module.name}", __name__) for module in iter_modules(__path__)]
RECORDS: list[Architecture] = [one for m in _MODULES for one in getattr(m, "RECORDS", ())]
# Keyed by `general.architecture`. The other records are variants of these, such as Mixtral.
ARCHITECTURES = {record.name: record for record in RECORDS if not record.chosen_by}


def architecture_of(header: Header) -> Architecture:
    """The record for a file. Raises UnsupportedModelError if there is none."""
    if (name := header.get("general.architecture", str)) not in ARCHITECTURES:
        header.refuse(f"its architecture is {name!r}, not one of {', '.join(ARCHITECTURES)}")
    variants = (one for one in RECORDS if one.name == name and one.chosen_by in header.tensors)
    return next(variants, ARCHITECTURES[name])
