"""`qpack.LLM`: text from a model's file."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any, Self

from qpack.format_spec.base.errors import UsageError, bad_value
from qpack.format_spec.base.paths import StrPath
from qpack.format_spec.base.sizes import parse_size, whole_number
from qpack.format_spec.base.workers import Progress, in_background
from qpack.loaders.core.arrays import describe
from qpack.loaders.core.report import Report
from qpack.loaders.load import with_cpu_fallback
from qpack.loaders.operators.base import Floats
from .generation_settings import GenerationSettings, read_settings
from .memory_errors import explaining_memory_errors
from .model_file import ModelFile
from .reply import Reply
from .request import Request
from .runner import Runner
from .text.prompts import Messages, Prompt, as_token_ids, check_ids, encode_text
from .text_generator import TextGenerator


class LLM(TextGenerator):
    """Loads an artifact or a GGUF on `device`, and generates text from it.

    `context` is the most tokens that a prompt and its reply may have: by default, the model's
    limit, or an Ollama model's num_ctx. The KV cache grows as needed. With `keep_cache`, a call
    prefills only what its prompt does not share with earlier prompts and replies. Those before the
    latest are kept within `cache_memory`, in bytes or like "10GiB".

    `draft` says where speculative decoding gets its guesses: "auto" takes the model's MTP layer and
    a lookup in the text, a smaller model's name takes that and the lookup, and "none" turns it off.

    `lora` is an adapter to apply: a GGUF file, or a PEFT folder. Drafts are made without it.

    Any thread may use it. Up to `parallel` replies share each step, and the others queue.

    `tokenizer` is a tokenizer, name or folder to use instead of the file's. `dtype` is that of a
    GPU's activations. The other arguments are those of `qpack.load`, but a CPU's `activations` are
    "int8" by default.
    """

    def __init__(
        self,
        path: StrPath | ModelFile,
        device: object = "auto",
        context: int | None = None,
        draft: StrPath = "auto",
        lora: StrPath | None = None,
        *,
        tokenizer: object = None,
        keep_cache: bool = True,
        cache_memory: int | str = "1GiB",
        parallel: int = 16,
        dtype: object = None,
        source: StrPath | None = None,
        on_mismatch: str = "raw",
        arch: str | None = None,
        threads: int | None = None,
        activations: str = "int8",
        gpu_memory: int | str | None = None,
        allow_nonfinite: bool = False,
        progress: Progress | None = None,
    ) -> None:
        if not (progress is None or callable(progress)):
            raise UsageError(f"progress must be a function, not {progress!r}")
        if whole_number("parallel", parallel) < 1:
            raise bad_value("parallel", parallel, "a whole number from 1")
        self._parallel = parallel
        cache_bytes = parse_size(cache_memory)
        file = path if isinstance(path, ModelFile) else ModelFile(path, source, tokenizer)
        super().__init__(file.choose_context(context))
        with in_background(lambda: file.tokenizer) as opening, ExitStack() as unless_built:

            def report(done: int, total: int) -> None:
                # If the tokenizer is refused, the rest of the load would be wasted.
                if opening.done():
                    opening.result()
                if progress:
                    progress(done, total)

            load_on = partial(
                Runner,
                file,
                context=self.context,
                keep_cache=keep_cache,
                cache_bytes=cache_bytes,
                parallel=parallel,
                draft=draft,
                lora=lora,
                dtype=dtype,
                on_mismatch=on_mismatch,
                arch=arch,
                threads=threads,
                activations=activations,
                gpu_memory=gpu_memory,
                allow_nonfinite=allow_nonfinite,
                progress=report,
            )
            self._runner = with_cpu_fallback(load_on, device)
            unless_built.callback(self._runner.close)
            self.tokenizer = opening.result()
            self._generation = read_settings(file)
            unless_built.pop_all()

    @property
    def report(self) -> Report:
        """How the weights were loaded, and on which device."""
        return self._runner.weights.report

    def generate(
        self,
        prompt: str | Messages | Sequence[int] | Prompt,
        max_new_tokens: int | None = None,
        **options: Any,
    ) -> Reply:
        """Like `stream`, but the reply is finished: read its `text`."""
        (reply,) = self.generate_batch([prompt], max_new_tokens, **options)
        return reply

    def generate_batch(
        self,
        prompts: Iterable[str | Messages | Sequence[int] | Prompt],
        max_new_tokens: int | None = None,
        **options: Any,
    ) -> list[Reply]:
        """The finished reply that `generate` would give to each prompt. They share steps."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise UsageError(f"prompts is {describe(prompts)}; it must be a list of prompts")
        replies = []
        try:
            for prompt in prompts:
                replies.append(self.stream(prompt, max_new_tokens, **options))
            _read_in_turns(replies, self._parallel)
        finally:
            # A traceback would keep the others queued, and later calls would run them.
            for reply in replies:
                reply.close()
        return replies

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The text's token ids. With `add_special_tokens`, also any BOS that the model wants."""
        if not isinstance(text, str):
            raise UsageError(f"text is {describe(text)}; it must be a string")
        return encode_text(self.tokenizer, text, add_special_tokens)

    def logits(self, ids: Sequence[int]) -> Floats:
        """The logits after each of these tokens, as NumPy float32, [positions, vocabulary]."""
        tokens = as_token_ids(ids)
        if tokens is None:
            raise UsageError(f"ids is {describe(ids)}; it must be a list of token ids")
        check_ids(tokens, self._generation.vocabulary)
        if len(tokens) > self.context:
            raise UsageError(f"{len(tokens):,} tokens do not fit a context of {self.context:,}")
        with explaining_memory_errors():
            return self._runner.logits(self._runner.hidden_states(tokens, len(tokens)))

    def close(self) -> None:
        """Free the weights and the KV cache. Later calls raise."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<qpack.LLM {self.report.file!r} on {self.report.device}>"

    def _settings(self) -> GenerationSettings:
        return self._generation

    def _tokens(self, request: Request) -> Iterator[int]:
        return self._runner.generate(request)

    def _in_turn(self, tokens: Iterator[int]) -> Iterator[int]:
        """The scheduler lets threads share steps, so they need not take turns."""
        return tokens


def _read_in_turns(replies: list[Reply], at_once: int) -> None:
    """A reply that is not read soon pauses, so all that share steps are read side by side."""
    started = time.perf_counter()
    queued = ((reply, started) for reply in replies if not reply.is_finished)
    reading = deque(islice(queued, at_once))
    while reading:
        reply, last_read = reading.popleft()
        reply.advance()
        now = time.perf_counter()
        # The step that gave this token may have run while another reply was being read.
        if reply.seconds:
            reply.seconds[-1] = now - last_read
        reading.extend(islice(queued, 1) if reply.is_finished else [(reply, now)])
