"""The options of `qpack generate` and `qpack chat`."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import click

from .devices import device_options
from .options import source_option

# Below this, float32 would make 0 of the temperature.
_COLDEST = 1e-30


class _Number(click.FloatRange):
    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        number = super().convert(value, param, ctx)
        return number if math.isfinite(number) else self.fail(f"{value} is not finite", param, ctx)


def _stop_texts(_: object, __: object, texts: Sequence[str]) -> Sequence[str]:
    if not all(texts):
        raise click.BadParameter("an empty text would stop at once")
    return texts


def text_options(default_tokens: int | None) -> Callable[[Any], Any]:
    options: list[Callable[[Any], Any]] = [
        click.option("--system", metavar="TEXT", help="A system message, in the chat template."),
        click.option(
            "-n",
            "--tokens",
            "count",
            type=click.IntRange(min=1),
            default=default_tokens,
            show_default=True,
            metavar="TOKENS",
            help="The most tokens in a reply.",
        ),
        click.option(
            "--stop",
            "stops",
            metavar="TEXT",
            multiple=True,
            callback=_stop_texts,
            help="End before this text. May be repeated.",
        ),
        click.option(
            "--temperature", type=_Number(0), help="Sample at this temperature; 0 is greedy."
        ),
        click.option(
            "--top-k", type=click.IntRange(1), help="Sample among the K likeliest tokens."
        ),
        click.option(
            "--top-p", type=_Number(0, 1), help="Sample among the likeliest that add up to P."
        ),
        click.option(
            "--min-p", type=_Number(0, 1), help="Sample among those P times as likely as the best."
        ),
        click.option("--seed", type=click.IntRange(0, 2**64 - 1), help="Makes sampling repeat."),
        device_options,
        click.option(
            "--dtype",
            type=click.Choice(["float16", "bfloat16", "float32"]),
            help="Of the activations. By default, float32 on the CPU, and on a GPU float16, or "
            "bfloat16 for a model that overflows it.",
        ),
        click.option(
            "--tokenizer", metavar="NAME", help="A folder or Hub name, instead of the file's."
        ),
        source_option,
    ]
    return lambda command: reduce(lambda inner, option: option(inner), options[::-1], command)


def take_sampling(options: dict[str, Any]) -> Any:
    """Takes its own options out. A rule alone means a temperature of 1."""
    from qpack.loaders.decoding.sampling import Sampling

    rules = {name: options.pop(name) for name in ("temperature", "top_k", "top_p", "min_p")}
    given = {name: value for name, value in rules.items() if value is not None}
    sampling = Sampling(**given, seed=options.pop("seed"))
    return sampling if given and sampling.temperature >= _COLDEST else None
