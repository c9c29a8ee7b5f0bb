"""`qpack generate`."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any

import click
import msgspec
from click.core import ParameterSource

from qpack.format_spec.base.errors import UsageError, warn
from qpack.format_spec.base.text_file import read_text
from qpack.loaders.decoding.conversation import opening
from qpack.loaders.decoding.generation_settings import defaults_of
from qpack.loaders.decoding.request import Usage
from qpack.loaders.decoding.text.prompts import Prompt, encode_prompt
from qpack.loaders.models.generation_keys import SamplingOptions
from qpack.loaders.models.tokenizer.rendering import prepare_to_render
from .loading import Loader
from .options import PATH, json_option
from .output.display import counted, print_json, tell
from .output.replies import describe_drafts, say_json, say_reply, showing_prefill
from .text_input import read_prompt
from .text_options import take_sampling, text_options

# JSON that is cut short is of no use, and reasoning may come before it.
_TOKENS_FOR_A_SCHEMA = 4096
_LONGEST_SCHEMA = 1 << 22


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
    drafted_tokens: int
    accepted_tokens: int
    cuda_graph: bool
    paths: list[str]
    host_bytes: int
    hit_rate: float | None
    reasoning: str | msgspec.UnsetType = msgspec.UNSET


def _schema_in(_: object, __: object, path: str | None) -> object:
    if path is None:
        return None
    from qpack.loaders.decoding.sampling.schema import grammar_of

    text = next(read_text(path, _LONGEST_SCHEMA), "")
    if len(text) == _LONGEST_SCHEMA:
        raise UsageError(f"{path} is too long for a schema")
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}") from None
    # A bad schema should not wait for the model to load.
    grammar_of(schema)
    return schema


@click.command()
@click.argument("file", type=PATH, metavar="MODEL")
@click.option("-p", "--prompt", help="The text to continue. Any piped text goes before it.")
@click.option(
    "--chat", is_flag=True, help="Wrap the prompt in the model's chat template, as a user message."
)
@click.option(
    "--schema",
    type=PATH,
    metavar="FILE",
    callback=_schema_in,
    help="Hold the answer to the JSON schema in this file, and print only the JSON. -n is then "
    f"{_TOKENS_FOR_A_SCHEMA} by default.",
)
@text_options(default_tokens=128)
@json_option
def generate(
    file: str,
    prompt: str | None,
    chat: bool,
    schema: object,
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

    MODEL is a GGUF or a .qpack artifact: a file, or a name in Ollama's store or on the Hugging Face
    Hub. Decoding is greedy unless --temperature, --top-k, --top-p or --min-p is given, here or in
    Ollama's Modelfile. The text streams to stdout, and timings go to stderr.
    """
    chat = chat or any(option is not None for option in (system, think, chat_template))
    if chat:
        prepare_to_render()
    sampling = take_sampling(options)
    loader = Loader(options)
    model = loader.open(file, chat_template, is_chat=chat)
    defaults = defaults_of(model.modelfile, SamplingOptions())
    if click.get_current_context().get_parameter_source("count") is ParameterSource.DEFAULT:
        count = defaults.max_new_tokens or (count if schema is None else _TOKENS_FOR_A_SCHEMA)
    most = model.choose_context(context)
    text = read_prompt(model, most, prompt)
    messages = defaults.with_opening([*opening(system), {"role": "user", "content": text}])

    @cache
    def encoded() -> Prompt:
        return encode_prompt(model.tokenizer, messages if chat else text, most, think)

    # A GPU keeps room for the context, and LongRoPE picks its factors by it, so they get no more
    # than is needed. A prompt that may be too long should not wait for the load either.
    if loader.device != "cpu" or model.has_long_rope or len(text) >= most:
        context = min(most, max(len(encoded().ids), 1) + count)
    else:
        context = most
    with loader.loaded(model, context, "shorten the prompt, lower -n") as llm:
        with showing_prefill() as progress:
            asked = {"stop": stops, "think": think, "schema": schema, **sampling}
            reply = llm.stream(encoded(), count, progress=progress, _defaults=defaults, **asked)
            if as_json:
                list(reply)
            elif schema is None:
                say_reply(reply.pieces(), "" if chat else text)
            else:
                say_json(reply)
        if schema is not None and reply.stopped_by != "end of text":
            warn(f"the answer was cut short ({reply.stopped_by}), so it may not be whole JSON")
        weights = llm._runner.weights
        result = Generation(
            file=llm.report.file,
            device=weights.device,
            dtype=llm._runner.dtype,
            prompt_tokens=encoded().ids,
            tokens=reply.tokens,
            text=reply.text,
            stopped_by=reply.stopped_by,
            load_seconds=loader.seconds,
            prompt_seconds=reply.seconds[0],
            tokens_per_second=reply.tokens_per_second,
            drafted_tokens=reply.usage.drafted_tokens,
            accepted_tokens=reply.usage.accepted_tokens,
            cuda_graph=llm._runner.replays_graph,
            paths=sorted({weight.path for weight in weights.values()}),
            host_bytes=llm.report.host_bytes,
            hit_rate=weights._backend.hit_rate(),
            reasoning=reply.reasoning or msgspec.UNSET,
        )
    loader.tell_device(llm)
    if as_json:
        print_json(result)
    else:
        _tell_timings(result, reply.usage)


def _tell_timings(result: Generation, usage: Usage) -> None:
    how = f"{result.dtype}; {', '.join(result.paths)}"
    speed = "" if result.tokens_per_second is None else f", {result.tokens_per_second:.1f} tokens/s"
    graph = " as a CUDA graph" if result.cuda_graph else ""
    tell(f"load    {result.load_seconds:.2f} s on {result.device} ({how})")
    tell(f"prompt  {counted(len(result.prompt_tokens), 'token')} in {result.prompt_seconds:.2f} s")
    tell(f"output  {counted(len(result.tokens), 'token')}{speed}{graph} ({result.stopped_by})")
    if usage.drafted_tokens:
        tell(f"draft   {describe_drafts(usage)}")
    if result.hit_rate is not None:
        tell(f"experts {result.hit_rate:.0%} hit rate in the GPU's cache")
