"""What a file says about generating: its sampling defaults, and the tokens never to choose."""

from typing import Annotated, Any

import msgspec

from qpack.format_spec.base.errors import warn
from .header import Header

_Number = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]
# For each `general.sampling.*` key: transformers' name, its type, and the range in which it has an
# effect in llama.cpp.
_SAMPLING: dict[str, tuple[str, Any, float, float]] = {
    "temp": ("temperature", _Number, 0.0, 1e30),
    "top_k": ("top_k", int, 0, 1 << 31),
    "top_p": ("top_p", _Number, 0.0, 1.0),
    "min_p": ("min_p", _Number, 0.0, 1.0),
    "penalty_repeat": ("repetition_penalty", Annotated[float, msgspec.Meta(gt=0)], 1e-30, 1e30),
}
_OTHER_SAMPLERS = ("mirostat", "xtc_probability")


def suppressed_ids(header: Header, tokens: int, rows: int) -> list[int]:
    """Ids never to generate: those the file suppresses, and the output layer's padding rows."""
    barred = header.get("tokenizer.ggml.suppress_tokens", list[int], [])
    return sorted({*(index for index in barred if 0 <= index < rows), *range(tokens, rows)})


def sampling_defaults(header: Header) -> dict[str, Any]:
    """The file's `general.sampling.*`, as arguments of transformers' `GenerationConfig`."""
    found: dict[str, Any] = {}
    for key, (name, kind, least, most) in _SAMPLING.items():
        if (stated := header.metadata.get(key := f"general.sampling.{key}")) is None:
            continue
        try:
            value = min(max(msgspec.convert(stated, kind, strict=False), least), most)
        except msgspec.ValidationError as error:
            warn(f"{header.path}: {key!r} is ignored: {error}")
        else:
            # The file has float32, in which 0.6 is 0.6000000238.
            found[name] = value if kind is int else float(f"{value:.7g}")
    for key in _OTHER_SAMPLERS:
        if header.metadata.get(key := f"general.sampling.{key}"):
            warn(f"{header.path}: {key!r} is ignored, since qpack lacks that sampler")
    if header.metadata.get("general.sampling.penalty_last_n") == 0:
        found.pop("repetition_penalty", None)
    penalty = {name: found[name] for name in found.keys() & {"repetition_penalty"}}
    is_greedy = found == penalty or found.get("temperature") == 0
    return penalty if is_greedy else found | {"do_sample": True}
