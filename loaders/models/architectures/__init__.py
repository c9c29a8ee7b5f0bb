"""The supported architectures. Each model family's module lists its records in `RECORDS`."""

from importlib import import_module
from pkgutil import iter_modules

from qpack.loaders.models.header import Header
from .record import Architecture


def _all_records() -> list[Architecture]:
    records: list[Architecture] = []
    for found in iter_modules(__path__):
        module = import_module(f".{found.name}", __name__)
        records += getattr(module, "RECORDS", ())
    return records


RECORDS = _all_records()
# Keyed by `general.architecture`. The other records are variants of these, such as Mixtral.
ARCHITECTURES = {record.name: record for record in RECORDS if not record.chosen_by}


def architecture_of(header: Header) -> Architecture:
    """The record for a file. Raises UnsupportedModelError if there is none."""
    name = header.get("general.architecture", str)
    if name not in ARCHITECTURES:
        header.refuse(
            f"its architecture is {name!r}, not one of {', '.join(ARCHITECTURES)}; "
            "`qpack convert` still packs it, and `qpack.load` gives its tensors"
        )
    for record in RECORDS:
        if record.name == name and record.chosen_by in header.tensors:
            return record
    return ARCHITECTURES[name]
