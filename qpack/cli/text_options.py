"""The options of `qpack generate` and `qpack chat`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import click

from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.base.text_file import read_text
from .devices import Command, device_options
from .options import PATH, lora_option, source_option

_LONGEST_TEMPLATE = 1 << 22
_SAMPLING_OPTIONS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "repeat_last_n",
    "presence_penalty",
    "frequency_penalty",
    "seed",
)


class _Number(click.FloatRange):
    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        number: float = super().convert(value, param, ctx)
        return number if math.isfinite(number) else self.fail(f"{value} is not finite", param, ctx)


def _stop_texts(_: object, __: object, texts: Sequence[str]) -> Sequence[str]:
    if not all(texts):
        raise click.BadParameter("an empty text would stop at once")
    return texts


def _template_in(_: object, __: object, path: str | None) -> str | None:
    if path is None:
        return None
    template = next(read_text(path, _LONGEST_TEMPLATE), "")
    if len(template) == _LONGEST_TEMPLATE:
        raise UsageError(f"{path} is too long for a chat template")
    if "{{" not in template and "{%" not in template:
        raise UsageError(f"{path} is not a chat template: it has no Jinja tags")
    return template


# The command gets the file's text, to pass to `fit_template`.
chat_template_option = click.option(
    "--chat-template",
    type=PATH,
    metavar="FILE",
    callback=_template_in,
    help="Use the Jinja chat template in this file, not the model's.",
)

draft_option = click.option(
    "--draft",
    default="auto",
    show_default=True,
    metavar="auto|none|MODEL",
    help="Where speculative decoding gets its guesses: auto takes the model's MTP layer and a "
    "lookup in the text, and MODEL is a smaller model with the same vocabulary.",
)

dtype_option = click.option(
    "--dtype",
    type=click.Choice(["float16", "bfloat16", "float32"]),
    help="The dtype of a GPU's activations. By default float16, or bfloat16 for a model that "
    "overflows float16. The CPU computes in float32.",
)


def text_options(default_tokens: int | None) -> Callable[[Command], Command]:
    options: list[Callable[[Command], Command]] = [
        click.option(
            "--system", metavar="TEXT", help="The system prompt. Implies the model's chat template."
        ),
        click.option(
            "-n",
            "--tokens",
            "count",
            type=click.IntRange(min=1),
            default=default_tokens,
            show_default=True,
            metavar="TOKENS",
            help="The maximum number of tokens to generate for a reply.",
        ),
        click.option(
            "--stop",
            "stops",
            metavar="TEXT",
            multiple=True,
            callback=_stop_texts,
            help="Stop at this string, and leave it out of the output. Can be repeated.",
        ),
        click.option(
            "--context",
            type=click.IntRange(2),
            metavar="TOKENS",
            help="The most tokens that a prompt and its reply may have.  [default: the model's]",
        ),
        click.option(
            "--think/--no-think",
            default=None,
            help="Turn reasoning on or off, by the chat template's switch.",
        ),
        chat_template_option,
        click.option(
            "--temperature",
            type=_Number(0),
            help="The sampling temperature; 0 is greedy.",
        ),
        click.option(
            "--top-k",
            type=click.IntRange(0),
            help="Sample from only this many of the likeliest tokens; 0 is all of them.",
        ),
        click.option(
            "--top-p",
            type=_Number(0, 1),
            help="Sample from the likeliest tokens whose probabilities add up to this.",
        ),
        click.option(
            "--min-p",
            type=_Number(0, 1),
            help="Sample from the tokens whose probability is at least this fraction of the top "
            "token's.",
        ),
        click.option(
            "--repetition-penalty",
            type=_Number(0, min_open=True),
            help="Above 1, this lowers the logits of the tokens that are in the context.",
        ),
        click.option(
            "--repeat-last-n",
            type=click.IntRange(-1),
            metavar="TOKENS",
            help="How far back the repetition penalty looks; -1 is the whole context.  [default: "
            "64 in chat, -1 in generate]",
        ),
        click.option(
            "--presence-penalty",
            type=_Number(-2, 2),
            help="Subtract this from the logit of each token that the reply has already.",
        ),
        click.option(
            "--frequency-penalty",
            type=_Number(-2, 2),
            help="Subtract this from a token's logit for each time that the reply has it.",
        ),
        click.option(
            "--seed",
            type=click.IntRange(0, 2**64 - 1),
            help="The seed for sampling. The same seed gives the same output.",
        ),
        draft_option,
        device_options(),
        dtype_option,
        lora_option,
        click.option(
            "--tokenizer",
            metavar="NAME",
            help="Use the tokenizer in this folder or Hugging Face repo, not the model file's.",
        ),
        source_option,
    ]

    def add_to(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add_to


def take_sampling(options: dict[str, Any]) -> dict[str, Any]:
    """Pop the sampling options, which are arguments of `LLM.stream`."""
    return {name: options.pop(name) for name in _SAMPLING_OPTIONS}
