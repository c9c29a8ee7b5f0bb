"""`Settings`: the command line of `qpack serve`."""

import argparse
from dataclasses import dataclass

from qpack.format_spec.base.errors import UsageError


@dataclass(frozen=True)
class Settings:
    """`others` are the words that click does not know. None stands for an option not given."""

    model: str
    others: tuple[str, ...]
    host: str
    port: int
    context: int | None
    parallel: int | None
    cache_memory: str | None
    draft: str
    lora: str | None
    device: str
    threads: int | None
    activations: str
    gpu_memory: int | None
    dtype: str | None
    tensor_parallel_size: int | None
    tokenizer: str | None
    chat_template: str | None
    source: str | None

    @property
    def given_keys(self) -> list[str] | None:
        keys, _ = self._split_others()
        return keys

    @property
    def vllm_option(self) -> str | None:
        """The first of the options that only vLLM takes."""
        _, words = self._split_others()
        if words:
            return words[0].partition("=")[0]
        return None if self.tensor_parallel_size is None else "--tensor-parallel-size"

    def _split_others(self) -> tuple[list[str] | None, list[str]]:
        """As in vLLM, --api-key takes any number of words, which an option of click's cannot."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        parser.add_argument("--api-key", "--api_key", nargs="+")
        try:
            parsed, words = parser.parse_known_args(self.others)
        except argparse.ArgumentError:
            raise UsageError("--api-key needs a key after it") from None
        return parsed.api_key, words
