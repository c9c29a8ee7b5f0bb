import gc
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch
import transformers

import qpack
from qpack.hf import from_pretrained
from qpack.loaders.hf import pretrained
from qpack.torch import Linear
from tests.support.language_models import (
    FIXTURE,
    IDS,
    PROMPT,
    RECITED,
    load_with_transformers,
    logits_of,
    mean_divergence,
    paths_of,
    write_model,
)

MAX_DIVERGENCE = 1e-4
ARCHITECTURES = {"llama": {}, "qwen2": {}, "qwen3": {"head_dim": 128}, "gpt2": {}}


def on_cpu(path, **options):
    model, _ = from_pretrained(path, "cpu", **options)
    assert paths_of(model) == {"replayed"}
    return model


def assert_computes(model, reference):
    torch.testing.assert_close(logits_of(model), logits_of(reference), atol=2e-4, rtol=0)


def recite(model, tokenizer, tokens=20, **options):
    inputs = tokenizer(PROMPT, return_tensors="pt").to(model.device)
    ids = model.generate(**inputs, max_new_tokens=tokens, **options)[0]
    return tokenizer.decode(ids, skip_special_tokens=True).removeprefix(PROMPT)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_parity_with_transformers_own_loader(tmp_path, name):
    written = write_model(tmp_path, name, types={"attn_v": "Q5_0"}, **ARCHITECTURES[name])
    model, theirs = on_cpu(written.path), load_with_transformers(written.path)
    assert type(model) is type(theirs) and model.dtype == torch.float32 and not model.training
    assert mean_divergence(logits_of(theirs), logits_of(model)) < MAX_DIVERGENCE
    assert_computes(model, written.reference)


def test_parity_on_the_fixture():
    expected = logits_of(load_with_transformers(FIXTURE))
    assert mean_divergence(expected, logits_of(on_cpu(FIXTURE))) < MAX_DIVERGENCE


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"num_key_value_heads": 4, "metadata": {"llama.attention.head_count_kv": None}}),
        ("llama", {"types": {"attn_q": "F16", "token_embd": "F16", "ffn_up": "BF16"}}),
        ("llama", {"types": {"attn_k": "Q4_1", "output": "F32"}}),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
        ("llama", {"split_every": 8}),
        ("llama", {"vocab_size": 320}),
        ("mistral", {"head_dim": 48, "sliding_window": None}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 64, "attention_bias": True}),
        ("gpt2", {"n_inner": 160, "n_positions": 64}),
        ("gpt2", {"tie_word_embeddings": False, "types": {"position_embd": "F32"}}),
    ],
    ids=str,
)
def test_variants_compute_what_they_were_written_from(tmp_path, name, options):
    written = write_model(tmp_path, name, **options)
    assert_computes(on_cpu(written.path), written.reference)


@pytest.mark.parametrize(("name", "mistake"), [("llama", None), ("qwen2", 32), ("qwen3", 32)])
def test_only_llama_interleaves_q_and_k(tmp_path, name, mistake):
    written = write_model(tmp_path, name)
    model = on_cpu(written.path)
    assert_computes(model, written.reference)
    for layer in model.model.layers:
        layer.self_attn.q_proj.head_size = layer.self_attn.k_proj.head_size = mistake
    assert mean_divergence(logits_of(written.reference), logits_of(model)) > 0.1


def test_gpt2s_conv1d_become_linears_with_their_biases(tmp_path):
    written = write_model(tmp_path, "gpt2")
    model = on_cpu(written.path)
    for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"):
        mine, theirs = (m.transformer.h[1].get_submodule(name) for m in (model, written.reference))
        assert isinstance(mine, Linear) and torch.equal(mine.bias, theirs.bias)
        assert torch.equal(mine.qpack.dequantize(torch.float32), theirs.weight.T)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_nothing_stays_on_the_meta_device_and_no_matrix_is_expanded(tmp_path, name):
    model = on_cpu(write_model(tmp_path, name).path)
    tensors = [*model.parameters(), *model.buffers()]
    assert {(t.device.type, t.ndim, t.requires_grad) for t in tensors} == {("cpu", 1, False)}


