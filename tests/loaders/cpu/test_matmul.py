"""The CPU's matmuls, against gguf.dequantize and float64."""

import ml_dtypes
import numpy as np
import pytest

import qpack
from qpack.format_spec.layouts.ggml_types import type_by_name
from qpack.format_spec.layouts.shipped import find_layout
from qpack.format_spec.layouts.types import RECORDS
from qpack.loaders.cpu.engine import find_engine
from testing.models import SCALE_BYTES, Blocks, random_blocks, write_gguf
from testing.products import activations, make_artifact, same_bits, true_product
from tests.support.cpu import LIMITS, load_on_cpu, worst_error
from tests.support.matrix import USUAL

COMMON = ("Q4_K", "Q6_K", "Q8_0", "Q5_0")
PACKED = [name for name in RECORDS if find_layout(name, "mma16")]
both = pytest.mark.parametrize("mode", LIMITS)


def types(names):
    cases = [pytest.param(n, marks=() if n in COMMON else pytest.mark.matrix) for n in names]
    return pytest.mark.parametrize("kind", cases)


def floats(*shape, seed=0):
    return activations(*shape, dtype="float32", seed=seed)


@both
@types([*USUAL, "F32", "F16", "BF16"])
def test_every_type_at_batches_around_each_method(tmp_path, kind, mode):
    blocks = random_blocks(kind, 45, 768)
    weight = load_on_cpu(tmp_path, {"w": blocks}, activations=mode)["w"]
    assert weight.path == ("packed" if kind in PACKED else "raw" if kind in RECORDS else "dense")
    for batch in (1, 2, 4, 5, 25, 270):
        x = floats(batch, 768)
        assert worst_error(weight.matmul(x), true_product(x, blocks.values)) < LIMITS[mode]
    assert same_bits(weight.dequantize(), blocks.values)
    assert same_bits(weight.rows([44, 0, 17, 17]), blocks.values[[44, 0, 17, 17]])


@types(USUAL)
def test_int8_gives_a_token_the_same_bits_in_any_batch(tmp_path, kind):
    blocks = random_blocks(kind, 45, 1280)
    weight = load_on_cpu(tmp_path, {"w": blocks}, activations="int8")["w"]
    x = floats(270, 1280)
    alone = np.stack([weight.matmul(token) for token in x])
    for batch in (2, 3, 4, 5, 7, 9, 47, 48, 49, 50, 53, 264, 270):
        assert same_bits(weight.matmul(x[:batch]), alone[:batch])


@pytest.mark.parametrize("kind", ["F16", "BF16"])
@pytest.mark.parametrize("cols", [7, 48, 64, 128, 2100])
def test_unquantized_rows_of_any_length_give_the_same_bits_in_any_batch(tmp_path, kind, cols):
    blocks = random_blocks(kind, 77, cols)
    weight = load_on_cpu(tmp_path, {"w": blocks}, activations="int8")["w"]
    x = floats(200, cols)
    alone = np.stack([weight.matmul(token) for token in x])
    # bfloat16 has 8 significant bits.
    limit = 2**-8 * np.abs(x) @ np.abs(blocks.values).T
    assert (np.abs(alone - true_product(x, blocks.values)) <= limit).all()
    for batch in (2, 6, 7, 16, 200):
        assert same_bits(weight.matmul(x[:batch]), alone[:batch])


def test_int8_rounds_a_bfloat16_matrixs_inputs_only_where_that_is_faster(tmp_path):
    blocks = random_blocks("BF16", 40, 256)
    weight = load_on_cpu(tmp_path, {"w": blocks}, activations="int8")["w"]
    x = used = floats(3, 256)
    if find_engine().instructions.name == "avx512-bf16":
        used = x.astype(ml_dtypes.bfloat16).astype(np.float32)
    assert worst_error(weight.matmul(x), true_product(used, blocks.values)) < LIMITS["exact"]


def test_an_outlier_costs_int8_only_the_precision_of_its_own_32_columns(tmp_path):
    blocks = random_blocks("Q4_K", 64, 256)
    weight = load_on_cpu(tmp_path, {"w": blocks}, activations="int8")["w"]
    x = floats(1, 256)
    x[0, :32] = 0
    outlier = np.zeros_like(x)
    outlier[0, 5] = 500
    found = weight.matmul(x + outlier) - true_product(outlier, blocks.values)
    assert worst_error(found, true_product(x, blocks.values)) < LIMITS["int8"]


