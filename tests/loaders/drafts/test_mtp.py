"""The MTP layer, against transformers' own, and on a model that is built to predict right."""

import json
import logging
import os

import gguf
import numpy as np
import pytest
import torch
from transformers.modeling_layers import MtpLayer

import qpack
from qpack.loaders.decoding.drafts import timing
from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.decoding.request import Request
from qpack.loaders.engine.engine import Feed
from qpack.loaders.models.mtp import find_mtp
from testing.engines import open_engine
from tests.loaders.engine.texts import text
from tests.loaders.scheduling.steps import record_steps, runner_of
from tests.support.commands import ROOT, run_json
from tests.support.cpu import worst_error
from tests.support.llama_cpp import Tiny
from tools.test_models.settings import VOCAB
from tools.test_models.tiny import random_model

SETTINGS = json.loads((ROOT / "tools/test_models/other_settings.json").read_text())
WIDTH = 64
# In each of these tiny models, this layer has attention, and experts if any has.
COPIED_LAYER = 1


def layer_count(name):
    return SETTINGS[name].get("num_hidden_layers", 2)


def write_with_mtp(folder, name, own, change=None, side_file=None):
    """A model whose MTP block is a changed copy of a layer, with the tensors `own`."""
    layers = layer_count(name)
    tiny = Tiny(f"other/{name}")

    def add(tensors):
        for key in [key for key in tensors if key.startswith(f"blk.{COPIED_LAYER}.")]:
            factor = np.float32(-1.5 if "attn_output" in key else 1)
            tensors[key.replace(f"blk.{COPIED_LAYER}.", f"blk.{layers}.")] = tensors[key] * factor
        for key, values in own.items():
            tensors[f"blk.{layers}.nextn.{key}.weight"] = np.asarray(values, np.float32)
        if change:
            change(tensors)

    def keep_only_mtp(tensors):
        add(tensors)
        for key in [key for key in tensors if key.startswith("blk.")]:
            if not key.startswith(f"blk.{layers}."):
                del tensors[key]

    keys = {"block_count": layers + 1, "nextn_predict_layers": 1}
    if side_file is None:
        return tiny.changed(folder, keys, add)
    tiny.changed(folder, keys, keep_only_mtp).rename(folder / side_file)
    return tiny.changed(folder, None, change)


def random_own(*optional):
    shapes = {"enorm": WIDTH, "hnorm": WIDTH, "eh_proj": (WIDTH, 2 * WIDTH)}
    shapes |= {key: WIDTH if "norm" in key else (VOCAB, WIDTH) for key in optional}
    generator = np.random.default_rng(0)
    return {
        key: generator.normal(1 if "norm" in key else 0, 0.2, shape).astype(np.float32)
        for key, shape in shapes.items()
    }


@torch.no_grad()
def by_transformers(name, own, ids):
    """The logits after the last id but one, and then after the last, from the layer's own state."""
    model = random_model(name, SETTINGS[name])
    block = model.model.layers[COPIED_LAYER]
    mtp = MtpLayer(model.config, type(block), type(model.model.norm), COPIED_LAYER).eval()
    mtp.mtp_block.load_state_dict(block.state_dict())
    mtp.mtp_block.self_attn.o_proj.weight *= -1.5
    mtp.post_norm.load_state_dict(model.model.norm.state_dict())
    own = {key: torch.from_numpy(values) for key, values in own.items()}
    # Qwen's norms multiply by 1 + w, which is what llama.cpp's converter stores.
    one = 1 if name.startswith("qwen") else 0
    for key, module in [
        ("enorm", mtp.enorm),
        ("hnorm", mtp.hnorm),
        ("shared_head_norm", mtp.post_norm),
    ]:
        if key in own:
            module.weight.copy_(own[key] - one)
    mtp.eh_proj.weight.copy_(own["eh_proj"])
    embedding = own.get("embed_tokens", model.model.embed_tokens.weight)
    head = own.get("shared_head_head", model.lm_head.weight)

    def last_state(hidden):
        count = hidden.shape[1]
        positions = torch.arange(count)[None]
        mask = torch.full((count, count), -torch.inf).triu(1)[None, None]
        angles = model.model.rotary_emb(hidden, positions)
        embedded = embedding[torch.tensor([ids[1 : count + 1]])]
        return mtp(embedded, hidden, angles, mask, positions, None)[:, -1:]

    hidden = model.model(torch.tensor([ids[:-2]]), use_cache=False).last_hidden_state
    first = last_state(hidden)
    second = last_state(torch.cat([hidden, first], 1))
    return (torch.cat([first, second], 1)[0] @ head.T).numpy()