def test_rotary_frequencies_are_rebuilt_and_stay_float32(tmp_path):
    written = write_model(tmp_path)
    frequencies = on_cpu(written.path, dtype=torch.bfloat16).model.rotary_emb.inv_freq
    torch.testing.assert_close(frequencies, 1e4 ** -(torch.arange(16) / 16))


def test_llama_3s_rope_freqs_are_applied(tmp_path):
    rope = {
        "rope_type": "llama3",
        "rope_theta": 1e4,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 16,
    }
    unscaled = write_model(tmp_path, rope_parameters=dict(rope))
    expected = logits_of(unscaled.reference)
    assert mean_divergence(expected, logits_of(on_cpu(unscaled.path))) > 0.01
    factors = 1e4 ** -(torch.arange(16) / 16) / unscaled.reference.model.rotary_emb.inv_freq
    tensors = {"rope_freqs.weight": factors.numpy()}
    written = write_model(tmp_path, rope_parameters=rope, tensors=tensors)
    assert_computes(on_cpu(written.path), written.reference)


YARN_KEYS = {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("keys", "rope"),
    [
        ({"scaling.type": "linear", "scaling.factor": 4.0}, {"rope_type": "linear", "factor": 4.0}),
        ({"scale_linear": 2.0}, {"rope_type": "linear", "factor": 2.0}),
        ({"scaling.type": "none", "scaling.factor": 4.0}, {"rope_type": "default"}),
        (YARN_KEYS, YARN),
        (
            YARN_KEYS | {"scaling.attn_factor": 0.5},
            YARN | {"attention_factor": 0.5 * (1 + 0.1 * float(np.log(4)))},
        ),
    ],
    ids=["linear", "old linear", "none", "yarn", "yarn with a factor"],
)
def test_rope_scaling_is_applied(tmp_path, keys, rope):
    metadata = {f"qwen2.rope.{key}": value for key, value in keys.items()}
    rope = rope | {"rope_theta": 1e4}
    written = write_model(tmp_path, "qwen2", metadata=metadata, rope_parameters=rope)
    assert_computes(on_cpu(written.path), written.reference)


def test_a_layer_makes_four_products_and_one_takes_in_the_gate(monkeypatch):
    names, model = [], on_cpu(FIXTURE)

    def noting(method):
        def noted(layer, *args, **options):
            name = layer.qpack.name.replace("blk.0.", "").replace(".weight", "")
            names.append(f"{name} {options['gate']}" if options else name)
            return method(layer, *args, **options)

        return noted

    for method in ("_multiply", "fused"):
        monkeypatch.setattr(Linear, method, noting(getattr(Linear, method)))
    logits_of(model)
    assert names[:2] == ["attn_q + attn_k + attn_v", "attn_output"]
    assert names[2:4] == ["ffn_gate + ffn_up silu", "ffn_down"]
    assert names[8:] == ["token_embd"]


@pytest.mark.parametrize("name", ["gate_up_proj", "gate_proj", "up_proj", "act_fn", "down_proj"])
def test_a_hook_inside_the_mlp_still_acts(name):
    model = on_cpu(FIXTURE)
    plain, inner = logits_of(model), getattr(model.model.layers[0].mlp, name)
    with inner.register_forward_hook(lambda module, inputs, output: output):
        torch.testing.assert_close(logits_of(model), plain)
    with inner.register_forward_hook(lambda module, inputs, output: 0 * output):
        assert not torch.allclose(logits_of(model), plain, atol=0.1)


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}, {"use_cache": False}]
)
def test_generate_works(options):
    model, tokenizer = from_pretrained(FIXTURE, "cpu")
    assert paths_of(model) == {"replayed"}
    assert recite(model, tokenizer, 40, **options) == RECITED


