"""Reads a file's hyperparameters, under transformers' names, and refuses those it cannot follow."""

from .architectures import architecture_of
from .architectures.hparams import Hparams, Settings, apply
from .header import Header
from .model_kind import require_language_model
from .mtp_layers import layer_count
from .tokenizer.vocabulary import special_id, stop_ids
from .unsupported_keys import refuse_unread_rope_keys, refuse_unsupported_keys


def read_hparams(header: Header) -> Hparams:
    require_language_model(header)
    architecture = architecture_of(header)
    embedding = header.tensors.get("token_embd.weight")
    if embedding is None or not embedding.nbytes:
        header.refuse("it lacks the tensor 'token_embd.weight'")
    stops = stop_ids(header, embedding.rows)
    settings: Settings = {
        "architectures": [architecture.model_class],
        "vocab_size": embedding.rows,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "bos_token_id": special_id(header, "bos", embedding.rows),
        "eos_token_id": stops if len(stops) > 1 else next(iter(stops), None),
        "pad_token_id": special_id(header, "padding", embedding.rows),
        "num_hidden_layers": layer_count(header),
    }
    hparams = Hparams(header, settings, sizes=architecture.sizes)
    for name, getter in architecture.settings.items():
        settings[name] = apply(getter, hparams)
    for layer in hparams.all_layers():
        heads = layer["num_attention_heads"]
        kv_heads = layer["kv_heads"]
        if heads % kv_heads:
            header.refuse(f"its {heads} heads cannot share {kv_heads} key and value heads equally")
    refuse_unsupported_keys(hparams)
    refuse_unread_rope_keys(hparams)
    return hparams
