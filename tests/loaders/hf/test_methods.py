"""transformers' and PEFT's methods count the quantized weights, or refuse and change nothing."""

import copy
import gc

import peft
import pytest
import torch

import qpack
from qpack.hf import from_pretrained
from tests.support.language_models import FIXTURE, logits_of, write_model


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "name, tied", [("llama", True), ("llama", False), ("qwen2", False), ("gpt2", True)]
)
def test_the_quantized_weights_are_counted(gpu, tmp_path, device, name, tied):
    written = write_model(tmp_path, name, tie_word_embeddings=tied)
    model, _ = from_pretrained(written.path, device, dtype="float32")
    for options in ({}, {"exclude_embeddings": True}):
        assert model.num_parameters(**options) == written.reference.num_parameters(**options)
    assert model.num_parameters(only_trainable=True) == 0
    # The rest is the rotary frequencies.
    assert 0 <= model.get_memory_footprint() - model.qpack.report.nbytes <= 128
    assert all(tensor.is_floating_point() for tensor in model.state_dict().values())


@pytest.mark.parametrize(
    "action, cause",
    [
        (lambda model: model.to("meta"), "load its file on that device"),
        (lambda model: model.type(torch.float16), "cannot become torch.float16"),
        (lambda model: model.resize_token_embeddings(400), "keeps its 384 rows"),
        (lambda model: model.resize_token_embeddings(pad_to_multiple_of=256), "keeps its 384 rows"),
    ],
)
def test_a_refusal_leaves_the_model_working(action, cause):
    model, _ = from_pretrained(FIXTURE, "cpu")
    expected = logits_of(model)
    with pytest.raises(qpack.QpackError, match=cause):
        action(model)
    assert torch.equal(logits_of(model), expected)


def test_what_changes_no_weight_works():
    model, _ = from_pretrained(FIXTURE, "cpu")
    expected = logits_of(model)
    assert model.resize_token_embeddings(384) is model.get_input_embeddings()
    model.tie_weights()
    assert torch.equal(logits_of(model.to("cpu").float()), expected)


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_an_adapter_is_refused(safe_merge):
    base, _ = from_pretrained(FIXTURE, "cpu")
    without = logits_of(base)
    config = peft.LoraConfig(target_modules=["qkv_proj", "o_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base, config)
    expected = logits_of(model)
    with pytest.raises(qpack.QpackError, match="keep the adapter unmerged"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(logits_of(model), expected) and not torch.equal(expected, without)


def test_a_copy_shares_the_bytes_and_the_last_one_dropped_frees_them(interpreter):
    device = interpreter().device
    gc.collect()
    gc.disable()
    try:
        model, _ = from_pretrained(FIXTURE, "cuda")
        twin, count = copy.deepcopy(model), model.num_parameters()
        assert twin.lm_head.qpack_bytes0 is model.lm_head.qpack_bytes0
        del model
        assert twin.num_parameters() == count and device.used > 0
        del twin
        assert device.used == 0
    finally:
        gc.enable()


def generation_config(folder, **stated):
    metadata = {f"general.sampling.{key}": value for key, value in stated.items()}
    path = write_model(folder, num_hidden_layers=1, metadata=metadata).path
    config = from_pretrained(path, "cpu")[0].generation_config
    config.validate(strict=True)
    names = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    return {name: getattr(config, name) for name in names if getattr(config, name) is not None}


@pytest.mark.parametrize(
    "stated, expected",
    [
        ({}, {}),
        (
            {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05},
            {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05},
        ),
        ({"top_k": -1, "top_p": 1.5}, {"do_sample": True, "top_k": 0, "top_p": 1.0}),
        ({"temp": 0.0, "top_k": 20, "penalty_repeat": 1.1}, {"repetition_penalty": 1.1}),
        ({"penalty_repeat": 1.1, "penalty_last_n": 0, "mirostat": 0}, {}),
    ],
)
def test_the_files_sampling_reaches_the_generation_config(tmp_path, stated, expected):
    assert generation_config(tmp_path, **stated) == expected


@pytest.mark.parametrize(
    "key, value", [("temp", float("nan")), ("top_k", "x"), ("penalty_repeat", 0.0), ("mirostat", 2)]
)
def test_sampling_that_cannot_be_followed_is_named(tmp_path, key, value):
    with pytest.warns(qpack.QpackWarning, match=f"sampling.{key}' is ignored"):
        assert generation_config(tmp_path, **{key: value}) == {}


def test_torch_dtype_is_dtype():
    assert from_pretrained(FIXTURE, "cpu", torch_dtype=torch.bfloat16)[0].dtype == torch.bfloat16
    with pytest.raises(qpack.QpackError, match="only one"):
        from_pretrained(FIXTURE, "cpu", dtype="float32", torch_dtype="float16")


def test_transformers_other_arguments_are_answered():
    with pytest.raises(
        qpack.QpackError, match=r"device_map=: use device=.*no token=: set HF_TOKEN"
    ):
        from_pretrained(FIXTURE, token="a", device_map="auto")
    with pytest.raises(TypeError, match="colour"):
        from_pretrained(FIXTURE, colour="red")