def test_a_padded_batch_generates_what_its_prompts_do_alone():
    model, tokenizer = from_pretrained(FIXTURE, "cpu")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer([PROMPT, "Rain"], padding=True, return_tensors="pt")
    ids = model.generate(**batch, max_new_tokens=40)
    assert paths_of(model) == {"replayed"}
    assert tokenizer.batch_decode(ids, skip_special_tokens=True) == [
        PROMPT + RECITED,
        "Rain fell on the garden all night, so the beans grew taller than the fence.",
    ]


def test_threads_can_share_a_model():
    model, prompts = on_cpu(FIXTURE), [IDS[:, :length] for length in range(8, 24)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda ids: logits_of(model, ids), prompts))
    torch.testing.assert_close(together, [logits_of(model, ids) for ids in prompts])


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_model_compiles_into_one_graph(tmp_path, name):
    written = write_model(tmp_path, name)
    torch.compiler.reset()
    compiled = torch.compile(on_cpu(written.path), fullgraph=True, backend="aot_eager")
    assert_computes(compiled, written.reference)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_gradients_cross_the_whole_model(tmp_path, name):
    def gradient(model):
        embedded = model.get_input_embeddings()(IDS).detach().requires_grad_()
        return torch.autograd.grad(model(inputs_embeds=embedded, labels=IDS).loss, embedded)

    written = write_model(tmp_path, name)
    torch.testing.assert_close(gradient(on_cpu(written.path)), gradient(written.reference))


@pytest.mark.parametrize("options", [{}, {"compress": True}, {"weightless": True}])
def test_artifacts_give_what_their_gguf_does(tmp_path, options):
    qpack.convert(FIXTURE, artifact := tmp_path / "model.qpack", **options)
    source = FIXTURE if "weightless" in options else None
    model, tokenizer = from_pretrained(artifact, "cpu", source=source)
    assert paths_of(model) == {"replayed" if source else "packed"}
    assert torch.equal(logits_of(model), logits_of(on_cpu(FIXTURE)))
    assert recite(model, tokenizer, 40) == RECITED


def test_a_weightless_artifact_needs_its_own_source(tmp_path):
    qpack.convert(FIXTURE, artifact := tmp_path / "model.qpack", weightless=True)
    with pytest.raises(qpack.QpackError, match="is missing"):
        from_pretrained(artifact, "cpu")
    (tmp_path / FIXTURE.name).write_bytes(FIXTURE.read_bytes().replace(b"llama", b"mamba"))
    with pytest.raises(qpack.QpackError, match="source"):
        from_pretrained(artifact, "cpu")


@pytest.mark.parametrize("path", ["packed", "replayed", "raw"])
def test_each_path_through_the_kernels_gives_the_cpus_greedy_tokens(gpu, tmp_path, path):
    artifact, arch = tmp_path / "model.qpack", f"sm_{gpu.device.arch}"
    if path == "raw":
        qpack.convert(FIXTURE, artifact, arch="sm_80")
        with pytest.warns(qpack.FallbackWarning):
            model, tokenizer = from_pretrained(artifact, "cuda", arch="sm_70")
    else:
        qpack.convert(FIXTURE, artifact, arch=arch, weightless=path == "replayed")
        model, tokenizer = from_pretrained(artifact, "cuda", source=FIXTURE)
    assert paths_of(model) == {path} and model.dtype == torch.float16
    gpu.launched.clear()
    assert recite(model, tokenizer, 5) == recite(*from_pretrained(FIXTURE, "cpu"), 5)
    assert any("raw" in name for name in gpu.launched) == (path == "raw")


