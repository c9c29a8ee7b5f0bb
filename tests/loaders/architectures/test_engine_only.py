"""Qwen4 and Inkling: their other forms, Qwen4's MTP layer, and who refuses them."""

import os
import tracemalloc

import gguf
import numpy as np
import pytest
import torch

import qpack
from qpack.hf import from_pretrained
from qpack.loaders.decoding.model_file import ModelFile
from qpack.loaders.engine.engine import Feed
from qpack.loaders.models.compatibility import why_not_on_vllm
from qpack.loaders.models.header import Header
from qpack.loaders.models.mtp import find_mtp
from testing.adapters import random_factors, write_adapter
from testing.engines import all_logits, open_engine
from tests.loaders.engine.texts import text
from tests.support.commands import run_json
from tests.support.cpu import worst_error
from tests.support.llama_cpp import Tiny
from tests.support.variations import layers_with
from tools.test_models import recorded, settings

QWEN4 = "recorded/qwen4_exp_text"
LOOPED = "recorded/inkling2_loop_text"
TABLE = "per_layer_token_embd"
WIDTH = settings.NARROW["hidden_size"]
STREAMS = 4


def split_merged_matrices(tensors):
    for merged, first, second, rows in [
        ("hc_attn_down_inject", "hc_attn_down", "hc_attn_inject", -STREAMS),
        ("hc_ffn_down_inject", "hc_ffn_down", "hc_ffn_inject", -STREAMS),
        ("attn_qkv_gate", "attn_qkv", "attn_gate", -WIDTH),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", 4),
    ]:
        for layer in layers_with(tensors, f"{merged}.weight"):
            parts = np.split(tensors.pop(f"{layer}{merged}.weight"), [rows])
            tensors[f"{layer}{first}.weight"], tensors[f"{layer}{second}.weight"] = parts


def give_norms_a_row_for_each_stream(tensors):
    for name, values in tensors.items():
        if values.shape == (STREAMS * WIDTH,):
            tensors[name] = values.reshape(STREAMS, WIDTH)


def scale_the_table(tensors):
    tensors[f"{TABLE}.weight"] *= 4096
    tensors[f"{TABLE}.scale"] = np.float32([1 / 4096])


@pytest.mark.parametrize(
    "change", [split_merged_matrices, give_norms_a_row_for_each_stream, scale_the_table]
)
def test_another_layout_of_qwen4_has_its_logits(tmp_path, change):
    tiny = Tiny(QWEN4)
    engine = open_engine(tiny.changed(tmp_path, change=change))
    assert tiny.error(all_logits(engine, tiny.ids[0].tolist())[-1], "F32") < tiny.tolerance


@torch.no_grad()
def test_a_dense_qwen4_has_the_logits_of_transformers(tmp_path):
    """llama.cpp runs none. The shared experts are its MLPs, and it has no n-grams."""
    model = recorded.random_model("qwen4_exp_text")
    for layer in model.model.layers:
        layer.mlp = layer.mlp.shared_expert
        layer.ple = None

    def change(tensors):
        for name in list(tensors):
            if any(part in name for part in ("_exps", "ffn_gate_inp", "ple_", TABLE)):
                del tensors[name]
            elif "_shexp" in name:
                tensors[name.replace("_shexp", "")] = tensors.pop(name)

    keys = dict.fromkeys(["expert_count", "expert_used_count", "ple.layers"])
    path = Tiny(QWEN4).changed(tmp_path, keys | {"feed_forward_length": 64}, change)
    ids = text(60)
    expected = model(torch.tensor([ids]), use_cache=False).logits[0].numpy()
    assert worst_error(all_logits(open_engine(path), ids), expected) < 1e-4


def random_mtp_tensors():
    torch.manual_seed(0)
    return {
        "enorm": 1 + 0.2 * torch.randn(WIDTH),
        "hnorm": 1 + 0.2 * torch.randn(STREAMS, WIDTH),
        "eh_proj": 0.2 * torch.randn(WIDTH, 2 * WIDTH),
    }


def with_mtp_layer(folder, own, is_beside):
    """Its block and its final hyper-connection are copies of the model's last."""

    def add(tensors):
        for name in list(tensors):
            if name.startswith("blk.3."):
                tensors[name.replace("blk.3.", "blk.4.")] = tensors[name]
            elif name.startswith("output_hc"):
                tensors[name.replace("output_hc", "blk.4.nextn.hc_head")] = tensors[name]
        tensors |= {f"blk.4.nextn.{name}.weight": values.numpy() for name, values in own.items()}
        for name in list(tensors):
            if is_beside and not name.startswith(("blk.4.", "token_embd")):
                del tensors[name]

    keys = {"block_count": 5, "nextn_predict_layers": 1}
    keys["attention.compress_ratios"] = [0, 4, 0, 4, 4]
    path = Tiny(QWEN4).changed(folder, keys, add)
    if not is_beside:
        return path
    path.rename(folder / "mtp-changed.gguf")
    return Tiny(QWEN4).changed(folder)


