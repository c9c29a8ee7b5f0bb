"""`qpack generate`."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import click
import msgspec

from ..format_spec.base.errors import QpackError, UsageError
from ..loaders.extras import require_extra
from .display import counted, print_json, say_piece, tell
from .options import PATH, json_option, source_option

# Below this, float32 would make 0 of the temperature.
_COLDEST = 1e-30


class Generation(msgspec.Struct, frozen=True):
    """The first token comes from the prompt's pass, so `tokens_per_second` counts the others."""

    file: str
    device: str
    dtype: str
    prompt_tokens: list[int]
    tokens: list[int]
    text: str
    stopped_by: Literal["end of text", "token limit", "context length"]
    load_seconds: float
    prompt_seconds: float
    tokens_per_second: float | None
    cuda_graph: bool
    paths: list[str]


class _Number(click.FloatRange):
    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        number = super().convert(value, param, ctx)
        return number if math.isfinite(number) else self.fail(f"{value} is not finite", param, ctx)


@click.command()
@click.argument("file", type=PATH)
@click.option("-p", "--prompt", required=True, help="The text to continue.")
@click.option(
    "-n",
    "--tokens",
    "count",
    type=click.IntRange(min=1),
    default=128,
    show_default=True,
    metavar="TOKENS",
    help="The most tokens to generate.",
)
@click.option("--device", default="cuda", show_default=True, help="cuda, cuda:1, cpu or auto.")
@click.option(
    "--dtype",
    type=click.Choice(["float16", "bfloat16", "float32"]),
    help="Of the activations. By default, float16 on a GPU and float32 on the CPU.",
)
@click.option("--temperature", type=_Number(0), help="Sample at this temperature; 0 is greedy.")
@click.option("--top-k", type=click.IntRange(1), help="Sample among the K likeliest tokens.")
@click.option("--top-p", type=_Number(0, 1), help="Sample among the likeliest that add up to P.")
@click.option(
    "--min-p", type=_Number(0, 1), help="Sample among those P times as likely as the best."
)
@click.option("--seed", type=click.IntRange(0, 2**64 - 1), help="Makes sampling repeat.")
@click.option("--chat", is_flag=True, help="Send the prompt as a message, in the chat template.")
@click.option("--tokenizer", metavar="NAME", help="A folder or Hub name, instead of the file's.")
@source_option
@json_option
def generate(file: str, prompt: str, count: int, chat: bool, as_json: bool, **options: Any) -> None:
    """Continue a prompt with the likeliest token at each step, or by sampling.

    FILE is an artifact or a GGUF. The text goes to stdout as it comes, and timings to stderr.
    """
    # torch takes seconds to import, which `qpack --help` should not wait for.
    require_extra("hf", "qpack generate")
    import torch

    from ..hf import from_pretrained

    sampling = _sampling(options)
    started = time.perf_counter()
    model, tokenizer = from_pretrained(file, **options)
    load_seconds = time.perf_counter() - started
    with model.qpack:
        ids = _encode(tokenizer, prompt, chat)
        echo = None if as_json else "" if chat else prompt
        try:
            result = _continue(model, tokenizer, ids, count, sampling, echo, load_seconds)
        except torch.OutOfMemoryError as error:
            raise QpackError(
                f"no room for {len(ids) + count:,} tokens; lower -n. {error}"
            ) from None
    if as_json:
        print_json(result)
    else:
        _tell_timings(result)


def _sampling(options: dict[str, Any]) -> Any:
    """Takes its own options out. A rule alone means a temperature of 1."""
    from ..loaders.decoding.sampling import Sampling

    rules = {name: options.pop(name) for name in ("temperature", "top_k", "top_p", "min_p")}
    given, seed = (
        {name: value for name, value in rules.items() if value is not None},
        options.pop("seed"),
    )
    is_greedy = not given or given.get("temperature", 1) < _COLDEST
    return None if is_greedy else Sampling(**given, seed=seed)


def _encode(tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise UsageError("the prompt is not UTF-8") from None
    if chat:
        prompt = _as_message(tokenizer, prompt)
    ids: list[int] = tokenizer.encode(prompt, add_special_tokens=not chat, verbose=False)
    bos = tokenizer.bos_token_id
    return [bos] if not ids and bos is not None else ids


def _as_message(tokenizer: Any, prompt: str) -> str:
    if not tokenizer.chat_template:
        raise UsageError("the tokenizer has no chat template, so --chat cannot be used")
    messages = [{"role": "user", "content": prompt}]
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # A template is a program, and can fail in any way.
        raise QpackError(f"the chat template failed: {error}") from error
    return str(text)


def _continue(
    model: Any,
    tokenizer: Any,
    ids: list[int],
    count: int,
    sampling: Any,
    echo: str | None,
    load_seconds: float,
) -> Generation:
    """Prints `echo` and then the new text, unless it is None."""
    from ..loaders.decoding.decoder import Decoder
    from ..loaders.decoding.text_stream import stream_text

    eos = model.generation_config.eos_token_id
    stops = eos if isinstance(eos, list) else [eos]
    decoder = Decoder(model, len(ids) + count, sampling)
    tokens = _Timed(decoder.generate(ids, count, stops))
    pieces = stream_text(tokenizer, ids, (token for token in tokens if token not in stops))
    text = "".join(pieces if echo is None else _shown(echo, pieces))
    first, *others = tokens.seconds
    ran_out: Any = "token limit" if len(tokens.ids) == count else "context length"
    return Generation(
        file=model.qpack.report.file,
        device=model.qpack.device,
        dtype=str(model.dtype).removeprefix("torch."),
        prompt_tokens=ids,
        tokens=tokens.ids,
        text=text,
        stopped_by="end of text" if tokens.ids[-1] in stops else ran_out,
        load_seconds=load_seconds,
        prompt_seconds=first,
        tokens_per_second=len(others) / sum(others) if others else None,
        cuda_graph=decoder.replays_graph,
        paths=sorted({weight.path for weight in model.qpack.values()}),
    )


class _Timed:
    """Notes each token and the time that making it took, apart from showing it."""

    def __init__(self, tokens: Iterator[int]) -> None:
        self._tokens = tokens
        self.ids: list[int] = []
        self.seconds: list[float] = []

    def __iter__(self) -> Iterator[int]:
        asked = time.perf_counter()
        for token in self._tokens:
            self.seconds.append(time.perf_counter() - asked)
            self.ids.append(token)
            yield token
            asked = time.perf_counter()


def _shown(echo: str, pieces: Iterable[str]) -> Iterator[str]:
    say_piece(echo)
    for piece in pieces:
        say_piece(piece)
        yield piece
    say_piece("\n")


def _tell_timings(result: Generation) -> None:
    how = f"{result.dtype}; {', '.join(result.paths)}"
    speed = "" if result.tokens_per_second is None else f", {result.tokens_per_second:.1f} tokens/s"
    graph = " as a CUDA graph" * result.cuda_graph
    tell(f"load    {result.load_seconds:.2f} s on {result.device} ({how})")
    tell(f"prompt  {counted(len(result.prompt_tokens), 'token')} in {result.prompt_seconds:.2f} s")
    tell(f"output  {counted(len(result.tokens), 'token')}{speed}{graph} ({result.stopped_by})")
