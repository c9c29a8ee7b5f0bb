"""`qpack generate`."""

import sys
from collections.abc import Sequence
from typing import Any

import click
import msgspec

from qpack.loaders.core.extras import require_extra
from qpack.loaders.decoding.conversation import opening
from qpack.loaders.decoding.prompts import Prompt, encode_prompt
from qpack.loaders.models.tokenizer.rendering import prepare_to_render
from qpack.loaders.models.tokenizer.wrapped import WrappedTokenizer
from .loading import LoadedModel
from .options import PATH, json_option
from .output.display import counted, print_json, tell
from .output.replies import say_reply
from .text_options import decode_input, take_sampling, text_options

# The values at which each option has no effect. They replace the file's.
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


class Generation(msgspec.Struct, frozen=True):
    """What `--json` prints. `tokens_per_second` leaves out the first token, which is prefill's."""

    file: str
    device: str
    dtype: str
    prompt_tokens: list[int]
    tokens: list[int]
    text: str
    stopped_by: str
    load_seconds: float
    prompt_seconds: float
    tokens_per_second: float | None
    cuda_graph: bool
    paths: list[str]
    host_bytes: int
    hit_rate: float | None
    reasoning: str | msgspec.UnsetType = msgspec.UNSET


@click.command()
@click.argument("file", type=PATH, metavar="MODEL")
@click.option("-p", "--prompt", help="The text to continue. By default, standard input.")
@click.option(
    "--chat", is_flag=True, help="Wrap the prompt in the model's chat template, as a user message."
)
@text_options(default_tokens=128)
@json_option
def generate(
    file: str,
    prompt: str | None,
    chat: bool,
    system: str | None,
    count: int,
    stops: Sequence[str],
    context: int | None,
    think: bool | None,
    chat_template: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Generate text from a prompt.

    MODEL is a GGUF or a .qpack artifact: a file, or a name on the Hugging Face Hub. Decoding is
    greedy unless --temperature, --top-k, --top-p or --min-p is given. The text streams to stdout,
    and timings go to stderr.
    """
    if chat := chat or (system, think, chat_template) != (None, None, None):
        prepare_to_render()
    require_extra("hf", "qpack generate")
    from qpack.loaders.decoding.generator import Generator, context_for

    given = {name: value for name, value in take_sampling(options).items() if value is not None}
    is_sampled = not given.keys().isdisjoint(_NEUTRAL)
    sampling: Any = _NEUTRAL | {"do_sample": is_sampled, "repetition_penalty": 1.0} | given
    prompt = _read_prompt() if prompt is None else prompt
    messages, encoded = [*opening(system), {"role": "user", "content": prompt}], Prompt([])

    def encode(opened: Any) -> int:
        nonlocal encoded
        most = context_for(opened, context)
        tokenizer = WrappedTokenizer(opened.tokenizer)
        encoded = encode_prompt(tokenizer, messages if chat else prompt, most, think)
        # LongRoPE picks its factors by the size of the context, so that is no more than needed.
        return min(most, max(len(encoded.ids), 1) + count)

    with LoadedModel(
        file, options, "shorten the prompt, lower -n", encode, chat_template
    ) as loaded:
        generator = Generator(
            loaded.model, loaded.tokenizer, context=loaded.context, keep_cache=False
        )
        reply = generator.stream(encoded, count, stop=stops, think=think, **sampling)
        if as_json:
            list(reply)
        else:
            say_reply(reply.pieces(), "" if chat else prompt)
        result = Generation(
            file=loaded.model.qpack.report.file,
            device=loaded.model.qpack.device,
            dtype=str(loaded.model.dtype).removeprefix("torch."),
            prompt_tokens=encoded.ids,
            tokens=reply.tokens,
            text=reply.text,
            stopped_by=reply.stopped_by,
            load_seconds=loaded.load_seconds,
            prompt_seconds=reply.seconds[0],
            tokens_per_second=reply.tokens_per_second,
            cuda_graph=generator._replays_graph,
            paths=sorted({weight.path for weight in loaded.model.qpack.values()}),
            host_bytes=loaded.model.qpack.report.host_bytes,
            hit_rate=loaded.model.qpack._backend.hit_rate(),
            reasoning=reply.reasoning or msgspec.UNSET,
        )
    loaded.tell_device()
    if as_json:
        print_json(result)
    else:
        _tell_timings(result)


def _read_prompt() -> str:
    """Read the prompt from stdin, without its final newline."""
    if sys.stdin.isatty():
        tell("type the prompt, and end it with Ctrl-D")
    return decode_input(sys.stdin.buffer.read())


def _tell_timings(result: Generation) -> None:
    how = f"{result.dtype}; {', '.join(result.paths)}"
    speed = "" if result.tokens_per_second is None else f", {result.tokens_per_second:.1f} tokens/s"
    graph = " as a CUDA graph" * result.cuda_graph
    tell(f"load    {result.load_seconds:.2f} s on {result.device} ({how})")
    tell(f"prompt  {counted(len(result.prompt_tokens), 'token')} in {result.prompt_seconds:.2f} s")
    tell(f"output  {counted(len(result.tokens), 'token')}{speed}{graph} ({result.stopped_by})")
    if result.hit_rate is not None:
        tell(f"experts {result.hit_rate:.0%} hit rate in the GPU's cache")
