"""A smaller model as the draft."""

import pytest

import qpack
from qpack.loaders.decoding.drafts.draft_model import DraftModel
from qpack.loaders.decoding.prefix_cache import PrefixCache
from testing.engines import all_logits, open_engine
from tests.loaders.engine.texts import text
from tests.support.language_models import TOKENS, write_model
from tests.support.llama_cpp import Tiny


@pytest.mark.parametrize("name", ["other/llama", "gemma2", "other/qwen3_5_text"])
def test_it_guesses_as_from_a_fresh_text_and_takes_no_token_in_more_than_twice(name, monkeypatch):
    engine = open_engine(Tiny(name).path("F32"), context=512)
    reference = open_engine(Tiny(name).path("F32"), context=512)
    model = DraftModel(engine, 320, PrefixCache(engine, 0))
    drafter = model.open(None)
    known = text(300)
    drafter.follow(known, None, 290)
    fed = []
    logits = engine.logits
    monkeypatch.setattr(
        engine, "logits", lambda feeds: fed.append(feeds[0].tokens) or logits(feeds)
    )
    # How many tokens the lookup drafts first, and how many of the whole draft are accepted.
    for looked_up, accepted in [(0, 0), (0, 2), (2, 1), (1, 3)]:
        draft = text(looked_up, seed=2)
        while len(draft) < 3:
            draft.append(drafter.guess(known, draft).token)
        assert (
            draft[looked_up:]
            == all_logits(reference, known + draft)[len(known) + looked_up - 1 : -1]
            .argmax(-1)
            .tolist()
        )
        known += [*draft[:accepted], 7]
    assert len(fed[0]) == 10 and max(map(len, fed[1:])) <= 4
    drafter.close()
    model.open(None).guess([*known, 9], [])
    assert len(fed[-1]) <= 5


def test_another_vocabulary_is_refused_by_name(tmp_path):
    large = Tiny("llama").path()
    swapped = [*TOKENS[:2], TOKENS[3], TOKENS[2], *TOKENS[4:]]
    for folder in "abc":
        (tmp_path / folder).mkdir()
    small = write_model(tmp_path / "a").path
    reordered = write_model(tmp_path / "b", metadata={"tokenizer.ggml.tokens": swapped}).path
    longer = write_model(tmp_path / "c", vocab_size=262, metadata=padded(1, kind=1)).path
    for path, draft, reason in [
        (large, small, "its token 0 is '<s>'"),
        (small, reordered, "its token 2 is '\"', not '!'"),
        (small, longer, "it has 262 tokens, not 261"),
    ]:
        with pytest.raises(qpack.QpackError, match=f"{draft} .* another vocabulary: {reason}"):
            qpack.LLM(path, "cpu", draft=draft)
    for draft, reason in [("missing.gguf", "missing.gguf"), (None, "draft is None")]:
        with pytest.raises(qpack.QpackError, match=reason):
            qpack.LLM(small, "cpu", draft=draft)


def padded(count, kind=5):
    return {
        "tokenizer.ggml.tokens": [*TOKENS, *(f"[PAD{index}]" for index in range(count))],
        "tokenizer.ggml.token_type": [3, 3] + [1] * (len(TOKENS) - 2) + [kind] * count,
    }


def test_either_model_may_have_more_padding_and_the_draft_a_shorter_context(tmp_path):
    (tmp_path / "padded").mkdir()
    plain = write_model(tmp_path, max_position_embeddings=20).path
    wide = write_model(tmp_path / "padded", vocab_size=1261, metadata=padded(1000)).path
    for path, draft, prompt in [(plain, wide, [7, 8]), (wide, plain, [7, 1000])]:
        expected = qpack.LLM(path, "cpu", draft="none").generate(prompt, 30).tokens
        assert qpack.LLM(path, "cpu", draft=draft).generate(prompt, 30).tokens == expected


def test_a_gpu_runs_the_draft_model_too(gpu, tmp_path):
    no_end = {"tokenizer.ggml.eos_token_id": None}
    path = write_model(tmp_path, num_hidden_layers=1, metadata=no_end).path
    expected = qpack.LLM(path, "cpu", draft="none", activations="exact").generate([7], 12).tokens
    with qpack.LLM(path, draft=path, dtype="float32") as llm:
        reply = llm.generate([7], 12)
    assert reply.tokens == expected and reply.usage.accepted_tokens
