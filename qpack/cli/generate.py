"""`qpack generate`, and what `qpack chat` shares with it."""

import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Literal, Self

import click
import msgspec

from qpack.format_spec.base.errors import DeviceError
from qpack.loaders.core.extras import require_extra
from qpack.loaders.cpu.threads import thread_count
from qpack.loaders.decoding.prompts import encode_chat, encode_text
from qpack.loaders.decoding.text_stream import UntilStop, stream_text
from qpack.loaders.sources import locate
from .devices import resolve_device
from .options import PATH, json_option
from .output.display import counted, print_json, say_piece, tell
from .text_options import take_sampling, text_options

StopReason = Literal["end of text", "stop text", "token limit", "context length"]


class Generation(msgspec.Struct, frozen=True):
    """What `--json` prints. `tokens_per_second` leaves out the first token, which is prefill's."""

    file: str
    device: str
    dtype: str
    prompt_tokens: list[int]
    tokens: list[int]
    text: str
    stopped_by: StopReason
    load_seconds: float
    prompt_seconds: float
    tokens_per_second: float | None
    cuda_graph: bool
    paths: list[str]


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
    as_json: bool,
    **options: Any,
) -> None:
    """Generate text from a prompt.

    MODEL is a GGUF or a .qpack artifact: a file, or a name on the Hugging Face Hub. Decoding is
    greedy unless --temperature, --top-k, --top-p or --min-p is given. The text streams to stdout,
    and timings go to stderr.
    """
    require_extra("hf", "qpack generate")
    prompt = _read_prompt() if prompt is None else prompt
    with LoadedModel(file, options) as loaded:
        if chat := chat or system is not None:
            messages = [*opening(system), {"role": "user", "content": prompt}]
            ids = encode_chat(loaded.tokenizer, messages)
        else:
            ids = encode_text(loaded.tokenizer, prompt)
        decoder = loaded.decoder(len(ids) + count)
        reply = Reply(loaded, decoder, ids, count, stops)
        text = "".join(reply if as_json else _shown("" if chat else prompt, reply))
        first, *others = reply.seconds
        result = Generation(
            file=loaded.model.qpack.report.file,
            device=loaded.model.qpack.device,
            dtype=str(loaded.model.dtype).removeprefix("torch."),
            prompt_tokens=ids,
            tokens=reply.tokens,
            text=text,
            stopped_by=reply.stop_reason,
            load_seconds=loaded.load_seconds,
            prompt_seconds=first,
            tokens_per_second=len(others) / sum(others) if others else None,
            cuda_graph=decoder.replays_graph,
            paths=sorted({weight.path for weight in loaded.model.qpack.values()}),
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


def decode_input(data: bytes) -> str:
    """Decode input and drop its final newline. Invalid UTF-8 is refused later, as in arguments."""
    return re.sub(r"\r?\n\Z", "", data.decode("utf-8-sig", "surrogateescape"))


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


class LoadedModel:
    """A loaded model and tokenizer. Exiting frees the weights and explains out-of-memory errors."""

    def __init__(self, file: str, options: dict[str, Any]) -> None:
        # torch takes seconds to import, which `qpack --help` should not wait for.
        import torch

        from qpack.hf import from_pretrained
        from qpack.loaders.torch.modules import check_torch_reaches

        # transformers' advice on optional kernels would interrupt the generated text.
        logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
        self._sampling = take_sampling(options)
        file, options["source"] = locate(file, options["source"])
        self._is_auto = options["device"] == "auto"
        options["device"] = resolve_device(options["device"], check_torch_reaches)
        if options["device"] == "cpu":
            # With the same number, torch's operators and qpack's kernels share their threads.
            torch.set_num_threads(thread_count(options["threads"]))
        started = time.perf_counter()
        self.model, self.tokenizer = from_pretrained(file, **options)
        self.load_seconds = time.perf_counter() - started

    def tell_device(self) -> None:
        """Say which device `--device auto` took."""
        if self._is_auto:
            tell(f"device  {self.model.qpack.report._where}")

    def decoder(self, capacity: int, remembers: bool = False) -> Any:
        from qpack.loaders.decoding.decoder import Decoder

        return Decoder(self.model, capacity, self._sampling, remembers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        import torch

        self.model.qpack.close()
        # torch has no exception class for running out of memory on the CPU.
        is_refused = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
        if is_refused or isinstance(error, torch.OutOfMemoryError | MemoryError):
            raise DeviceError(
                "not enough memory for the KV cache and the activations; shorten the prompt, "
                f"lower -n or take a smaller model. {error}"
            ) from None


class Reply:
    """Streams a reply's text, and records each token and its time, not counting printing."""

    def __init__(
        self, loaded: LoadedModel, decoder: Any, prompt: list[int], count: int, stops: Sequence[str]
    ) -> None:
        eos = loaded.model.generation_config.eos_token_id
        self._stop_tokens, self._count = eos if isinstance(eos, list) else [eos], count
        self.tokens: list[int] = []
        self.seconds: list[float] = []
        tokens = self._timed(decoder.generate(prompt, count, self._stop_tokens))
        self._pieces = UntilStop(stream_text(loaded.tokenizer, prompt, tokens), stops)

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    @property
    def stop_reason(self) -> StopReason:
        if self._pieces.has_stopped:
            return "stop text"
        if self.tokens[-1] in self._stop_tokens:
            return "end of text"
        return "token limit" if len(self.tokens) == self._count else "context length"

    def _timed(self, tokens: Iterator[int]) -> Iterator[int]:
        asked = time.perf_counter()
        for token in tokens:
            self.seconds.append(time.perf_counter() - asked)
            self.tokens.append(token)
            if token not in self._stop_tokens:
                yield token
            asked = time.perf_counter()


def _shown(echo: str, pieces: Iterable[str]) -> Iterator[str]:
    """Print `echo` and then the pieces, but nothing until prefill has succeeded."""
    for index, piece in enumerate(chain(pieces, [None])):
        if not index:
            say_piece(echo)
        say_piece("\n" if piece is None else piece)
        yield piece or ""


def _tell_timings(result: Generation) -> None:
    how = f"{result.dtype}; {', '.join(result.paths)}"
    speed = "" if result.tokens_per_second is None else f", {result.tokens_per_second:.1f} tokens/s"
    graph = " as a CUDA graph" * result.cuda_graph
    tell(f"load    {result.load_seconds:.2f} s on {result.device} ({how})")
    tell(f"prompt  {counted(len(result.prompt_tokens), 'token')} in {result.prompt_seconds:.2f} s")
    tell(f"output  {counted(len(result.tokens), 'token')}{speed}{graph} ({result.stopped_by})")
