"""transformers models whose matrices stay quantized."""

from .loaders.core.extras import require_extra as _require_extra

_require_extra("hf", "qpack.hf")

from .loaders.decoding.generator import Generator  # noqa: E402
from .loaders.hf.pretrained import from_pretrained  # noqa: E402

__all__ = ["Generator", "from_pretrained"]