@types(PACKED)
def test_raw_blocks_of_a_type_that_could_be_packed(tmp_path, kind):
    tensors = {"w": random_blocks(kind, 19, 512), "other": random_blocks("Q8_0", 16, 32)}
    weight = qpack.load(make_artifact(tmp_path, tensors, only="other"), "cpu")["w"]
    assert weight.path == "raw"
    for x in (floats(1, 512), floats(9, 512)):
        assert worst_error(weight.matmul(x), true_product(x, tensors["w"].values)) < LIMITS["exact"]


@pytest.mark.parametrize("kind", ["Q8_0", "F16"])
@pytest.mark.parametrize("rows, cols", [(1, 32), (15, 96), (16, 544), (17, 32), (300, 4128)])
def test_any_shape(tmp_path, kind, rows, cols):
    blocks = random_blocks(kind, rows, cols := cols - 3 * (kind == "F16"))
    weight = load_on_cpu(tmp_path, {"w": blocks})["w"]
    for x in (floats(1, cols), floats(31, cols)):
        expected = true_product(x, blocks.values)
        assert np.abs(weight.matmul(x) - expected).max() < 1e-5 * np.abs(blocks.values).sum(1).max()


@both
@types(["Q8_0", "Q6_K", "Q4_K", "Q5_0", "Q5_K", "IQ4_XS"])
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_codes_times_the_largest_activations_do_not_saturate(
    tmp_path, kind, byte, mode
):
    data = random_blocks(kind, 16, 256).data
    blocks = data.reshape(-1, type_by_name(kind).block_bytes)
    scales = blocks[:, SCALE_BYTES[kind]].copy()
    blocks[:], blocks[:, SCALE_BYTES[kind]] = byte, scales
    weight, values = (
        load_on_cpu(tmp_path, {"w": Blocks(kind, data)}, activations=mode)["w"],
        Blocks(kind, data).values,
    )
    for x in (np.ones((1, 256), np.float32), -np.ones((7, 256), np.float32)):
        np.testing.assert_allclose(weight.matmul(x), true_product(x, values), 1e-4, 1e-9)


def rows_of_one_byte(kind):
    """Each row repeats one byte, so that some have the largest codes throughout."""
    data = random_blocks(kind, 256, 256).data
    blocks = data.reshape(256, -1, type_by_name(kind).block_bytes)
    scale_bytes = slice(1) if kind == "MXFP4" else SCALE_BYTES[kind]
    scales = blocks[..., scale_bytes].copy()
    blocks[:] = np.arange(256)[:, None, None]
    blocks[..., scale_bytes] = scales
    return Blocks(kind, data)


@types(["Q4_K", "Q4_0", "Q5_K", "Q5_0", "MXFP4", "TQ2_0", "IQ1_S", "IQ3_XXS", "IQ3_S"])
def test_codes_plus_activations_at_both_ends_of_their_range_overflow_no_byte(tmp_path, kind):
    """Winograd's inner product adds them, in a large batch but never for a token alone."""
    weight = load_on_cpu(tmp_path, {"w": rows_of_one_byte(kind)}, activations="int8")["w"]
    is_high = np.random.default_rng(0).random((60, 256)) < 0.5
    x = np.float32(np.where(is_high, 1, np.linspace(-2, 0, 60)[:, None]))
    assert same_bits(weight.matmul(x), np.stack([weight.matmul(token) for token in x]))


@types(
    ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "Q5_K", "Q5_1", "IQ4_NL", "IQ4_XS"]
)
def test_activations_of_like_size_and_with_the_weights_signs_overflow_no_sum(tmp_path, kind):
    blocks = rows_of_one_byte(kind)
    values = blocks.values
    weight = load_on_cpu(tmp_path, {"w": blocks}, activations="int8")["w"]
    in_pairs = np.arange(256) % 8 < 2
    for least, is_used in [(0.1, True), (0.5, True), (0.9, True), (0.9, in_pairs)]:
        sizes = np.random.default_rng(0).uniform(least, 1, values.shape) * is_used
        x = np.float32(np.sign(values) * sizes)
        expected = true_product(x, values).diagonal()
        np.testing.assert_allclose(weight.matmul(x).diagonal(), expected, 5e-3, 1e-9)


