"""A rank's part of a matrix, which takes and gives what vLLM's layer expects. Needs no vLLM."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ..hf.filling import joined
from ..torch.modules import Linear
from ..weight import Weight


class Projection(nn.Module):
    """Multiplies by the columns `cols` of `weights`, and pads their joined outputs to `rows`.

    `biases` are whole, by the names of their weights. `order` puts the outputs in another order.
    """

    order: Tensor | None

    def __init__(
        self,
        weights: Sequence[Weight],
        biases: Mapping[str, Tensor],
        cols: range,
        rows: int,
        order: Tensor | None = None,
    ) -> None:
        super().__init__()
        held, names = weights[0].span[1], {weight.name for weight in weights}
        # Parts of one tensor come from separate loads, which cannot be fused.
        groups = [list(weights)] if len(names) == len(weights) else [[one] for one in weights]
        self.parts = nn.ModuleList(Linear(joined(g, 2), own_bias(g, biases)) for g in groups)
        self._margins = (cols.start - held.start, held.stop - cols.stop)
        self._padding = rows - sum(len(weight.span[0]) for weight in weights)
        order = None if order is None else order.to(weights[0].device)
        self.register_buffer("order", order, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self._margins != (0, 0):
            x = nn.functional.pad(x, self._margins)
        outputs = [part(x) for part in self.parts]
        y: Tensor = torch.cat(outputs, -1) if outputs[1:] else outputs[0]
        if self.order is not None:
            y = y.index_select(-1, self.order)
        return nn.functional.pad(y, (0, self._padding)) if self._padding else y


def own_bias(weights: Sequence[Weight], biases: Mapping[str, Tensor]) -> Tensor | None:
    """For the rows and experts that `weights` hold, joined. Those without a bias get zeros."""
    if not (found := [biases[weight.name] for weight in weights if weight.name in biases]):
        return None
    parts = []
    for weight in weights:
        rows = weight.span[0]
        whole = biases.get(weight.name, found[0].new_zeros(rows.stop))
        if whole.ndim > 1:
            whole = whole[weight.experts.start : weight.experts.stop]
        parts.append(whole[..., rows.start : rows.stop])
    return torch.cat(parts, -1).to(weights[0].device)


def halves_from_pairs(sizes: Sequence[int], head_sizes: Sequence[int]) -> Tensor | None:
    """The order that undoes GGUF's interleaving, in those outputs that have a head size."""
    if not any(head_sizes):
        return None
    runs = zip(torch.split(torch.arange(sum(sizes)), list(sizes)), head_sizes, strict=True)
    return torch.cat([run.view(-1, n // 2, 2).mT.flatten() if n else run for run, n in runs])
