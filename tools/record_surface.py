"""List what a program that follows a release's manual relies on: names, flags and JSON keys.

    PYTHONPATH=CHECKOUT python tools/record_surface.py > fixtures/releases/COMMIT.txt

A line is one fact. It is recorded only if that checkout's manual shows its names, or if it is an
option, since the manual refers to `--help` for those. The tests hold later code to every line.
"""

import inspect
import json
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import click
from click.testing import CliRunner

import qpack
import qpack.hf
import qpack.torch
from qpack.cli import main as command_line

FIXTURES = Path(__file__).parents[1] / "fixtures"
_MODEL = FIXTURES / "tiny-llama-Q4_K_M.gguf"
_OTHER_MODEL = FIXTURES / "golden" / "mixed.gguf"
_TENSOR = "blk.0.attn_q.weight"
# The manual shows no call of these classes: only qpack makes their objects.
_NOT_CONSTRUCTED = ("Model", "Weight", "FusedWeight", "Report", "Conversion")
# The manual promises all fields of these by describing them, without naming each.
_PROMISED_WHOLE = ("qpack convert --json", "qpack generate --json", "qpack inspect --json")


def surface() -> set[str]:
    """Every fact of the code that is imported, whether or not its manual shows it."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        return {*_names(), *_attributes(), *_json_keys(Path(folder)), *_options()}


def documented_surface() -> list[str]:
    checkout = Path(qpack.__file__).parents[1]
    pages = [checkout / "README.md", *checkout.glob("docs/*.md")]
    manual = "".join(page.read_text(encoding="utf-8") for page in pages)
    code_and_headings = re.findall(r"```.*?```|`[^`]+`|\n#[^\n]*", manual, re.DOTALL)
    shown = set(re.findall(r"\w+", " ".join(code_and_headings)))
    options = set(_options())

    def is_shown(fact: str) -> bool:
        command, _, keys = fact.partition(" .")
        is_top_key = command in _PROMISED_WHOLE and "." not in keys
        # A name follows a dot or an opening bracket.
        names = re.findall(r"(?<=[.(])[A-Za-z_]\w*", fact)
        return fact in options or is_top_key or shown.issuperset(names)

    return sorted(filter(is_shown, surface()))


def _names() -> Iterator[str]:
    for module in (qpack, qpack.hf, qpack.torch):
        for name in module.__all__:
            path = f"{module.__name__}.{name}"
            value = getattr(module, name)
            yield path
            if inspect.isclass(value) and issubclass(value, BaseException):
                yield from (f"{path} is a {base.__name__}" for base in value.__mro__[1:-1])
                continue
            if name not in _NOT_CONSTRUCTED:
                yield from _signature(path, value)
            if inspect.isclass(value):
                yield from _methods(path, value)


def _own_members(kind: type) -> set[str]:
    """Its public members, less those that it has from other libraries' classes."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith("qpack.")]
    return {name for base in bases for name in vars(base) if not name.startswith("_")}


def _methods(path: str, kind: type) -> Iterator[str]:
    for name in _own_members(kind):
        if inspect.isfunction(method := getattr(kind, name)):
            yield from _signature(f"{path}.{name}", method)


def _signature(path: str, function: Callable[..., object]) -> Iterator[str]:
    """Each argument's place and default, and which must be given, so that no new one must."""
    required = []
    parameters = dict(inspect.signature(function).parameters)
    parameters.pop("self", None)
    for index, parameter in enumerate(parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            yield f"{path}({parameter.name}={parameter.default!r})"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{path}({parameter.name}) is at {index}"
    yield f"{path} requires {required}"


def _attributes() -> Iterator[str]:
    with qpack.load(_MODEL, "cpu") as model, qpack.LLM(_MODEL, "cpu") as llm:
        weight = model[_TENSOR]
        examples = {
            "LLM": llm,
            "LLM.generate()": llm.generate("Once", max_new_tokens=1),
            "Model": model,
            "Model.report": model.report,
            "Model.report.tensors[]": model.report.tensors[0],
            "Weight": weight,
            "FusedWeight": qpack.fuse([weight]),
            "convert()": qpack.convert(_MODEL, dry_run=True),
            "torch.Linear": qpack.torch.Linear(weight),
            "torch.Embedding": qpack.torch.Embedding(weight),
        }
        for path, example in examples.items():
            for name in {*_own_members(type(example)), *getattr(example, "__dict__", ())}:
                if not name.startswith("_"):
                    yield f"qpack.{path}.{name}"


def _options() -> Iterator[str]:
    context = click.Context(command_line)
    commands: dict[str, click.Command] = {"qpack": command_line}
    for name in command_line.list_commands(context):
        command = command_line.get_command(context, name)
        if command and name != "bench":
            commands[f"qpack {name}"] = command
    for path, command in commands.items():
        arguments = [param for param in command.params if isinstance(param, click.Argument)]
        for index in range(len(arguments)):
            yield f"{path} takes argument {index}"
        for param in command.params:
            if isinstance(param, click.Option):
                yield from _option(path, param)


def _option(path: str, option: click.Option) -> Iterator[str]:
    if option.is_flag:
        kind = "a switch"
    elif option.multiple:
        kind = "repeats"
    else:
        kind = "a value"
    for flag in (*option.opts, *option.secondary_opts):
        yield f"{path} {flag}: {kind}"
        if option.default and isinstance(option.default, str | int):
            yield f"{path} {flag} is {option.default} by default"
        for choice in getattr(option.type, "choices", ()):
            yield f"{path} {flag} {choice}"


def _json_keys(folder: Path) -> Iterator[str]:
    packed = folder / "packed.qpack"
    other = folder / "other.qpack"
    calls: list[list[object]] = [
        ["convert", _MODEL, "-o", packed],
        ["convert", _OTHER_MODEL, "-o", other, "--arch", "sm_70"],
        ["unpack", packed, "-o", folder / "unpacked.gguf"],
        ["inspect", packed],
        ["inspect", packed, "--key", "general.architecture"],
        ["verify", packed],
        ["check", packed, "--arch", "sm_70"],
        ["check", packed, "--arch", "cpu"],
        ["diff", packed, other, "--values"],
        ["diff", _OTHER_MODEL, FIXTURES / "golden" / "split-00001-of-00002.gguf", "--values"],
        ["generate", packed, "-p", "Once", "-n", "2", "--device", "cpu"],
        ["doctor", "--device", "cpu"],
    ]
    for call in calls:
        printed = CliRunner().invoke(command_line, [*map(str, call), "--json"]).stdout
        yield from _keys(f"qpack {call[0]} --json ", json.loads(printed))


def _keys(path: str, value: object) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _keys(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{key if key.isidentifier() else '*'}"
            yield inner
            yield from _keys(inner, item)


if __name__ == "__main__":
    print("\n".join(documented_surface()))
