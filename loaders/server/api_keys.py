"""The keys that either server asks for."""

import os
from collections.abc import Sequence

from qpack.format_spec.base.errors import UsageError


def api_keys(given: Sequence[str] | None) -> list[str]:
    """Those `given` with --api-key, or else the one in vLLM's variable."""
    if not given:
        key = os.environ.get("VLLM_API_KEY")
        return [key] if key else []
    if not all(given):
        raise UsageError("--api-key is empty, which would be no key at all")
    return list(given)
