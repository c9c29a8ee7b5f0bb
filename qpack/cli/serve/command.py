"""The options of `qpack serve`, and its choice of an engine."""

import re
from difflib import get_close_matches
from typing import Any

import click

from qpack.cli.devices import device_options
from qpack.cli.options import PATH, lora_option, source_option
from qpack.cli.output.display import say
from qpack.cli.text_options import chat_template_option, draft_option
from qpack.format_spec.base.errors import UsageError
from qpack.loaders.models.compatibility import why_not_on_vllm
from qpack.loaders.models.header import Header
from qpack.loaders.sources import locate
from qpack.loaders.vllm.requirements import installed_vllm, why_no_vllm
from .builtin import DEFAULT_CACHE_MEMORY, DEFAULT_PARALLEL, serve_builtin
from .settings import Settings


# No -h, since click would find one inside vLLM's -cc.cudagraph_mode.
@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("model", type=PATH)
@click.argument("others", nargs=-1, type=click.UNPROCESSED, metavar="[--api-key KEY] [VLLM'S]")
@click.option(
    "--engine",
    type=click.Choice(["auto", "builtin", "vllm"]),
    default="auto",
    show_default=True,
    help="auto takes vLLM if it is installed and can run the model on the device, or if one of its "
    "options is given.",
)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="The port to listen on.",
)
@click.option(
    "--context",
    type=click.IntRange(2),
    metavar="TOKENS",
    help="The most tokens that a prompt and its reply may have.  [default: the model's, or what "
    "fits on the GPU]",
)
@click.option(
    "--parallel",
    type=click.IntRange(1),
    metavar="N",
    help="How many replies share a step. The rest queue.  "
    f"[default: {DEFAULT_PARALLEL}, or vLLM's]",
)
@click.option(
    "--cache-memory",
    metavar="SIZE",
    help="The most that the built-in server keeps of earlier conversations' KV caches.  "
    f"[default: {DEFAULT_CACHE_MEMORY}]",
)
@draft_option
@lora_option
@device_options()
@click.option(
    "--dtype",
    metavar="TYPE",
    help="The dtype of a GPU's activations: float16, bfloat16 or float32.",
)
@click.option(
    "--tensor-parallel-size",
    "-tp",
    type=click.IntRange(1),
    metavar="N",
    help="The number of GPUs that vLLM splits each layer across.",
)
@click.option(
    "--tokenizer",
    metavar="NAME",
    help="Use the tokenizer in this folder or Hugging Face repo, not the model file's.",
)
@chat_template_option
@source_option
def serve(engine: str, **options: Any) -> None:
    """Serve a model over OpenAI's HTTP API, with qpack's built-in server or with vLLM.

    MODEL is a GGUF or a .qpack artifact: a file, or a name in Ollama's store or on the Hugging Face
    Hub. After it, --api-key KEY makes every route but /health ask for that key, and so does
    VLLM_API_KEY. Any other option is vLLM's; `vllm serve --help=all` lists them.
    """
    settings = Settings(**options)
    if settings.model == "-h":
        return say(click.get_current_context().get_help())
    if settings.model.startswith("-"):
        raise UsageError(f"MODEL must come before {settings.model.partition('=')[0]}")
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", settings.device):
        raise UsageError(
            f"--device is {settings.device!r}; it must be auto, cpu, cuda or like cuda:1"
        )
    if settings.vllm_option and (engine == "builtin" or not installed_vllm()):
        _refuse_if_mistyped(settings.vllm_option)
    if engine == "builtin":
        return serve_builtin(settings, "built-in")
    if engine == "auto" and (obstacle := _why_not_vllm(settings)):
        return serve_builtin(settings, f"built-in, since {obstacle}")
    from .on_vllm import serve_on_vllm

    serve_on_vllm(settings)


def _refuse_if_mistyped(option: str) -> None:
    """A slip of the finger should not get the advice to install vLLM."""
    own = ["--api-key", *(name for parameter in serve.params for name in parameter.opts)]
    if option not in own and (similar := get_close_matches(option, own, n=1, cutoff=0.85)):
        raise UsageError(f"there is no option {option}; did you mean {similar[0]}?")


def _why_not_vllm(settings: Settings) -> str | None:
    if settings.vllm_option:
        return None
    if obstacle := why_no_vllm(settings.device):
        return obstacle
    header = Header.read(*locate(settings.model, settings.source))
    return why_not_on_vllm(header, with_tokenizer=settings.tokenizer is None)
