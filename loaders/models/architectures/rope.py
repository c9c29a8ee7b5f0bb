"""Translates GGUF's RoPE keys into transformers' `rope_parameters`."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from .facts import Count, Facts, Key, LengthOrZero, NotNegative, Positive, Size

Base = Annotated[float, Meta(gt=1, le=1e30)]
BASE = Key("rope.freq_base", Base, 10000.0)
SCALE = Key("rope.scaling.attn_factor", Positive, 1.0)
ORIGINAL_CONTEXT = Key(
    "rope.scaling.original_context_length", LengthOrZero, lambda f: f["max_position_embeddings"]
)
LOG_MULTIPLIER = Key("rope.scaling.yarn_log_multiplier", NotNegative, 0.0)
_YARN_KEYS = [
    f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow", "truncate", "log_multiplier")
]


@dataclass(frozen=True)
class Rope:
    """The rule for `rope_parameters`, given the model's `scalings` and support for partial RoPE."""

    scalings: tuple[str, ...] = ("linear", "yarn")
    is_partial: bool = False

    def __call__(self, facts: Facts) -> dict[str, Any]:
        return {"rope_theta": BASE(facts), **self._part(facts), **self._scaling(facts)}

    def _part(self, facts: Facts) -> dict[str, float]:
        head, key = facts["head_dim"], "rope.dimension_count"
        turned = facts.own(key, Size, head)
        if turned > head or (turned < head and not self.is_partial):
            facts.refuse(key, f"is {turned}, not the size of a head, {head}")
        if turned % 2:
            facts.header.refuse(f"its heads have an odd size, {turned}")
        return {"partial_rotary_factor": fraction(turned, head)} if self.is_partial else {}

    def _scaling(self, facts: Facts) -> dict[str, Any]:
        """RoPE scaling. A factor without a type means linear, and a factor of 0 means none."""
        kind = facts.own("rope.scaling.type", str, "linear")
        factor = facts.own("rope.scale_linear", NotNegative, 0.0)
        factor = facts.own("rope.scaling.factor", NotNegative, factor)
        is_idle = factor in (0, 1) and kind in ("linear", "yarn", *self.scalings)
        # llama.cpp only prints the first. The others tune YaRN, and mean nothing without it.
        facts.asked.update(("rope.scaling.finetuned", ORIGINAL_CONTEXT.name))
        if kind == "none" or is_idle:
            facts.asked.update(_YARN_KEYS)
            return {"rope_type": "default"}
        if kind not in self.scalings:
            followed = " or ".join(self.scalings)
            facts.header.refuse(
                f"its rope scaling is {kind!r}, not {followed} (the key 'rope.scaling.type')"
            )
        if kind == "longrope":
            facts.refuse("rope.scaling.factor", f"is {factor:g}, beside a long rope's own factors")
        if kind == "linear":
            return {"rope_type": kind, "factor": factor}
        return {
            "rope_type": kind,
            "factor": factor,
            "original_max_position_embeddings": ORIGINAL_CONTEXT(facts),
            "beta_fast": facts.own("rope.scaling.yarn_beta_fast", Positive, 32.0),
            "beta_slow": facts.own("rope.scaling.yarn_beta_slow", Positive, 1.0),
            "truncate": facts.own("rope.scaling.yarn_truncate", bool, True),
        }


def fraction(turned: int, head: int) -> float:
    """A `partial_rotary_factor` that still gives `turned` when multiplied by `head` and floored."""
    part = turned / head
    return math.nextafter(part, 1) if part * head < turned else part


def check_sections(facts: Facts, is_interleaved: bool) -> None:
    """Refuse M-RoPE sections that differ from plain RoPE on text.

    M-RoPE rotates each pair by one of four position ids, and for text the fourth is always 0.
    """
    facts.asked.add(key := "rope.dimension_sections")
    sections = facts.header.own(key, Annotated[list[Count], Meta(min_length=3, max_length=4)], [])
    if not (total := sum(sections)):
        return
    for sector in range(min(total, facts["pairs"])):
        if sector >= (3 * sections[sector % 3] if is_interleaved else sum(sections[:3])):
            facts.refuse(key, f"is {sections}, which leaves some pairs unturned")
