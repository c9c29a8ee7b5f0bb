"""The decoder, `qpack generate`, and the generation benchmark."""

import itertools
import sys
from subprocess import DEVNULL
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import qpack
from qpack.bench import tokens as bench_tokens
from qpack.bench.dense_model import expand_in_place
from qpack.bench.tokens import measure_generation
from qpack.cli import loading
from qpack.cli.output import replies
from qpack.hf import from_pretrained
from qpack.loaders.decoding import reply, runner
from qpack.loaders.decoding.sampling import Sampling
from qpack.loaders.decoding.token_loop import TokenLoop
from qpack.loaders.decoding.torch_steps import fused_step, model_step
from qpack.loaders.decoding.torch_steps.capture import THROUGH_THE_HOST
from qpack.loaders.decoding.torch_steps.decoder import Decoder
from qpack.loaders.engine.engine import Engine
from qpack.loaders.gpu.catalog import KEYS_TO_IDS, TOP_K
from tests.support.commands import NO_THREADS, finish, refusal, run, run_json, start
from tests.support.language_models import (
    FIXTURE,
    IDS,
    PROMPT,
    RECITED,
    logits_of,
    paths_of,
    write_model,
)
from tests.support.tiny_architectures import tiny_file

ON_CPU = ("--device", "cpu")
SOME = IDS[0, :7].tolist()


def on_cpu(path):
    model, tokenizer = from_pretrained(path, "cpu")
    assert paths_of(model) == {"replayed"}
    return model, tokenizer


def greedy(model, prompt, count):
    """With no cache at all."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(logits_of(model, torch.tensor([ids]))[0, -1].argmax().item())
    return ids[len(prompt) :]


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gpt2"])
def test_the_decoder_gives_greedy_tokens_for_one_text_after_another(tmp_path, monkeypatch, name):
    monkeypatch.setattr(model_step, "PREFILL_TOKENS", 3)
    monkeypatch.setattr(fused_step, "FUSED_PREFILL_TOKENS", 3)
    written = write_model(tmp_path, name)
    decoder = Decoder(on_cpu(written.path)[0], 40)
    for prompt in (SOME, SOME[3:4], SOME[1:]):
        assert list(decoder.generate(prompt, 12)) == greedy(written.reference, prompt, 12)


def test_the_decoder_stops_at_a_token_a_count_or_the_context(tmp_path):
    model, _ = on_cpu(write_model(tmp_path, max_position_embeddings=16).path)
    decoder = Decoder(model, 1000)
    tokens = list(decoder.generate(SOME, 1000))
    assert len(tokens) == 16 - len(SOME)
    assert list(decoder.generate(SOME, 2)) == tokens[:2]
    assert list(decoder.generate(SOME, 9, {tokens[3]})) == tokens[: tokens.index(tokens[3]) + 1]
    for prompt, message in [([], "no tokens"), ([2] * 16, "no room"), ([261], "no token 261")]:
        with pytest.raises(qpack.QpackError, match=message):
            decoder.generate(prompt, 1)


class Recording(TorchDispatchMode):
    """Stands in for a CUDA graph: `replay` repeats the operators, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    @property
    def names(self):
        return [operator.name() for operator, *_ in self.calls]

    @torch.inference_mode()
    def replay(self):
        for operator, args, kwargs, recorded in self.calls:
            results = tree_leaves(operator(*args, **kwargs))
            for result, old in zip(results, tree_leaves(recorded), strict=True):
                if isinstance(result, torch.Tensor) and result.data_ptr() != old.data_ptr():
                    old.copy_(result)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gpt2"])
def test_a_recorded_step_replays_without_the_host(tmp_path, name):
    written = write_model(tmp_path, name)
    decoder = Decoder(on_cpu(written.path)[0], 40)
    next(decoder.generate(SOME, 1))
    with Recording() as recording:
        decoder.step()
    assert not {op._opname for op, *_ in recording.calls} & THROUGH_THE_HOST
    assert recording.names.count("qpack::argmax") == 1
    assert sum(name.endswith("matmul") for name in recording.names) == 2 * 4
    decoder.step = recording.replay
    assert list(decoder.generate(SOME, 12)) == greedy(written.reference, SOME, 12)


def test_a_recorded_step_keeps_the_penalty_up_to_date(tmp_path):
    decoder = Decoder(
        on_cpu(write_model(tmp_path).path)[0], 40, Sampling(0.0, repetition_penalty=2.0)
    )
    expected = list(decoder.generate(SOME, 12))
    with Recording() as recording:
        decoder.step()
    decoder.step = recording.replay
    assert list(decoder.generate(SOME, 12)) == expected


def test_the_decoder_runs_the_kernels_with_a_fused_argmax(gpu):
    model, tokenizer = from_pretrained(FIXTURE, "cuda")
    prompt = tokenizer.encode("Rain fell")
    gpu.launched.clear()
    tokens = list(Decoder(model, 32).generate(prompt, 4))
    assert paths_of(model) == {"replayed"}
    assert tokens == greedy(on_cpu(FIXTURE)[0], prompt, 4)
    assert KEYS_TO_IDS.name in gpu.launched and TOP_K.name not in gpu.launched