@types(COMMON)
@pytest.mark.parametrize("batch", [1, 3, 8])
@pytest.mark.parametrize("scale", [1e-30, 1, 1e25])
@pytest.mark.parametrize("outlier", [1, 1e3, 1e9])
def test_exact_whatever_the_outliers_and_the_scale(tmp_path, kind, batch, scale, outlier):
    blocks, x = random_blocks(kind, 64, 1024), floats(batch, 1024) * np.float32(scale)
    x[0, [5, 700]] *= outlier
    x[-1, 256:512] = 0
    y = load_on_cpu(tmp_path, {"w": blocks})["w"].matmul(x)
    assert worst_error(y, true_product(x, blocks.values)) < LIMITS["exact"]


@pytest.mark.parametrize("outlier", [1e2, 1e4, 1e8])
def test_an_outlier_whose_weights_are_zero_costs_its_neighbours_nothing(tmp_path, outlier):
    blocks, x = random_blocks("Q8_0", 64, 256), floats(1, 256)
    blocks.data[:, 2 + 5], x[0, 5] = 0, outlier
    y = load_on_cpu(tmp_path, {"w": blocks})["w"].matmul(x)
    assert worst_error(y, true_product(x, blocks.values)) < LIMITS["exact"]


@both
@pytest.mark.parametrize("kind", ["Q4_K", "Q8_0", "F16"])
@pytest.mark.parametrize("batch", [2, 30])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_and_infinity_reach_only_their_own_token(tmp_path, kind, mode, batch, bad):
    weight = load_on_cpu(tmp_path, {"w": random_blocks(kind, 20, 512)}, activations=mode)["w"]
    x = floats(batch, 512)
    x[0] = 0
    clean = weight.matmul(x)
    x[-1, 300] = bad
    y = weight.matmul(x)
    assert not np.isfinite(y[-1]).any() and not y[0].any()
    assert same_bits(y[:-1], clean[:-1])


@both
@pytest.mark.parametrize("batch", [1, 6, 400])
def test_results_do_not_depend_on_the_number_of_threads(tmp_path, mode, batch):
    tensors = {"a": random_blocks("Q4_K", 700, 512), "b": random_blocks("Q6_K", 333, 512)}
    path, x = make_artifact(tmp_path, tensors), floats(batch, 512)
    models = [qpack.load(path, "cpu", threads=n, activations=mode) for n in (1, 2, 7)]
    first, *others = (qpack.fuse(model.values()).matmul(x) for model in models)
    assert all(same_bits(y, first) for y in others)
    values = np.concatenate([blocks.values for blocks in tensors.values()])
    assert worst_error(first, true_product(x, values)) < LIMITS[mode]


@both
@pytest.mark.parametrize("tokens", [1, 3, 150])
def test_experts_with_uneven_shares_of_the_tokens(tmp_path, mode, tokens):
    blocks, x = random_blocks("Q6_K", 5, 200, 256), floats(tokens, 256)
    ids = np.random.default_rng(0).choice(5, (tokens, 3), p=[0.8, 0.1, 0, 0.05, 0.05])
    y = load_on_cpu(tmp_path, {"w": blocks}, activations=mode)["w"].matmul(x, experts=ids)
    expected = np.einsum("tc,tkrc->tkr", x, blocks.values[ids], dtype=float)
    assert worst_error(y, expected) < LIMITS[mode]


def test_int8_must_be_asked_for_and_is_not_exact(tmp_path):
    blocks, x = random_blocks("Q4_K", 64, 256), floats(1, 256)
    path, expected = write_gguf(tmp_path / "m.gguf", {"w": blocks}), true_product(x, blocks.values)
    default, rounded = qpack.load(path, "cpu"), qpack.load(path, "cpu", activations="int8")
    assert (default.report.activations, rounded.report.activations) == ("exact", "int8")
    assert worst_error(default["w"].matmul(x), expected) < LIMITS["exact"]
    assert worst_error(rounded["w"].matmul(x), expected) > 1e-4


@pytest.mark.parametrize(
    "option", [{"threads": 0}, {"threads": 1.5}, {"threads": 10**6}, {"activations": "int4"}]
)
def test_bad_options_are_named(tmp_path, option):
    with pytest.raises(qpack.QpackError, match=next(iter(option))):
        load_on_cpu(tmp_path, {"w": random_blocks("Q8_0", 1, 32)}, **option)
