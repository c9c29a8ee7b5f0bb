"""What an architecture's record can say. Reading one needs neither torch nor transformers."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

# Small enough that no product of sizes overflows, before the tensors' shapes confirm them.
Size = Annotated[int, Meta(ge=1, le=1 << 19)]
Length = Annotated[int, Meta(ge=1, lt=1 << 32)]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
NotNegative = Annotated[float, Meta(ge=0, le=sys.float_info.max)]


@dataclass(frozen=True)
class Key:
    """A metadata key, after the architecture's name, and the type that its value must have.

    If it is absent or 0, `default` gives its value from the settings before it.
    """

    name: str
    kind: Any
    default: Callable[[Mapping[str, Any]], Any] | None = None


@dataclass(frozen=True)
class Block:
    """A layer's child `name`, whose `inputs` become one `fused` matrix that leads to `output`.

    Ranks share it by groups of heads, whose queries are the first input, or by any of its width.
    """

    name: str
    inputs: tuple[str, ...]
    fused: str
    output: str
    split: Literal["heads", "width"]
    # The activation of the first input, which then multiplies the second.
    gate: str | None = None


@dataclass(frozen=True)
class Architecture:
    """`name` is the file's own, and `model_class` transformers'."""

    name: str
    model_class: str
    # Settings of the configuration: from keys, in this order, and from whether a tensor is there.
    settings: Mapping[str, Key]
    flags: Mapping[str, str] = field(default_factory=dict)
    # The file's names for the matrices that always have a bias.
    biased: tuple[str, ...] = ()
    # Keys that change the logits, with the one value that is followed.
    fixed: Mapping[str, object] = field(default_factory=dict)
    rotary: bool = True
    # Whether transformers needs the width to be a multiple of the heads, even given a head's size.
    whole_heads: bool = False
    # Projections whose rows llama.cpp's converter turned from two rotary halves into pairs.
    interleaved: tuple[str, ...] = ()
    blocks: tuple[Block, ...] = ()
    # Whether a layer is just a Llama's: the decoder then runs it in fewer launches.
    plain_layers: bool = False