@pytest.mark.parametrize(
    ("name", "dtype", "limit"),
    [("gpt2", "float16", 1e-4), ("qwen2", "bfloat16", 1e-2), ("qwen3", "float32", 1e-8)],
)
def test_other_architectures_and_dtypes_run_on_the_kernels(gpu, tmp_path, name, dtype, limit):
    if dtype == "bfloat16" and gpu.device.arch < 80:
        pytest.skip("bfloat16 needs sm_80")
    types = {"attn_output": "F16", "position_embd": "F32"}
    written = write_model(tmp_path, name, types=types)
    model, _ = from_pretrained(written.path, "cuda", dtype=dtype)
    assert paths_of(model) == {"replayed"} and model.dtype == getattr(torch, dtype)
    expected = logits_of(written.reference, IDS[:1, :6])
    assert mean_divergence(expected, logits_of(model, IDS[:1, :6])) < limit


def test_a_mismatch_can_be_an_error(gpu, tmp_path):
    qpack.convert(FIXTURE, artifact := tmp_path / "model.qpack")
    with pytest.raises(qpack.QpackError, match="does not match this GPU"):
        from_pretrained(artifact, "cuda", arch="sm_70", on_mismatch="error")


def test_a_tied_head_is_one_buffer_and_the_weights_are_no_bigger_than_the_file(interpreter):
    device = interpreter().device
    model, _ = from_pretrained(FIXTURE, "cuda")
    assert paths_of(model) == {"replayed"}
    assert model.lm_head.qpack is model.model.embed_tokens.qpack
    others = [t for t in [*model.parameters(), *model.buffers()] if t.dtype != torch.uint8]
    held = device.used + sum(t.nbytes for t in others)
    assert model.qpack.report.nbytes <= held <= 1.1 * FIXTURE.stat().st_size


def test_closing_or_dropping_the_model_frees_its_memory(interpreter):
    device = interpreter().device
    model, _ = from_pretrained(FIXTURE, "cuda")
    assert paths_of(model) == {"replayed"} and device.used > 0
    model.qpack.close()
    assert device.used == 0
    with pytest.raises(qpack.QpackError, match="is closed"):
        logits_of(model)
    model, _ = from_pretrained(FIXTURE, "cuda")
    assert device.used > 0
    del model
    gc.collect()
    assert device.used == 0


def test_saving_without_the_weights_is_refused(tmp_path):
    with pytest.raises(qpack.QpackError, match="leave out the quantized weights"):
        on_cpu(FIXTURE).save_pretrained(tmp_path)


def test_the_tokenizer_can_be_overridden(tmp_path):
    _, other = from_pretrained(FIXTURE, "cpu")
    other.save_pretrained(tmp_path / "tokenizer")
    metadata = {"tokenizer.ggml.model": "rwkv", "tokenizer.ggml.eos_token_id": None}
    path = write_model(tmp_path, metadata=metadata).path
    model, tokenizer = from_pretrained(path, "cpu", tokenizer=other)
    assert paths_of(model) == {"replayed"} and tokenizer is other
    assert model.generation_config.eos_token_id == other.eos_token_id == 1
    _, reloaded = from_pretrained(path, "cpu", tokenizer=tmp_path / "tokenizer")
    assert isinstance(reloaded, transformers.PreTrainedTokenizerBase)
    assert reloaded.encode(PROMPT) == other.encode(PROMPT)


