"""torch modules that compute with weights loaded by qpack."""

from .loaders.core.extras import require_extra as _require_extra

_require_extra("torch", "qpack.torch")

from .loaders.torch.experts import Experts  # noqa: E402
from .loaders.torch.modules import Embedding, Linear  # noqa: E402
from .loaders.torch.parallel import ColumnParallelLinear, RowParallelLinear  # noqa: E402
from .loaders.torch.swap import swap_weights  # noqa: E402

__all__ = [
    "ColumnParallelLinear",
    "Embedding",
    "Experts",
    "Linear",
    "RowParallelLinear",
    "swap_weights",
]
