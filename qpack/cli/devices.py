"""`--device`, and the options that go with it."""

from typing import Any

import click

from qpack.format_spec.base.sizes import parse_size
from qpack.loaders.core.plan import ACTIVATIONS

_OPTIONS = (
    click.option(
        "--device",
        default="auto",
        show_default=True,
        help="Where to run: cuda, cuda:N, cpu, or auto for the GPU if there is one, else the CPU.",
    ),
    click.option(
        "--threads",
        type=click.IntRange(1),
        metavar="N",
        help="The number of threads when running on the CPU.  [default: the physical cores "
        "that qpack may use]",
    ),
    click.option(
        "--activations",
        type=click.Choice(ACTIVATIONS),
        default="exact",
        show_default=True,
        help="On the CPU: exact keeps the activations in floating point; int8 quantizes them "
        "as llama.cpp does, and is faster.",
    ),
    click.option(
        "--gpu-memory",
        metavar="SIZE",
        callback=lambda _, __, size: None if size is None else parse_size(size),
        help="The most that weights may take on the GPU, such as 10GiB. The rest stay in host "
        "memory.  [default: what is free, less the KV cache and a reserve; in bench, no limit]",
    ),
)


def device_options(command: Any) -> Any:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
