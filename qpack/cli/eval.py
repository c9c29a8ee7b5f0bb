"""`qpack eval`."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import click
import msgspec

from qpack.converter.summary import Size, size_of
from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.base.sizes import format_size
from qpack.format_spec.base.text_file import read_text
from qpack.format_spec.store import Store
from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.decoding.perplexity import Evaluation, Scores
from .devices import device_options
from .loading import Loader
from .options import PATH, json_option
from .output.display import counted, print_json, print_table, say
from .output.progress import showing_progress
from .text_options import dtype_option

_SHORTEST_CONTEXT = 4
# llama-perplexity's default, with which most published figures were measured.
_USUAL_CONTEXT = 512


class Quality(Size, frozen=True):
    """Each `_error` is a standard error. The first model has no divergence or agreement."""

    perplexity: float
    perplexity_error: float | None
    kl_divergence: float | None
    kl_divergence_error: float | None
    same_top_token: float | None
    same_top_token_error: float | None


class Comparison(msgspec.Struct, frozen=True):
    """What `--json` prints."""

    text: str
    context: int
    windows: int
    scored_tokens: int
    models: list[Quality]


@dataclass(frozen=True)
class _Candidate:
    size: Size
    file: ModelFile

    @staticmethod
    def read(name: str) -> "_Candidate":
        file = ModelFile(name)
        with Store(file.header.path, file.source) as store:
            return _Candidate(size_of(store, name), file)

    @property
    def context(self) -> int:
        return self.file.config.context


@click.command()
@click.argument("files", type=PATH, metavar="MODEL [OTHER]...", nargs=-1, required=True)
@click.option("--text", type=PATH, metavar="FILE", required=True, help="The UTF-8 text to score.")
@click.option(
    "--context",
    type=click.IntRange(_SHORTEST_CONTEXT),
    metavar="TOKENS",
    help=f"The size of a window.  [default: {_USUAL_CONTEXT}, or the models' context if less]",
)
@device_options(activations="exact")
@dtype_option
@json_option
def eval(
    files: Sequence[str], text: str, context: int | None, as_json: bool, **options: Any
) -> None:
    """Measure models' perplexity on a text, and how far each is from the first.

    Each MODEL is a GGUF or a .qpack artifact: a file, or a name on the Hugging Face Hub. Put the
    most precise one first. As in llama-perplexity, the second half of each window is scored.
    """
    models = [_Candidate.read(name) for name in files]
    first, *others = models
    for other in others:
        _require_same_vocabulary(first, other)
    context = _window_for(models, context)
    loader = Loader(options | {"draft": "none"})
    results = []
    with Evaluation(first.file.tokenizer, read_text(text), context) as evaluation:
        if not evaluation.windows:
            raise UsageError(
                f"{text} is too short: it has {counted(evaluation.tokens, 'token')}, and a window "
                f"takes {context:,}; give a longer text, or lower --context"
            )
        for model in models:
            # The models have one vocabulary, so the others' tokenizers need not be opened.
            model.file.tokenizer = first.file.tokenizer
            with loader.loaded(model.file, context, "lower --context") as llm:
                if model is first:
                    loader.tell_device(llm)
                with showing_progress(f"Scoring {model.size.file}", "window") as progress:
                    scores = evaluation.score(llm._runner, bool(others), progress)
            results.append(_quality(model.size, scores))
            if model is first and others:
                evaluation.compare_with(llm._runner)
            del llm
    result = Comparison(text, context, evaluation.windows, scores.loss.count, results)
    if as_json:
        print_json(result)
    else:
        _print_comparison(result)


def _require_same_vocabulary(first: _Candidate, other: _Candidate) -> None:
    expected = first.file.header.get("tokenizer.ggml.tokens", list[str])
    found = other.file.header.get("tokenizer.ggml.tokens", list[str])
    if found == expected:
        return
    how = f"{len(found):,} tokens, not {len(expected):,}"
    if len(found) == len(expected):
        wrong = next(index for index, token in enumerate(expected) if token != found[index])
        how = f"token {wrong} is {found[wrong]!r}, not {expected[wrong]!r}"
    raise UsageError(
        f"{other.size.file} has another vocabulary than {first.size.file} ({how}), so their "
        "predictions cannot be compared"
    )


def _window_for(models: Sequence[_Candidate], asked: int | None) -> int:
    shortest = min(models, key=lambda model: model.context)
    needed = asked or _SHORTEST_CONTEXT
    if needed > shortest.context:
        raise UsageError(
            f"{shortest.size.file} has a context of {shortest.context:,} tokens, too few for "
            f"--context {needed}"
        )
    return asked or min(_USUAL_CONTEXT, shortest.context)


def _quality(size: Size, scores: Scores) -> Quality:
    loss = scores.loss
    divergence = scores.divergence
    same = scores.same_top_token
    assert loss.value is not None
    perplexity = math.exp(loss.value) if loss.value < math.log(sys.float_info.max) else math.inf
    return Quality(
        **msgspec.structs.asdict(size),
        perplexity=perplexity,
        perplexity_error=perplexity * loss.error if loss.error else loss.error,
        # Rounding can leave a divergence of nothing just below 0.
        kl_divergence=None if divergence.value is None else max(divergence.value, 0.0),
        kl_divergence_error=divergence.error,
        same_top_token=same.value,
        same_top_token_error=same.error,
    )


def _print_comparison(result: Comparison) -> None:
    def figure(value: float | None, error: float | None, form: str) -> str:
        numbers = [f"{number:{form}}" for number in (value, error) if number is not None]
        return " ± ".join(numbers) or "-"

    header = ["model", "size", "bits a weight", "perplexity", "KL divergence", "same top token"]
    rows = [
        [
            model.file,
            format_size(model.bytes),
            figure(model.bits_per_weight, None, ".2f"),
            figure(model.perplexity, model.perplexity_error, ".4f"),
            figure(model.kl_divergence, model.kl_divergence_error, ".6f"),
            figure(model.same_top_token, model.same_top_token_error, ".2%"),
        ]
        for model in result.models
    ]
    columns = 6 if len(result.models) > 1 else 4
    print_table(header[:columns], [row[:columns] for row in rows], right=range(1, columns))
    say()
    say(
        f"{counted(result.scored_tokens, 'token')} scored, in {counted(result.windows, 'window')} "
        f"of {result.context:,}. ± is one standard error."
    )