VECTOR = np.ones(128, np.float32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "architecture is 'mamba'"),
        ({"metadata": {"llama.expert_count": 8}}, "mixture-of-experts 'llama', with 8 experts"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "lacks the tensor 'blk.1.ffn_up.weight'"),
        ({"tensors": {"token_embd.weight": None}}, "lacks the tensor 'token_embd.weight'"),
        ({"tensors": {"output_norm.bias": VECTOR}}, "no use for the tensor 'output_norm.bias'"),
        ({"metadata": {"llama.block_count": 1}}, "no use for the tensors 'blk.1.*and 5 more"),
        ({"metadata": {"llama.block_count": 500_000}}, "500000 layers, but only 21 tensors"),
        ({"tensors": {"output_norm.weight": VECTOR[:64]}}, r"\(64,\), but .* implies \(128,\)"),
        ({"tensors": {"rope_freqs.weight": VECTOR}}, r"'rope_freqs.weight' has shape \(128,\)"),
        ({"metadata": {"llama.embedding_length": None}}, "has no 'llama.embedding_length'"),
        ({"metadata": {"llama.attention.head_count": 0}}, "'llama.attention.head_count' is wrong"),
        ({"metadata": {"llama.feed_forward_length": [160, 320]}}, "feed_forward_length' is wrong"),
        ({"metadata": {"llama.rope.freq_base": float("nan")}}, "freq_base' is wrong"),
        ({"metadata": {"llama.attention.head_count_kv": 3}}, "4 heads cannot share 3"),
        (
            {"metadata": {"llama.attention.head_count": 6, "llama.attention.key_length": None}},
            "128 is no multiple of its 6 heads",
        ),
        ({"metadata": {"llama.attention.causal": False}}, "not causal"),
        ({"metadata": {"llama.rope.dimension_count": 16}}, "is 16, not the size of a head, 32"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "rope scaling is 'longrope'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_is_refused_by_name_before_any_weight_loads(tmp_path, monkeypatch, options, message):
    path = write_model(tmp_path, **options).path
    monkeypatch.delattr(pretrained, "Parameters")
    with pytest.raises(qpack.QpackError, match=f"cannot run .*llama.gguf: .*{message}"):
        from_pretrained(path, "cpu")


def test_a_type_that_cannot_be_decoded_is_refused(tmp_path):
    blocks = np.zeros((128, 292), np.uint8), gguf.GGMLQuantizationType.Q8_K
    path = write_model(tmp_path, head_dim=64, tensors={"blk.0.attn_output.weight": blocks}).path
    with pytest.raises(qpack.QpackError, match=r"attn_output\.weight' is Q8_K, which qpack cannot"):
        from_pretrained(path, "cpu")


def test_a_torch_without_cuda_is_named(interpreter, monkeypatch):
    interpreter().device.label = "cuda:0"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(qpack.QpackError, match="cannot use cuda:0; install a CUDA build"):
        from_pretrained(FIXTURE, "cuda")


def test_rope_freqs_must_be_positive(tmp_path):
    path = write_model(tmp_path, tensors={"rope_freqs.weight": 0 * VECTOR[:16]}).path
    with pytest.raises(qpack.QpackError, match=r"'rope_freqs\.weight' are positive"):
        from_pretrained(path, "cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "mps"}, "device is 'mps'"),
        ({"dtype": torch.float64}, "dtype is float64"),
        ({"dtype": "fast"}, "'fast' is not a dtype"),
        ({"tokenizer": 3}, "tokenizer is a builtins.int"),
        ({"tokenizer": FIXTURE.parent}, "cannot load the tokenizer"),
        ({"on_mismatch": "ignore"}, "on_mismatch is 'ignore'"),
        ({"group": "all"}, "init_process_group"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(qpack.QpackError, match=message):
        from_pretrained(FIXTURE, **{"device": "cpu"} | options)


@pytest.mark.parametrize(
    "name", ["self_attn.q_proj", "self_attn.v_proj", "mlp.up_proj", "self_attn"]
)
def test_a_hook_may_change_an_input_in_place(tmp_path, name):
    def double(_, args, kwargs):
        (args[0] if args else kwargs["hidden_states"]).mul_(2)

    written = write_model(tmp_path, num_hidden_layers=1)
    models = on_cpu(written.path), written.reference
    for model in models:
        module = model.model.layers[0].get_submodule(name)
        module.register_forward_pre_hook(double, with_kwargs=True)
    torch.testing.assert_close(*map(logits_of, models), atol=3e-4, rtol=0)
