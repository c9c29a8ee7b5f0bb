"""Translates GGUF's RoPE keys into transformers' `rope_parameters`."""

import math
from dataclasses import dataclass
from typing import Annotated, TypedDict

from msgspec import Meta

from .hparams import Count, Hparams, Key, LengthOrZero, NotNegative, Positive, Size
from .tensor_specs import ROPE_FACTORS

Base = Annotated[float, Meta(gt=1, le=1e30)]
BASE = Key("rope.freq_base", Base, 10000.0)
SCALE = Key("rope.scaling.attn_factor", Positive, 1.0)
ORIGINAL_CONTEXT = Key(
    "rope.scaling.original_context_length",
    LengthOrZero,
    lambda hparams: hparams["max_position_embeddings"],
)
LOG_MULTIPLIER = Key("rope.scaling.yarn_log_multiplier", NotNegative, 0.0)
# YaRN's defaults, in llama.cpp and transformers alike.
BETA_FAST = 32.0
BETA_SLOW = 1.0
# The converter marks a pair that RoPE does not rotate with a frequency divisor at least this big.
_UNROTATED = 1e29
_YARN_KEYS = [
    f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow", "truncate", "log_multiplier")
]


class RopeParameters(TypedDict, total=False):
    """One RoPE, as a transformers configuration states it."""

    rope_type: str
    rope_theta: float
    partial_rotary_factor: float
    factor: float
    original_max_position_embeddings: int
    # YaRN
    beta_fast: float
    beta_slow: float
    truncate: bool
    mscale: float
    mscale_all_dim: float
    # LongRoPE
    attention_factor: float
    short_factor: list[float]
    long_factor: list[float]
    # Llama 4's scaling of queries
    llama_4_scaling_beta: float


@dataclass(frozen=True)
class Rope:
    """The getter of `rope_parameters`, for a model with these `scalings`, and partial RoPE."""

    scalings: tuple[str, ...] = ("linear", "yarn")
    is_partial: bool = False

    def __call__(self, hparams: Hparams) -> RopeParameters:
        return {"rope_theta": BASE(hparams), **self._part(hparams), **self._scaling(hparams)}

    def _part(self, hparams: Hparams) -> RopeParameters:
        head = hparams["head_dim"]
        key = "rope.dimension_count"
        rotated = hparams.arch_key(key, Size, head)
        if rotated > head or (rotated < head and not self.is_partial):
            hparams.refuse(key, f"is {rotated}, not the size of a head, {head}")
        if rotated % 2:
            hparams.header.refuse(f"its heads have an odd size, {rotated}")
        return {"partial_rotary_factor": rotary_fraction(rotated, head)} if self.is_partial else {}

    def _scaling(self, hparams: Hparams) -> RopeParameters:
        """RoPE scaling. A factor without a type means linear, and a factor of 0 means none."""
        kind = hparams.arch_key("rope.scaling.type", str, "linear")
        factor = hparams.arch_key("rope.scale_linear", NotNegative, 0.0)
        factor = hparams.arch_key("rope.scaling.factor", NotNegative, factor)
        has_no_effect = factor in (0, 1) and kind in ("linear", "yarn", *self.scalings)
        # llama.cpp only prints `finetuned`. The other keys tune YaRN, and mean nothing without it.
        hparams.keys_read.update(("rope.scaling.finetuned", ORIGINAL_CONTEXT.name))
        if kind == "none" or has_no_effect:
            hparams.keys_read.update(_YARN_KEYS)
            return {"rope_type": "default"}
        if kind not in self.scalings:
            followed = " or ".join(self.scalings)
            hparams.header.refuse(
                f"its rope scaling is {kind!r}, not {followed} (the key 'rope.scaling.type')"
            )
        if kind == "longrope":
            hparams.refuse(
                "rope.scaling.factor", f"is {factor:g}, beside a long rope's own factors"
            )
        if kind == "linear":
            return {"rope_type": kind, "factor": factor}
        return {
            "rope_type": kind,
            "factor": factor,
            "original_max_position_embeddings": ORIGINAL_CONTEXT(hparams),
            "beta_fast": hparams.arch_key("rope.scaling.yarn_beta_fast", Positive, BETA_FAST),
            "beta_slow": hparams.arch_key("rope.scaling.yarn_beta_slow", Positive, BETA_SLOW),
            "truncate": hparams.arch_key("rope.scaling.yarn_truncate", bool, True),
        }


def proportional_rope(hparams: Hparams) -> RopeParameters:
    """The frequencies are spread over the whole head, but its last pairs are not rotated."""
    rope = Rope(("linear",))(hparams)
    divisors = hparams.header.rope_factors.get(ROPE_FACTORS.tensor, [])
    rotated_pairs = divisors.count(1.0)
    if min(divisors[rotated_pairs:], default=_UNROTATED) < _UNROTATED:
        hparams.header.refuse(
            f"its {ROPE_FACTORS.tensor!r} does more than keep the last pairs still"
        )
    part = rotary_fraction(2 * rotated_pairs, hparams["head_dim"])
    return rope | {"rope_type": "proportional", "partial_rotary_factor": part}


def rotary_fraction(rotated: int, head: int) -> float:
    """A `partial_rotary_factor` whose product with `head` is still `rotated` once floored."""
    part = rotated / head
    return math.nextafter(part, 1) if part * head < rotated else part


def check_sections(hparams: Hparams, is_interleaved: bool) -> None:
    """Refuse M-RoPE sections that differ from plain RoPE on text.

    M-RoPE rotates each pair by one of four position ids, and for text the fourth is always 0.
    """
    key = "rope.dimension_sections"
    kind = Annotated[list[Count], Meta(min_length=3, max_length=4)]
    sections = hparams.list_key(key, kind, [])
    if not any(sections):
        return
    for pair in range(min(sum(sections), hparams["pairs"])):
        first_unrotated = 3 * sections[pair % 3] if is_interleaved else sum(sections[:3])
        if pair >= first_unrotated:
            hparams.refuse(key, f"is {sections}, which leaves some pairs unturned")
