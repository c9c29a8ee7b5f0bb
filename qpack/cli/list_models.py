"""`qpack list`."""

import warnings
from collections import Counter
from contextlib import suppress

import click
import gguf
import msgspec

from qpack.format_spec.base.errors import QpackError, QpackWarning
from qpack.format_spec.base.sizes import format_size
from qpack.format_spec.store import Store
from qpack.loaders.models.compatibility import can_run
from qpack.loaders.sources.installed import Installed, installed_models
from .options import json_option
from .output.display import format_support, print_json, print_table, say


class _Row(msgspec.Struct):
    name: str
    origin: str
    file: str | None
    bytes: int | None = None
    architecture: str | None = None
    quantization: str | None = None
    runs: bool | None = False
    why_not: str = ""


@click.command("list")
@json_option
def list_models(as_json: bool) -> None:
    """List the models that this machine already has.

    It looks in the Hugging Face cache, and in Ollama's and LM Studio's folders, without using the
    network. Every command takes the names that it shows.
    """
    rows = [_describe(model) for model in installed_models()]
    if as_json:
        print_json({"models": rows})
    elif rows:
        header = ["name", "size", "architecture", "quantization", "runs"]
        print_table(header, map(_cells, rows), right=[1])
    else:
        say("No models in the Hugging Face cache, or in Ollama's or LM Studio's folders.")


def _describe(model: Installed) -> _Row:
    if model.path is None:
        return _Row(model.name, model.origin, None, why_not=model.problem)
    row = _Row(model.name, model.origin, str(model.path))
    try:
        with warnings.catch_warnings(action="ignore", category=QpackWarning):
            row.bytes = model.path.stat().st_size
            with Store(model.path) as store:
                row.bytes = store.nbytes
                row.architecture = store.manifest.architecture
                row.quantization = _quantization(store)
                row.runs, row.why_not = can_run(store)
    except (QpackError, OSError) as error:
        row.why_not = str(error).removeprefix(f"{model.path}: ")
    return row


def _quantization(store: Store) -> str | None:
    """The mix of types that the file states, or else the type that has most of its bytes."""
    with suppress(KeyError, ValueError):
        stated = gguf.LlamaFileType(int(store.manifest.metadata["general.file_type"].preview))
        return stated.name.partition("_")[2] or None
    sizes: Counter[str] = Counter()
    for tensor in store.tensors.values():
        sizes[tensor.type.name] += tensor.nbytes
    return max(sizes, key=sizes.__getitem__, default=None)


def _cells(row: _Row) -> list[str]:
    size = "" if row.bytes is None else format_size(row.bytes)
    # The list of what qpack does run would be repeated on every such line.
    runs = format_support(row.runs, row.why_not.partition(", not one of ")[0])
    return [row.name, size, row.architecture or "", row.quantization or "", runs]
