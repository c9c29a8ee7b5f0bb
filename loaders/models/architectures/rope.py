"""Translates GGUF's RoPE keys into transformers' `rope_parameters`."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from .hparams import Count, Hparams, Key, LengthOrZero, NotNegative, Positive, Size

Base = Annotated[float, Meta(gt=1, le=1e30)]
BASE = Key("rope.freq_base", Base, 10000.0)
SCALE = Key("rope.scaling.attn_factor", Positive, 1.0)
ORIGINAL_CONTEXT = Key(
    "rope.scaling.original_context_length",
    LengthOrZero,
    lambda hparams: hparams["max_position_embeddings"],
)
LOG_MULTIPLIER = Key("rope.scaling.yarn_log_multiplier", NotNegative, 0.0)
_YARN_KEYS = [
    f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow", "truncate", "log_multiplier")
]


@dataclass(frozen=True)
class Rope:
    """The getter of `rope_parameters`, for a model with these `scalings`, and partial RoPE."""

    scalings: tuple[str, ...] = ("linear", "yarn")
    is_partial: bool = False

    def __call__(self, hparams: Hparams) -> dict[str, Any]:
        return {"rope_theta": BASE(hparams), **self._part(hparams), **self._scaling(hparams)}

    def _part(self, hparams: Hparams) -> dict[str, float]:
        head, key = hparams["head_dim"], "rope.dimension_count"
        turned = hparams.arch_key(key, Size, head)
        if turned > head or (turned < head and not self.is_partial):
            hparams.refuse(key, f"is {turned}, not the size of a head, {head}")
        if turned % 2:
            hparams.header.refuse(f"its heads have an odd size, {turned}")
        return {"partial_rotary_factor": fraction(turned, head)} if self.is_partial else {}

    def _scaling(self, hparams: Hparams) -> dict[str, Any]:
        """RoPE scaling. A factor without a type means linear, and a factor of 0 means none."""
        kind = hparams.arch_key("rope.scaling.type", str, "linear")
        factor = hparams.arch_key("rope.scale_linear", NotNegative, 0.0)
        factor = hparams.arch_key("rope.scaling.factor", NotNegative, factor)
        is_idle = factor in (0, 1) and kind in ("linear", "yarn", *self.scalings)
        # llama.cpp only prints the first. The others tune YaRN, and mean nothing without it.
        hparams.asked.update(("rope.scaling.finetuned", ORIGINAL_CONTEXT.name))
        if kind == "none" or is_idle:
            hparams.asked.update(_YARN_KEYS)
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
            "beta_fast": hparams.arch_key("rope.scaling.yarn_beta_fast", Positive, 32.0),
            "beta_slow": hparams.arch_key("rope.scaling.yarn_beta_slow", Positive, 1.0),
            "truncate": hparams.arch_key("rope.scaling.yarn_truncate", bool, True),
        }


def fraction(turned: int, head: int) -> float:
    """A `partial_rotary_factor` that still gives `turned` when multiplied by `head` and floored."""
    part = turned / head
    return math.nextafter(part, 1) if part * head < turned else part


def check_sections(hparams: Hparams, is_interleaved: bool) -> None:
    """Refuse M-RoPE sections that differ from plain RoPE on text.

    M-RoPE rotates each pair by one of four position ids, and for text the fourth is always 0.
    """
    hparams.asked.add(key := "rope.dimension_sections")
    sections = hparams.header.arch_key(
        key, Annotated[list[Count], Meta(min_length=3, max_length=4)], []
    )
    if not (total := sum(sections)):
        return
    for sector in range(min(total, hparams["pairs"])):
        if sector >= (3 * sections[sector % 3] if is_interleaved else sum(sections[:3])):
            hparams.refuse(key, f"is {sections}, which leaves some pairs unturned")
