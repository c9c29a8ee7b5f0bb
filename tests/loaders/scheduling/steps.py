"""Runners of the tiny models, and a record of the steps that they take."""

from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.decoding.request import Request
from qpack.loaders.decoding.runner import Runner
from tests.support.tiny_architectures import tiny_file

# Full attention, a sliding window, a convolution and a delta net.
KINDS = ["llama", "gemma2", "lfm2", "qwen3_5_text"]


def runner_of(name, context=1024, device="cpu", **options):
    path = tiny_file(name) if isinstance(name, str) else name
    threads = 1 if device == "cpu" else None
    return Runner(ModelFile(path), device, context, threads=threads, **options)


def alone(runner, prompts, count):
    """Each prompt's greedy tokens, from a runner that keeps nothing."""
    return [list(runner.generate(Request(prompt, count))) for prompt in prompts]


def record_steps(runner):
    """A list that gains, for each step, how many tokens each of its sequences was fed."""
    steps = []
    step = runner.engine.step

    def recording(feeds, **options):
        steps.append([len(feed.tokens) for feed in feeds])
        return step(feeds, **options)

    runner.engine.step = recording
    return steps
