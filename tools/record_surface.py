"""List what programs can rely on: public names, signatures, flags, JSON keys and module names.

    PYTHONPATH=CHECKOUT python tools/record_surface.py > fixtures/releases/COMMIT.txt

A line is one fact. The tests hold all later code to every line of every record.
"""

import inspect
import json
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import msgspec
import torch
from click.testing import CliRunner

import qpack
import qpack.hf
import qpack.torch
from qpack.bench.results import Result
from qpack.cli import main as command_line

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL, OTHER = FIXTURES / "tiny-llama-Q4_K_M.gguf", FIXTURES / "golden" / "mixed.gguf"
TENSOR = "blk.0.attn_q.weight"
_PROTOCOLS = {"__getitem__", "__iter__", "__len__", "__contains__", "__enter__", "__exit__"}


def surface() -> list[str]:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        parts = (_names(), _attributes(), _flags(), _json_keys(Path(folder)), _bench_keys())
        return sorted({fact for part in parts for fact in part})


def _names() -> Iterator[str]:
    for module in (qpack, qpack.hf, qpack.torch):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield path
            if not (inspect.isclass(value) and issubclass(value, BaseException)):
                yield from _signature(path, value)
            if inspect.isclass(value):
                yield from _members(path, value)


def _members(path: str, kind: type) -> Iterator[str]:
    own = [base for base in kind.__mro__ if base.__module__.startswith("qpack.")]
    public = {*qpack.__all__, *qpack.torch.__all__}
    for base in kind.__mro__[1:]:
        if (base not in own and base.__name__ != "ABC") or base.__name__ in public:
            yield f"{path} is a {base.__module__.partition('.')[0]} {base.__name__}"
    for name in {name for base in own for name in vars(base)}:
        if name in _PROTOCOLS or not name.startswith("_"):
            yield f"{path}.{name}"
            if name not in _PROTOCOLS and inspect.isfunction(method := getattr(kind, name)):
                yield from _signature(f"{path}.{name}", method)


def _signature(path: str, function: Any) -> Iterator[str]:
    """Each argument's place and default, and which must be given, so that no new one must."""
    if path.endswith((".Model", "Weight")):  # Only a load makes these.
        return
    parameters = inspect.signature(function).parameters.values()
    yield f"{path} requires {[p.name for p in parameters if p.default is p.empty]}"
    for index, parameter in enumerate(parameters):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{path}({parameter.name}{default})"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{path}({parameter.name}) is at {index}"


def _attributes() -> Iterator[str]:
    model, _ = qpack.hf.from_pretrained(MODEL, "cpu")
    weights, weight = model.qpack, model.qpack[TENSOR]
    examples = {
        "Model": weights,
        "Weight": weight,
        "FusedWeight": qpack.fuse([weight]),
        "Shard": qpack.Shard("rows", 0, 1),
        "Model.report": weights.report,
        "Model.report.tensors[]": weights.report.tensors[0],
        "convert()": qpack.convert(MODEL, dry_run=True),
        "torch.Linear": qpack.torch.Linear(weight),
        "torch.Embedding": qpack.torch.Embedding(weight),
    }
    inherited = set(dir(torch.nn.Module()))
    for path, example in examples.items():
        names = (name for name in dir(example) if name not in inherited)
        yield from (f"qpack.{path}.{name}" for name in names if not name.startswith("_"))
    yield from (f"module {name}" for name, _ in model.named_modules() if name)
    yield from (f"state_dict {name}" for name in model.state_dict())


def _flags() -> Iterator[str]:
    context = click.Context(command_line)
    commands: dict[str, Any] = {
        f"qpack {name}": command_line.get_command(context, name)
        for name in command_line.list_commands(context)
    }
    for path, command in {"qpack": command_line, **commands}.items():
        arguments = [p for p in command.params if isinstance(p, click.Argument)]
        yield from (f"{path} takes argument {index}" for index in range(len(arguments)))
        for option in (p for p in command.params if isinstance(p, click.Option)):
            kind = "a switch" if option.is_flag else "repeats" if option.multiple else "a value"
            default = option.default if isinstance(option.default, str | int) else None
            for flag in option.opts:
                yield f"{path} {flag}: {kind}" + (f", by default {default}" if default else "")
                yield from (f"{path} {flag} {c}" for c in getattr(option.type, "choices", ()))


def _json_keys(folder: Path) -> Iterator[str]:
    packed, other = folder / "packed.qpack", folder / "other.qpack"
    retyped = ["diff", OTHER, FIXTURES / "golden" / "split-00001-of-00002.gguf", "--values"]
    calls: list[list[Any]] = [
        ["convert", MODEL, "-o", packed],
        ["convert", OTHER, "-o", other, "--arch", "sm_70"],
        ["unpack", packed, "-o", folder / "unpacked.gguf"],
        ["inspect", packed],
        ["inspect", packed, "--tensor", TENSOR, "--at", "1,2"],
        ["verify", packed],
        ["check", packed, "--arch", "sm_70"],
        ["diff", packed, other, "--values"],
        retyped,
        ["generate", packed, "-p", "Once", "-n", "2", "--device", "cpu"],
    ]
    for call in calls:
        printed = CliRunner().invoke(command_line, [*map(str, call), "--json"]).stdout
        yield from _keys(f"qpack {call[0]} --json ", json.loads(printed))


def _keys(path: str, value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _keys(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{key if key.isidentifier() else '*'}"
            yield inner
            yield from _keys(inner, item)


def _bench_keys() -> Iterator[str]:
    """From the result's type, since most of it takes a GPU."""

    def keys(path: str, kind: Any) -> Iterator[str]:
        for field in getattr(kind, "fields", ()):
            yield f"{path}.{field.encode_name}"
            yield from keys(f"{path}.{field.encode_name}", field.type)
        for member in getattr(kind, "types", ()):
            yield from keys(path, member)
        for attribute, step in (("item_type", "[]"), ("value_type", ".*")):
            if hasattr(kind, attribute):
                yield from keys(path + step, getattr(kind, attribute))

    return keys("qpack bench --json ", msgspec.inspect.type_info(Result))


if __name__ == "__main__":
    print("\n".join(surface()))
