"""What a chat samples with: llama.cpp's defaults, a file's keys, and Ollama's Modelfile."""

import json
import shutil
import string
import subprocess
import time
from contextlib import suppress
from http.client import HTTPConnection
from socket import AF_UNIX, socket
from tempfile import TemporaryDirectory

import numpy as np
import pytest

import qpack
from qpack.hf import from_pretrained
from tests.loaders.decoding.talking import ON_CPU, TEMPLATE, prompts_of, requests_of, talker
from tests.support.commands import refusal, run
from tests.support.inputs import missing
from tests.support.language_models import TOKENS, write_model
from tests.support.llama_cpp import EXACTLY
from tests.support.ollama import pull

ASK = ("-p", "a", "-n", 12, "--seed", 1, *ON_CPU)
SMALL = {"num_hidden_layers": 1, "max_position_embeddings": 256}


def metadata_of(keys):
    return {f"general.sampling.{key}": value for key, value in keys.items()}


def stating(folder, **keys):
    return talker(folder, metadata=metadata_of(keys), **SMALL)


def ask_llama_server(path, question):
    if not shutil.which("llama-server"):
        pytest.skip(missing("llama-server"))
    with TemporaryDirectory() as folder:
        address = f"{folder}/server.sock"
        command = ["llama-server", "-m", path, "--host", address, "-t", 1, "-np", 1, *EXACTLY]
        quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        with subprocess.Popen(list(map(str, command)), **quiet) as server:
            try:
                while server.poll() is None:
                    with suppress(OSError), socket(AF_UNIX) as link:
                        link.connect(address)
                        client = HTTPConnection("localhost")
                        client.sock = link
                        client.request("POST", "/completion", json.dumps(question))
                        response = client.getresponse()
                        if response.status != 503:
                            return json.load(response)
                    time.sleep(0.05)
            finally:
                server.kill()
    raise AssertionError(f"llama-server exited with {server.returncode}")


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"temp": 3.0, "penalty_repeat": 2.0},
        {"top_k": 12, "penalty_repeat": 3.0, "penalty_last_n": 9, "top_p": 0.8},
        {"sequence": "temperature;top_k;penalties;top_p", "top_k": 6, "penalty_repeat": 2.0},
    ],
    ids=lambda keys: "-".join(keys),
)
def test_a_chat_draws_from_llama_cpps_probabilities(tmp_path, monkeypatch, keys):
    metadata = metadata_of(keys) | {"tokenizer.chat_template": TEMPLATE}
    # The server reports nothing for a token that is only part of a character.
    head = np.random.default_rng(0).normal(0, 0.1, (len(TOKENS), 128)).astype(np.float32)
    head[[not token.isascii() for token in TOKENS]] = 0
    tensors = {"output.weight": head}
    path = write_model(
        tmp_path, types={"": "F32"}, metadata=metadata, tensors=tensors, **SMALL
    ).path
    requests = requests_of(monkeypatch)
    monkeypatch.setattr("qpack.cli.chat.session.say_reply", lambda _: None)
    run("chat", path, "-p", string.ascii_letters + string.punctuation + string.digits, *ON_CPU)
    (request,) = requests
    question = {
        "prompt": request.prompt,
        "n_predict": 1,
        "n_probs": 50,
        "post_sampling_probs": True,
    }
    (answer,) = ask_llama_server(path, question)["completion_probabilities"]
    expected = {entry["id"]: entry["prob"] for entry in answer["top_probs"]}
    logits = qpack.LLM(path, "cpu", activations="exact").logits(request.prompt)[-1]
    candidates = request.sampler.candidates(logits)
    shares = candidates.weights() / candidates.weights().sum()
    assert dict(zip(candidates.ids.tolist(), shares.tolist(), strict=True)) == pytest.approx(
        expected, rel=1e-3
    )


def test_options_override_a_files_keys_one_by_one_and_generate_ignores_those(tmp_path):
    (tmp_path / "plain").mkdir()
    plain = stating(tmp_path / "plain")
    path = stating(tmp_path, temp=5.0, top_k=9, penalty_repeat=1.5)
    flags = ("--temperature", 5, "--repetition-penalty", 1.5, "--top-k")
    sampled = run("chat", path, *ASK)
    assert sampled.stdout == run("chat", plain, *ASK, *flags, 9).stdout
    assert "temperature 5, top-k 9, repetition-penalty 1.5, from the file's" in sampled.stderr
    mixed = run("chat", path, *ASK, "--top-k", 0)
    assert mixed.stdout == run("chat", plain, *ASK, *flags, 1000).stdout != sampled.stdout
    assert "top-k" not in mixed.stderr
    greedy = run("chat", path, *ASK, "--temperature", 0, "--repetition-penalty", 1)
    assert greedy.stdout == run("generate", path, *ASK, "--chat").stdout != sampled.stdout
    assert "sampling" not in greedy.stderr


def test_an_option_counts_though_the_file_turns_its_sampler_off(tmp_path):
    llm = qpack.LLM(stating(tmp_path, sequence="min_p", min_p=0.01, penalty_last_n=0), "cpu")
    greedy = llm.generate("a", 20, do_sample=False).text
    assert llm.generate("a", 20, seed=1).text != greedy
    assert (
        llm.generate("a", 20, top_k=1).text == llm.generate("a", 20, temperature=0).text == greedy
    )
    assert llm.generate("a", 20, temperature=0, repetition_penalty=9).text != greedy