def by_the_engine(path, ids, **options):
    engine = open_engine(path, mtp=find_mtp(ModelFile(path).hparams), **options)
    sequence = engine.new_sequence()
    count = len(ids) - 2
    hidden = engine.hidden_states([Feed(sequence, ids[:count], count)])
    engine.mtp.take_in(sequence, 0, ids[1 : count - 1], hidden[:-2])
    first = engine.mtp.predict(sequence, count - 2, ids[count - 1 : -1], hidden[-2:])
    second = engine.mtp.predict(sequence, count, ids[-1:], first.hidden)
    return np.stack([first.logits, second.logits])


@pytest.mark.parametrize(
    "name, optional, side_file",
    [
        ("qwen3_5_text", ["shared_head_norm"], None),
        ("qwen3_next", ["shared_head_norm"], "mtp-changed.gguf"),
        ("glm4_moe", ["shared_head_norm", "embed_tokens", "shared_head_head"], None),
        ("deepseek_v3", [], None),
    ],
)
def test_its_logits_are_those_of_transformers_layer(tmp_path, name, optional, side_file):
    own = random_own(*optional)
    path = write_with_mtp(tmp_path, name, own, side_file=side_file)
    # The last prediction starts a page.
    ids = text(130)
    assert worst_error(by_the_engine(path, ids), by_transformers(name, own, ids)) < 1e-4


@pytest.mark.parametrize("side_file", [None, "mtp-m.gguf"])
@pytest.mark.parametrize("arch, weights", [("cpu", "weight_bytes"), ("sm_90", "gpu_bytes")])
def test_check_counts_its_weights_and_its_kv_cache(tmp_path, side_file, arch, weights):
    path = write_with_mtp(tmp_path, "glm4_moe", random_own(), side_file=side_file)
    words = ("--arch", arch, "--context", 256)
    without = run_json("check", Tiny("other/glm4_moe").path("F32"), *words)
    found = run_json("check", path, *words)
    held = gguf.GGUFReader(tmp_path / side_file if side_file else path).tensors
    nbytes = sum(int(tensor.n_bytes) for tensor in held if tensor.name.startswith("blk.2."))
    assert found[weights] - without[weights] == pytest.approx(nbytes, rel=0.02)
    assert found["cache_bytes"] == without["cache_bytes"] * 3 // 2
    assert found["working_bytes"] > without["working_bytes"]


def test_a_gpu_gives_the_cpus_logits_from_a_side_file(gpu, tmp_path):
    path = write_with_mtp(tmp_path, "glm4_moe", random_own(), side_file="mtp-m.gguf")
    found = by_the_engine(path, text(6), device="cuda", dtype="float16")
    assert worst_error(found, by_the_engine(path, text(6))) < 1e-2


