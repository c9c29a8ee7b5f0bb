"""A record for each architecture: every module here, but for `record`, holds one."""

from importlib import import_module
from pkgutil import iter_modules

from .record import Architecture

_NAMES = [module.name for module in iter_modules(__path__) if module.name != "record"]
_RECORDS = [import_module(f".{name}", __name__).RECORD for name in _NAMES]
ARCHITECTURES: dict[str, Architecture] = {record.name: record for record in _RECORDS}
