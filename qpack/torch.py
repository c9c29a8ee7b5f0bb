"""torch modules over loaded weights."""

from .loaders.serving.extras import require_extra as _require_extra

_require_extra("torch", "qpack.torch")

from .loaders.serving.modules import Embedding, Linear  # noqa: E402
from .loaders.serving.parallel import ColumnParallelLinear, RowParallelLinear  # noqa: E402
from .loaders.serving.swap import swap_weights  # noqa: E402

__all__ = ["ColumnParallelLinear", "Embedding", "Linear", "RowParallelLinear", "swap_weights"]
