"""`--device`, and the options that go with it."""

from collections.abc import Callable
from typing import TypeVar

import click

from qpack.format_spec.base.sizes import parse_size
from qpack.loaders.core.plan import ACTIVATIONS

Command = TypeVar("Command", bound=Callable[..., object])


def _parse_gpu_memory(_: click.Context, __: click.Parameter, size: str | None) -> int | None:
    return None if size is None else parse_size(size)


_device_option = click.option(
    "--device",
    default="auto",
    show_default=True,
    help="Where to run: cuda, cuda:N, cpu, or auto for the GPU if there is one, else the CPU.",
)
_threads_option = click.option(
    "--threads",
    type=click.IntRange(1),
    metavar="N",
    help="The number of threads when running on the CPU.  [default: the performance cores "
    "that qpack may use]",
)
_gpu_memory_option = click.option(
    "--gpu-memory",
    metavar="SIZE",
    callback=_parse_gpu_memory,
    help="The most that weights may take on the GPU, such as 10GiB. The rest stay in host "
    "memory.  [default: what is free, less the KV cache and a reserve; in bench, no limit]",
)


def device_options(activations: str = "int8") -> Callable[[Command], Command]:
    """`activations` is the command's default."""
    activations_option = click.option(
        "--activations",
        type=click.Choice(ACTIVATIONS),
        default=activations,
        show_default=True,
        help="On the CPU: int8 rounds each 32 activations to 8 bits; exact is as precise as "
        "float32, and slower.",
    )

    def add_to(command: Command) -> Command:
        return _device_option(_threads_option(activations_option(_gpu_memory_option(command))))

    return add_to
