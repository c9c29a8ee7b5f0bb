"""Finds out which kind of adapter a path names, and reads it."""

from qpack.format_spec.base.errors import os_errors
from qpack.format_spec.base.paths import StrPath, as_path
from qpack.loaders.models.architectures.hparams import Hparams
from .adapter import Adapter, AdapterError, BaseModel
from .gguf_file import read_gguf_adapter
from .peft_config import CONFIG_NAME
from .peft_folder import WEIGHTS_NAME, read_peft_adapter


def read_adapter(given: StrPath, hparams: Hparams, source: StrPath | None = None) -> Adapter:
    """A GGUF, or a PEFT folder or one of its files. `hparams` and `source` are the model's."""
    path = as_path(given, "lora")
    name = str(path)
    if not given:
        raise AdapterError("''", "its path is empty")
    with os_errors(f"read the adapter {path}"):
        path.stat()
    base = BaseModel(hparams)
    if not (path.is_dir() or path.name == CONFIG_NAME or path.suffix in (".safetensors", ".bin")):
        return read_gguf_adapter(path, base)
    folder = path if path.is_dir() else path.parent
    if (folder / CONFIG_NAME).exists():
        weights = path if path.suffix == ".safetensors" else folder / WEIGHTS_NAME
        return read_peft_adapter(name, weights, base, source)
    if (folder / "config.json").exists():
        raise AdapterError(name, f"it is a model, with a config.json and no {CONFIG_NAME}")
    raise AdapterError(name, f"{folder} has no {CONFIG_NAME}; name a PEFT folder or a GGUF file")