def write_counter(folder, name, reads="hidden", **options):
    """A model that counts upwards, so that there is nothing to look up.

    Its layers add nothing, and a rotation takes each token's embedding to the next one's. The MTP
    layer gets the token after next from what it `reads`, and from nothing else.
    """
    turns = 2 * np.pi * np.random.default_rng(0).choice(VOCAB, WIDTH // 2, replace=False) / VOCAB
    angles = np.arange(VOCAB)[:, None] * turns
    embedding = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
    cosines = np.diag(np.cos(turns))
    sines = np.diag(np.sin(turns))
    rotation = np.block([[cosines, -sines], [sines, cosines]])
    nothing = np.zeros((WIDTH, WIDTH))
    halves = [nothing, rotation] if reads == "hidden" else [np.eye(WIDTH), nothing]
    own = {"enorm": np.ones(WIDTH), "hnorm": np.ones(WIDTH), "eh_proj": np.hstack(halves)}

    def change(tensors):
        for key in tensors:
            if any(part in key for part in ("attn_output", "ssm_out", "ffn_down")):
                tensors[key] = np.zeros_like(tensors[key])
        tensors["token_embd.weight"] = embedding
        tensors["output.weight"] = np.roll(embedding, 1, 0)
        tensors["output_norm.weight"] = np.ones(WIDTH, np.float32)

    return write_with_mtp(folder, name, own, change, **options)


def steps_to_count(path, monkeypatch, draft="auto", start=40):
    """How many steps 100 tokens take, where each drafted token adds a tenth to a step's time."""
    runner = runner_of(path, context=256, draft=draft)
    steps = record_steps(runner)
    monkeypatch.setattr(timing, "perf_counter", lambda: sum(9 + sum(step) for step in steps))
    tokens = list(runner.generate(Request(list(range(start)), 100)))
    assert tokens == list(range(start, start + 100))
    return len(steps)


@pytest.mark.parametrize(
    "name, reads, start",
    [("qwen3_5_text", "hidden", 40), ("glm4_moe", "token", 40), ("deepseek_v3", "hidden", 1)],
)
def test_a_layer_that_predicts_right_saves_most_steps(tmp_path, monkeypatch, name, reads, start):
    path = write_counter(tmp_path, name, reads)
    assert steps_to_count(path, monkeypatch, start=start) < 20
    assert steps_to_count(path, monkeypatch, "none") == 100


def test_a_side_file_is_found_beside_an_artifact_among_others_or_may_be_named(
    tmp_path, monkeypatch
):
    name = "qwen3_5_text"
    write_with_mtp(tmp_path, name, random_own(), side_file="mtp-another-F32.gguf")
    write_with_mtp(tmp_path, "glm4_moe", random_own(), side_file="mtp-counter-glm.gguf")
    path = write_counter(tmp_path, name, side_file="mtp-counter-Q8_0.gguf")
    qpack.convert(path, artifact := tmp_path / "counter.qpack")
    assert steps_to_count(artifact, monkeypatch) < 20
    named = (tmp_path / "mtp-counter-Q8_0.gguf").rename(tmp_path / "layer.gguf")
    assert steps_to_count(artifact, monkeypatch) > 80
    assert steps_to_count(artifact, monkeypatch, named) < 20
    with pytest.raises(qpack.QpackError, match=r"mtp-counter-glm\.gguf is for 'glm4moe'"):
        qpack.LLM(artifact, "cpu", draft=tmp_path / "mtp-counter-glm.gguf")


@pytest.mark.parametrize(
    "fault, reason",
    [
        ("missing", "lacks the tensor 'blk.2.nextn.hnorm.weight'"),
        ("misshapen", "'blk.2.nextn.eh_proj.weight' has shape"),
        ("cut", "mtp-m.gguf"),
        ("architecture", "runs none for the architecture 'llama'"),
        ("not finite", "blk.2.nextn.eh_proj.weight"),
    ],
)
def test_a_model_whose_layer_cannot_be_used_runs_and_says_why(tmp_path, caplog, fault, reason):
    own = random_own()
    if fault == "missing":
        del own["hnorm"]
    if fault == "misshapen":
        own["eh_proj"] = own["eh_proj"].T

    def spoil(tensors):
        tensors["blk.2.nextn.eh_proj.weight"] = (np.full((WIDTH, 4 * 34), 0xFF, np.uint8), 8)

    name = "llama" if fault == "architecture" else "glm4_moe"
    change = spoil if fault == "not finite" else None
    path = write_with_mtp(tmp_path, name, own, change, "mtp-m.gguf" if fault == "cut" else None)
    if fault == "cut":
        os.truncate(tmp_path / "mtp-m.gguf", 20_000)
    with caplog.at_level(logging.WARNING, "qpack"):
        expected = qpack.LLM(path, "cpu", draft="none").generate(text(4), 3).tokens
        assert not caplog.text
        assert qpack.LLM(path, "cpu").generate(text(4), 3).tokens == expected
    assert "without the model's MTP layer" in caplog.text and reason in caplog.text