@torch.no_grad()
def mtp_logits_by_transformers(own, ids):
    """Those of two guesses in a row. The last layer is given the MTP layer's input instead."""
    model = recorded.random_model("qwen4_exp_text")
    last = model.model.layers[-1]
    outputs = []
    last.register_forward_hook(lambda _, __, streams: outputs.append(streams[0]))
    model(torch.tensor([ids[:-2]]), use_cache=False)
    previous = outputs[-1]
    logits = []
    for count in (len(ids) - 2, len(ids) - 1):
        embedded = model.model.embed_tokens(torch.tensor(ids[1 : count + 1]))
        halves = [embedded[:, None].expand(-1, STREAMS, -1), previous.view(count, STREAMS, WIDTH)]
        normed = [torch.rms_norm(half, [WIDTH], eps=1e-6) for half in halves]
        joined = torch.cat([normed[0] * own["enorm"], normed[1] * own["hnorm"]], -1)
        streams = (joined @ own["eh_proj"].T).view(1, count, -1)
        with last.register_forward_pre_hook(lambda _, __, streams=streams: streams):
            logits.append(model(torch.tensor([ids[:count]]), use_cache=False).logits[0, -1])
        previous = torch.cat([previous, outputs[-1][-1:]])
    return torch.stack(logits).numpy()


@pytest.mark.parametrize("is_beside", [False, True])
def test_qwen4_s_mtp_layer_reads_the_streams(tmp_path, is_beside):
    own = random_mtp_tensors()
    path = with_mtp_layer(tmp_path, own, is_beside)
    engine = open_engine(path, mtp=find_mtp(ModelFile(path).hparams))
    sequence = engine.new_sequence()
    ids = text(130)
    (results,) = engine.step([Feed(sequence, ids[:128])], with_hidden=True)
    assert worst_error(results.logits, all_logits(engine, ids[:128])[-1:]) < 1e-4
    engine.mtp.take_in(sequence, 0, ids[1:127], results.hidden[:-2])
    first = engine.mtp.predict(sequence, 126, ids[127:129], results.hidden[-2:])
    second = engine.mtp.predict(sequence, 128, ids[129:], first.hidden)
    found = np.stack([first.logits, second.logits])
    assert worst_error(found, mtp_logits_by_transformers(own, ids)) < 1e-4
    with qpack.LLM(path, "cpu") as drafting, qpack.LLM(path, "cpu", draft="none") as plain:
        replies = [llm.generate(ids, 20, do_sample=False) for llm in (drafting, plain)]
    assert replies[0].tokens == replies[1].tokens


def test_qwen4_s_mtp_layer_guesses_on_a_gpu_as_on_the_cpu(gpu, tmp_path):
    path = with_mtp_layer(tmp_path, random_mtp_tensors(), is_beside=False)
    ids = text(24)

    def guess(**options):
        with open_engine(path, mtp=find_mtp(ModelFile(path).hparams), **options) as engine:
            sequence = engine.new_sequence()
            (results,) = engine.step([Feed(sequence, ids[:-1])], with_hidden=True)
            return engine.mtp.predict(sequence, 0, ids[1:], results.hidden).logits[None]

    assert worst_error(guess(device="cuda", dtype="float32"), guess()) < 1e-4


