"""One rank's shard of a matrix, with the shapes that vLLM's layer expects. Imports no vLLM."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from qpack.loaders.core.weight import FusedWeight, Weight, members_of
from qpack.loaders.hf.parameters import Parameters
from qpack.loaders.torch.modules import Linear


class RankLinear(nn.Module):
    """Multiplies by the columns `cols` of `weight`, and pads its outputs to `rows`.

    The weight may hold more columns, to complete its quantization blocks; their inputs are
    zero-padded. `order` permutes the outputs.
    """

    order: Tensor | None

    def __init__(
        self,
        weight: Weight | FusedWeight,
        bias: Tensor | None,
        cols: range,
        rows: int,
        order: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.linear, held = Linear(weight, bias), members_of(weight)[0].span[1]
        self._margins = (cols.start - held.start, held.stop - cols.stop)
        self._padding = rows - weight.shape[0]
        self.register_buffer("order", order, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self._margins != (0, 0):
            x = nn.functional.pad(x, self._margins)
        y: Tensor = self.linear(x)
        if self.order is not None:
            y = y.index_select(-1, self.order)
        return nn.functional.pad(y, (0, self._padding)) if self._padding else y


def output_order(parameters: Parameters, sizes: Mapping[str, int]) -> Tensor | None:
    """The permutation of fused projections' outputs into transformers' order, if one is needed."""
    if not any(parameters.sources[name].order for name in sizes if name in parameters.sources):
        return None
    orders, first = [], 0
    for name, size in sizes.items():
        orders.append(first + parameters.order(name, size))
        first += size
    return torch.cat(orders)
