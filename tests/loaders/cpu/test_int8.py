"""int8 on the CPU: the same bits however a token is computed, and the range of its KV cache."""

import numpy as np
import pytest

import qpack
from qpack.loaders.engine.engine import Feed
from qpack.loaders.operators.attention import Attend, RopeStore
from qpack.loaders.operators.batch import SCALED_FLOAT16, Batch, CacheMemory, KvLayer
from qpack.loaders.operators.memory import HostMemory
from testing.engines import all_logits, open_engine
from testing.products import same_bits
from tests.loaders.engine.texts import text
from tests.support.cpu import worst_error
from tests.support.language_models import write_model
from tests.support.llama_cpp import ENGINE_ONLY, Tiny

MODELS = ["llama", "gemma4_text", "gpt_oss", "deepseek_v3", "lfm2", "qwen3_5_moe_text"]


@pytest.mark.parametrize("name", [*MODELS, *ENGINE_ONLY, "recorded/lfm3", "other/lfm2_moe"])
def test_a_token_has_the_same_bits_however_it_is_computed(name):
    ids = text(1100)
    other_ids = text(40, seed=1)
    path = Tiny(name).path()
    expected = all_logits(open_engine(path, 2048, threads=1, activations="int8"), ids)
    for threads in (2, 7):
        engine = open_engine(path, 2048, threads=threads, activations="int8")
        sequence = engine.new_sequence()
        # Around each method of a matmul, and long enough for attention to be split by position.
        for count in (1, 2, 3, 5, 13, 17, 214, 1, 1, 766, 1, 2, 1, 9, 64):
            start = len(sequence.tokens)
            feeds = [Feed(sequence, ids[start : start + count], count)]
            if count == 2:
                feeds.insert(0, Feed(engine.new_sequence(), other_ids[: threads * 3], 1))
            assert same_bits(engine.logits(feeds)[-count:], expected[start : start + count])


@pytest.mark.parametrize("factor", [1e-9, 1e5, 1e20])
@pytest.mark.parametrize("pair", [("attn_v", "attn_output"), ("attn_k", "attn_q")], ids="VK")
def test_keys_and_values_outside_the_range_of_float16(tmp_path, pair, factor):
    random = np.random.default_rng(0)
    shapes = {"attn_q": 128, "attn_k": 64, "attn_v": 64, "attn_output": 128}
    cached, inverse = (random.normal(0, 0.2, (shapes[name], 128)) for name in pair)
    tensors = {
        f"blk.0.{pair[0]}.weight": (cached * factor).astype(np.float32),
        f"blk.0.{pair[1]}.weight": (inverse / factor).astype(np.float32),
    }
    path = write_model(tmp_path, tensors=tensors).path
    exact = qpack.LLM(path, "cpu", activations="exact").logits(text(30))
    assert worst_error(qpack.LLM(path, "cpu").logits(text(30)), exact) < 0.1


@pytest.mark.parametrize("values_are_keys", [False, True])
def test_the_numpy_form_of_a_scaled_cache_has_that_range_too(values_are_keys):
    random = np.random.default_rng(0)
    keys, values, queries = random.standard_normal((3, 9, 1, 24), np.float32)
    keys *= np.float32(1e7)
    values *= np.logspace(-12, 12, 9, dtype=np.float32)[:, None, None]

    def attended(dtype):
        layer = KvLayer(1, 24, 24, dtype, values_are_keys=values_are_keys)
        memory = CacheMemory(HostMemory())
        memory.full.add(0, layer.page_bytes)
        out = np.zeros_like(values)
        for token in range(9):
            batch = Batch(1)
            batch.fill([(memory, range(token, token + 1))])
            own = slice(token, token + 1)
            stored = None if values_are_keys else values[own]
            RopeStore(batch, layer, queries[own], keys[own], stored).run_in_numpy()
            Attend(batch, layer, queries[own], out[own], 1e-8).run_in_numpy()
        return out

    assert worst_error(attended(SCALED_FLOAT16), attended("float32")) < 1e-3