def test_generate_prints_the_text_and_its_timings():
    result = run("generate", FIXTURE, "-p", PROMPT, *ON_CPU)
    assert result.stdout == f"{PROMPT}{RECITED}\n"
    load, prompt, output = result.stderr.splitlines()
    assert load.startswith("load") and load.endswith("s on cpu (float32; dense, replayed)")
    assert prompt.startswith("prompt") and output.endswith("tokens/s (end of text)")


def test_generate_shows_each_piece_before_making_the_next(monkeypatch):
    events, step = [], Engine.logits
    monkeypatch.setattr(replies, "say_piece", lambda text, dim=False: events.append(text))
    monkeypatch.setattr(Engine, "logits", lambda *args: events.append(None) or step(*args))
    run("generate", FIXTURE, "-p", PROMPT, "-n", 2, *ON_CPU)
    assert events == [None, PROMPT, ",", None, " and", "\n"]


def test_generate_reports_in_json(monkeypatch):
    for module in (loading, reply):
        monkeypatch.setattr(
            module, "time", SimpleNamespace(perf_counter=itertools.count().__next__)
        )
    found = run_json("generate", FIXTURE, "-p", PROMPT, "-n", 2, *ON_CPU)
    tokenizer = on_cpu(FIXTURE)[1]
    assert found == {
        "file": str(FIXTURE),
        "device": "cpu",
        "dtype": "float32",
        "prompt_tokens": tokenizer.encode(PROMPT),
        "tokens": tokenizer.encode(", and", add_special_tokens=False),
        "text": ", and",
        "stopped_by": "token limit",
        "load_seconds": 2,
        "prompt_seconds": 1,
        "tokens_per_second": 1,
        "cuda_graph": False,
        "paths": ["dense", "replayed"],
        "host_bytes": 0,
        "hit_rate": None,
    }


def test_generate_uses_the_gpu_by_default(gpu, tmp_path):
    qpack.convert(FIXTURE, path := tmp_path / "m.qpack", arch=f"sm_{gpu.device.arch}")
    found = run_json("generate", path, "-p", "Rain fell on", "-n", 2)
    assert (found["dtype"], found["paths"]) == ("float16", ["dense", "packed"])
    assert " the garden".startswith(found["text"]) and len(found["tokens"]) == 2
    assert found["cuda_graph"] == gpu.is_cuda


def test_generate_takes_a_source_a_tokenizer_a_dtype_and_a_chat(tmp_path):
    qpack.convert(FIXTURE, path := tmp_path / "m.qpack", weightless=True)
    tokenizer = on_cpu(FIXTURE)[1]
    tokenizer.chat_template = "{{ bos_token }}My {{ messages[0]['content'] }}"
    tokenizer.save_pretrained(tmp_path / "words")
    options = ["--source", FIXTURE, "--tokenizer", tmp_path / "words", "--dtype", "bfloat16"]
    result = run("generate", path, "-p", PROMPT.removeprefix("My "), "--chat", *options, *ON_CPU)
    assert result.stdout == f"{RECITED}\n" and "(float32; " in result.stderr
    assert "--dtype bfloat16 changes nothing on the CPU, where qpack computes in" in result.stderr


def test_generate_starts_an_empty_prompt_at_bos_and_ends_with_the_context(tmp_path):
    path = write_model(tmp_path, max_position_embeddings=2).path
    found = run_json("generate", path, "-p", "", "-n", 10**12, *ON_CPU)
    assert (found["prompt_tokens"], len(found["tokens"])) == ([0], 1)
    assert (found["stopped_by"], found["tokens_per_second"]) == ("context length", None)


def test_generated_text_cannot_drive_a_terminal(monkeypatch):
    text = "\x1b[2J\r\x9b\x07\tnaïve\n"
    tokens = on_cpu(FIXTURE)[1].encode(text, add_special_tokens=False)
    monkeypatch.setattr(TokenLoop, "generate", lambda *_: iter(tokens))
    arguments = ("generate", FIXTURE, "-p", "\x08", *ON_CPU)
    assert run(*arguments).stdout == "\\x08\\x1b[2J\\r\\x9b\\x07\tnaïve\n\n"
    assert run_json(*arguments)["text"] == text


@pytest.mark.parametrize(
    ("metadata", "options", "message"),
    [
        ({"general.architecture": "mamba"}, ["-p", "a"], "its architecture is 'mamba'"),
        ({}, ["-p", "a" * 64], "64 tokens leave no room in a context of 64"),
        ({}, ["-p", "\udcff"], "the prompt is not UTF-8"),
        ({"tokenizer.ggml.bos_token_id": None}, ["-p", ""], "the prompt has no tokens"),
        ({}, ["-p", "a", "--chat"], "no chat template; give one with --chat-template"),
        ({"tokenizer.chat_template": "{% if"}, ["-p", "a", "--chat"], "chat template failed"),
        ({}, ["-p", "a", "--device", "tpu"], "device is 'tpu'"),
    ],
)
def test_generate_refuses_in_one_line(tmp_path, metadata, options, message):
    path = write_model(tmp_path, metadata=metadata).path
    assert message in refusal("generate", path, *ON_CPU, *options)