def test_llm_gives_a_files_keys_llama_cpps_order_and_window(tmp_path):
    path = stating(tmp_path, temp=4.0, top_p=0.3, penalty_repeat=3.0)
    asked = {"max_new_tokens": 100, "seed": 1}
    found = qpack.LLM(path, "cpu").generate([{"role": "user", "content": "a"}], **asked).text
    assert run("chat", path, *ASK, "-n", 100, "--top-k", 0, "--min-p", 0).stdout == f"{found}\n"


def test_a_key_that_cannot_be_followed_is_named(tmp_path):
    path = stating(tmp_path, sequence="dry;top-k;adaptive_p", penalty_repeat=2.0, penalty_last_n=8)
    warnings = [line for line in run("chat", path, *ASK).stderr.splitlines() if "warning" in line]
    assert len(warnings) == 1 and "'adaptive_p' in 'general.sampling.sequence'" in warnings[0]
    with pytest.warns(qpack.QpackWarning) as heard:
        from_pretrained(path, "cpu")
    said = " ".join(str(warning.message) for warning in heard)
    assert "penalty_last_n' is ignored" in said and "sampling.sequence' is ignored: the" in said


@pytest.fixture
def create(tmp_path, monkeypatch):
    """Adds a model to Ollama's store. All have the weights of `create.path`."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))

    def add(name, **layers):
        for kind, layer in layers.items():
            layers[kind] = layer if isinstance(layer, bytes) else json.dumps(layer).encode()
        place = f"manifests/registry.ollama.ai/library/{name}/latest"
        pull(place, model=add.path.read_bytes(), **layers)
        return name

    add.path = stating(tmp_path, top_k=3)
    return add


def test_each_of_ollamas_names_brings_its_own_system_and_messages(create, monkeypatch):
    asked = prompts_of(monkeypatch)
    example = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}]
    create("base")
    create("made", system=b"S", messages=example)
    for name in ("base", "made", create.path):
        run("chat", name, *ASK)
    run("chat", "made", *ASK, "--system", "T")
    run("generate", "made", *ASK, "--chat")
    run("generate", "made", *ASK)
    qpack.LLM("made", "cpu").generate([{"role": "user", "content": "a"}], 1)
    made = "s:S;u:1;a:2;u:a;a:"
    assert asked == ["u:a;a:", made, "u:a;a:", made.replace("S", "T"), made, "a", made]


def test_ollamas_parameters_act_as_the_options_do(create):
    params = {"temperature": 3, "top_k": 9, "repeat_penalty": 1.2, "seed": 7, "num_predict": 20}
    flags = ("--temperature", 3, "--top-k", 9, "--repetition-penalty", 1.2, "--seed", 7, "-n", 20)
    name = create("made", params=params | {"num_gpu": 1, "mirostat": 2})
    found = run("chat", name, "-p", "a", *ON_CPU)
    assert found.stdout == run("chat", create.path, "-p", "a", *flags, *ON_CPU).stdout
    assert "top-k 9, repetition-penalty 1.2, from Ollama's made:latest" in found.stderr
    assert "'mirostat' is ignored" in found.stderr and "num_gpu" not in found.stderr
    uncut = ("-p", "a", "--top-p", 1, "--min-p", 0, *ON_CPU)
    with pytest.warns(qpack.QpackWarning, match="mirostat"):
        reply = qpack.LLM(name, "cpu").generate([{"role": "user", "content": "a"}])
    assert run("generate", name, "--chat", *uncut).stdout == run("chat", name, *uncut).stdout
    assert run("chat", name, *uncut).stdout == f"{reply.text}\n" and len(reply.tokens) == 20


@pytest.mark.parametrize("command", [["chat", "--temperature", 0], ["generate", "--chat"]])
def test_ollamas_stop_texts_and_context_hold_unless_an_option_replaces_them(create, command):
    text = run(*command, create.path, *ASK).stdout
    name = create("made", params={"stop": [text[2:5]], "num_ctx": 14, "seed": -1})
    assert run(*command, name, *ASK).stdout == f"{text[: text.index(text[2:5])]}\n"
    assert run(*command, name, *ASK, "--stop", "?").stdout == f"{text[:8]}\n"
    assert run(*command, name, *ASK, "--stop", "?", "--context", 99).stdout == text


def test_an_llm_takes_ollamas_context_unless_it_is_given_one(create):
    limit = qpack.LLM(create.path, "cpu").context
    name = create("made", params={"num_ctx": 14})
    reply = qpack.LLM(name, "cpu").generate([5, 6, 7], 20)
    assert len(reply.tokens) == 11 and reply.stopped_by == "context length"
    assert qpack.LLM(name, "cpu", 99).context == 99
    assert qpack.LLM(create("long", params={"num_ctx": limit + 1}), "cpu").context == limit


@pytest.mark.parametrize(
    "layers", [{"params": b"{"}, {"params": {"stop": 1}}, {"system": b"\xff"}, {"messages": [1]}]
)
def test_a_damaged_modelfile_is_an_error(create, layers):
    assert "ollama pull made" in refusal("chat", create("made", **layers), *ASK)