def with_rows_before_its_table(path, holes):
    """The table is the file's last tensor, and its first `holes` rows take no room on the disk."""
    reader = gguf.GGUFReader(Tiny(QWEN4).path("F32"))
    writer = gguf.GGUFWriter(path, "qwen4exp")
    for key, field in reader.fields.items():
        value = field.contents()
        if key == "qwen4exp.ple.head_offsets":
            value = [holes + offset for offset in value]
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, value, *field.types)
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    table = tensors.pop(f"{TABLE}.weight")
    for name, values in tensors.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    shape = (holes + len(table), table.shape[1])
    writer.add_tensor_info(f"{TABLE}.weight", shape, table.dtype, shape[0] * table[0].nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for values in tensors.values():
        writer.write_tensor_data(values)
    writer.close()
    with path.open("r+b") as file:
        file.seek(holes * table[0].nbytes, os.SEEK_END)
        file.write(table.tobytes())
    return path


def test_a_qwen4_whose_table_has_41_gb_runs_in_the_memory_of_a_small_one(tmp_path):
    tiny = Tiny(QWEN4)
    peaks = []
    forecasts = []
    for holes in (0, 320_000_000):
        path = with_rows_before_its_table(tmp_path / f"{holes}.gguf", holes)
        forecasts.append(run_json("check", path, "--arch", "cpu", "--context", 256))
        tracemalloc.start()
        with qpack.LLM(path, "cpu", 256, activations="exact") as llm:
            logits = llm.logits(tiny.ids[0].tolist())
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        peaks.append(peak)
        assert tiny.error(logits[-1], "F32") < tiny.tolerance
    small, large = forecasts
    assert large["file_bytes"] > 40e9 and large["total_bytes"] == small["total_bytes"]
    assert peaks[1] < peaks[0] + (1 << 16)


@pytest.mark.parametrize(
    "name, keys, reason",
    [
        (QWEN4, {"ple.layers": [0, 2]}, "must name one of its layers"),
        (QWEN4, {"ple.head_offsets": [0]}, "has 1 values, and needs 2"),
        (QWEN4, {"ple.head_offsets": [0, 1000]}, "n-grams need 1,5.. rows"),
        (QWEN4, {"attention.compress_ratios": [0, 4, 0, 2]}, "differs among like layers"),
        (QWEN4, {"attention.indexer.top_k": 18}, "does not divide"),
        (QWEN4, {"hyper_connection.count": 1}, "hyper_connection.count' is wrong"),
        (LOOPED, {"loop.end": 5}, "no run of whole blocks"),
        (LOOPED, {"attn_res.block_size": 2}, "no run of whole blocks"),
        (LOOPED, {"loop.count": 400}, "makes over 512 layers"),
        (LOOPED, {"vocab_size_unpadded": 400}, "more than the rows"),
    ],
)
def test_keys_that_cannot_be_followed(tmp_path, name, keys, reason):
    with pytest.raises(qpack.QpackError, match=reason):
        open_engine(Tiny(name).changed(tmp_path, keys))


@pytest.mark.parametrize("name, architecture", [(QWEN4, "qwen4exp"), (LOOPED, "inkling2_loop")])
def test_transformers_and_vllm_refuse_them_and_say_what_runs_them(name, architecture):
    path = Tiny(name).path()
    advice = "use `qpack.LLM`, .* `qpack serve --engine builtin`"
    with pytest.raises(qpack.QpackError, match=f"'{architecture}' .* in transformers; {advice}"):
        from_pretrained(path, "cpu")
    reason = why_not_on_vllm(Header.read(path, None))
    assert f"'{architecture}'" in reason and "on vLLM; use `qpack.LLM`" in reason
    found = run_json("inspect", path)
    assert (found["servable"], found["can_be_served"]) == (False, True)
    assert found["served_by"] == "builtin"


@pytest.mark.parametrize("name", [QWEN4, LOOPED])
def test_an_artifact_has_the_same_logits(tmp_path, name):
    tiny = Tiny(name)
    qpack.convert(tiny.path(), tmp_path / "model.qpack")
    engine = open_engine(tmp_path / "model.qpack")
    assert tiny.error(all_logits(engine, tiny.ids[0].tolist())[-1]) < tiny.tolerance


def test_an_unknown_architecture_converts_and_its_refusal_says_so(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "unheard_of")
    values = np.ones((32, 64), np.float32)
    writer.add_tensor("token_embd.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    qpack.convert(tmp_path / "model.gguf", tmp_path / "model.qpack")
    with qpack.load(tmp_path / "model.qpack", "cpu") as model:
        assert np.array_equal(model["token_embd.weight"].dequantize(), values)
    with pytest.raises(qpack.QpackError, match=r"is 'unheard_of', .* `qpack convert` still packs"):
        qpack.LLM(tmp_path / "model.qpack", "cpu")


@pytest.mark.parametrize("name", [QWEN4, LOOPED])
def test_an_adapter_gives_the_logits_of_the_merged_weights(tmp_path, name):
    tiny = Tiny(name)

    def is_multiplied(tensor):
        return not tensor.endswith(("_query.weight", "_clip.weight", "_bias.weight"))

    factors = random_factors(tiny.path("F32"), 4, is_multiplied, size=0.1)
    lora = write_adapter(tmp_path / "lora.gguf", tiny.path(), factors)

    def merge(tensors):
        for key in tensors:
            if f"{key}.lora_a" in factors:
                tensors[key] += factors[f"{key}.lora_b"] @ factors[f"{key}.lora_a"]

    ids = tiny.ids[0].tolist()
    expected = all_logits(open_engine(tiny.changed(tmp_path, change=merge)), ids)
    assert tiny.error(expected[-1], "F32") > 0.1
    with qpack.LLM(tiny.path("F32"), "cpu", lora=lora, activations="exact") as llm:
        assert worst_error(llm.logits(ids), expected) < 1e-4
