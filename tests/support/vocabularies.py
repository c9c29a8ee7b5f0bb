"""Small vocabularies, as a GGUF's tokenizer keys."""

from types import SimpleNamespace

from qpack.loaders.decoding.text.text_stream import Detokenizer
from qpack.loaders.hf.tokenizer import read_tokenizer
from qpack.loaders.models.header import Header
from qpack.loaders.models.tokenizer.opening import open_tokenizer
from qpack.loaders.models.tokenizer.vocabulary import stop_ids
from .language_models import BYTE_TOKENS

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
FALLBACK = dict.fromkeys((f"<0x{byte:02X}>" for byte in range(256)), BYTE)


def _keys(tokens, **keys):
    """A role's id can be given as its token. None leaves a key out."""
    ids = {token: index for index, token in enumerate(tokens)}
    keys = {
        key: ids.get(value, value) if key.endswith("_id") else value for key, value in keys.items()
    }
    keys = {"tokens": list(tokens), "token_type": list(tokens.values())} | keys
    return {f"ggml.{key}": value for key, value in keys.items()}


def byte_level(merges=("h e",), added=None, **keys):
    """`added` maps more tokens to their types."""
    made = [*BYTE_TOKENS, *(merge.replace(" ", "") for merge in merges)]
    tokens = {"<s>": CONTROL, "</s>": CONTROL} | dict.fromkeys(made, NORMAL) | (added or {})
    usual = {"model": "gpt2", "pre": "gpt-2", "bos_token_id": 0, "eos_token_id": 1}
    return _keys(tokens, merges=list(merges), **usual | keys)


def sentencepiece(pieces=None, added=None, **keys):
    """`pieces` maps tokens to their scores."""
    if pieces is None:
        pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "bc": -1.0, "ab": -2.0, "▁a": -3.0}
        pieces |= {"▁▁": -99.0, "▁▁▁": -99.0}
    tokens = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL} | FALLBACK
    tokens |= dict.fromkeys(pieces, NORMAL) | (added or {})
    usual = {"model": "llama", "scores": [pieces.get(token, 0.0) for token in tokens]}
    usual |= dict.fromkeys(["pre", "merges", "bos_token_id", "eos_token_id"])
    return _keys(tokens, **usual | keys)


def metadata_of(keys):
    full = {key if key.startswith("general.") else f"tokenizer.{key}": keys[key] for key in keys}
    return {key: value for key, value in full.items() if value is not None}


def tokenizer_of(keys):
    sizes = SimpleNamespace(vocab_size=len(keys["ggml.tokens"]), max_position_embeddings=10**6)
    return read_tokenizer(Header("model.gguf", metadata_of(keys), {}), sizes)


def own_tokenizer_of(keys):
    return open_tokenizer(Header("model.gguf", metadata_of(keys), {}), len(keys["ggml.tokens"]))


def endings_of(keys):
    tokens = keys["ggml.tokens"]
    return [tokens[i] for i in stop_ids(Header("model.gguf", metadata_of(keys), {}), len(tokens))]


def streamed(tokenizer, prompt, tokens):
    """The texts that a stream gives, other than empty ones."""
    detokenizer = Detokenizer(tokenizer, prompt)
    yield from filter(None, map(detokenizer.add, tokens))
    yield from filter(None, [detokenizer.flush()])


def pieces_of(tokenizer, text):
    return " ".join(tokenizer.convert_ids_to_tokens(tokenizer.encode(text)))