def test_generate_reports_a_full_gpu(gpu, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Decoder, "generate", full)
    assert "lower -n" in refusal("generate", FIXTURE, "-p", "a", "--device", "cuda")


_LIST_IMPORTS = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
"""


@pytest.mark.parametrize(
    "words",
    [
        ("generate", "-p", PROMPT),
        ("chat", "-p", "Every morning"),
        ("eval", FIXTURE, "--text", __file__, "--context", 256),
    ],
    ids=lambda words: words[0],
)
def test_the_cpu_imports_only_what_it_needs(words):
    process = start(words[0], FIXTURE, *words[1:], *ON_CPU, prelude=_LIST_IMPORTS, stdin=DEVNULL)
    result = finish(process)
    modules = set(result.stderr.splitlines()[-1].split())
    assert result.returncode == 0 and "qpack.loaders.engine.engine" in modules
    assert not modules & {"torch", "transformers", "huggingface_hub", "prompt_toolkit"}
    assert "qpack.loaders.gpu.catalog" not in modules
    assert ("rich" in modules) == (words[0] == "eval")


def test_without_torch_a_gpu_names_the_extra_and_auto_takes_the_cpu(gpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        patch.setattr(runner, "list_cards", lambda: ["a card"])
        message = refusal("generate", FIXTURE, "-p", "a", "--device", "cuda")
        said = run("generate", FIXTURE, "-p", "a", "-n", 1).stderr
    assert "on a GPU needs transformers" in message and "hf extra" in message
    assert "warning: using the CPU, since generating text on a GPU needs" in said


def test_generate_needs_no_thread():
    result = finish(
        start("generate", FIXTURE, "-p", PROMPT, "--threads", 1, *ON_CPU, prelude=NO_THREADS)
    )
    assert result.stdout == f"{PROMPT}{RECITED}\n"


def test_generate_takes_long_ropes_factors_for_the_tokens_that_it_needs():
    path = tiny_file("phi3")

    def room_for_a_reply(count):
        words = ("generate", path, "-p", "Some words", "-n", count, *ON_CPU)
        with mock.patch.object(TokenLoop, "generate", autospec=True) as generate:
            generate.return_value = iter([2])
            prompt = run_json(*words)["prompt_tokens"]
        return generate.call_args.args[0]._engine.context - len(prompt)

    assert (room_for_a_reply(3), room_for_a_reply(600)) == (3, 600)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_generate_reports_a_failed_write():
    with open("/dev/full", "w") as full:
        result = finish(start("generate", FIXTURE, "-p", "a", *ON_CPU, stdout=full))
    assert result.returncode == 2
    assert result.stderr == "error: cannot write to standard output: No space left on device\n"


@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_the_expanded_model_computes_the_same_without_qpack(tmp_path, name):
    written = write_model(tmp_path, name, tie_word_embeddings=True)
    model, _ = on_cpu(written.path)
    expand_in_place(model)
    torch.testing.assert_close(logits_of(model), logits_of(written.reference), atol=2e-4, rtol=0)
    assert model.num_parameters() == written.reference.num_parameters()
    with pytest.raises(qpack.QpackError, match="is closed"):
        model.qpack["token_embd.weight"].dequantize()


def test_the_benchmark_times_only_the_steps_of_each_model(monkeypatch):
    clock, step = [0.0], Decoder.step

    def ticking(self):
        clock[0] += 0.25 if isinstance(self._output_layer.linear, qpack.torch.Linear) else 1
        step(self)

    monkeypatch.setattr(Decoder, "step", ticking)
    monkeypatch.setattr(bench_tokens, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    result = measure_generation(FIXTURE, "cpu", 5)
    assert (result.qpack.tokens_per_second, result.fp16.tokens_per_second) == (4, 1)
    assert (result.speedup, result.tokens, result.matching_tokens) == (4, 5, 5)
    assert (result.paths, result.cuda_graph) == (["dense", "replayed"], False)
    assert result.qpack.weight_bytes < FIXTURE.stat().st_size < result.fp16.weight_bytes / 3


def test_the_benchmark_runs_on_the_kernels(gpu, tmp_path):
    path = write_model(tmp_path, num_hidden_layers=1, metadata={"tokenizer.ggml.model": None}).path
    result = measure_generation(path, "cuda", 2)
    assert (result.paths, result.cuda_graph) == (["dense", "replayed"], gpu.is_cuda)
    assert result.matching_tokens == 2


def test_the_benchmark_refuses_what_it_cannot_time(tmp_path):
    with pytest.raises(qpack.QpackError, match="lacks the tensor"):
        measure_generation(
            write_model(tmp_path, tensors={"output_norm.weight": None}).path, "cpu", 4
        )
    for tokens in (0, 248):
        with pytest.raises(qpack.QpackError, match="room for 1 to 247"):
            measure_generation(FIXTURE, "cpu", tokens)
