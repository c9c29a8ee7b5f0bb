"""Tensor-parallel modules. Their gradients assume that every rank computes the same loss."""

from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qpack.format_spec.base.errors import UsageError
from qpack.loaders.core.weight import FusedWeight, Weight
from .modules import Embedding, Linear


class ColumnParallelLinear(Linear):
    """A Linear over a shard by "rows", with the matching part of the bias. Takes the whole input.

    It returns this rank's outputs, or with `gather`, those of all ranks. All ranks must then
    construct it together, since they exchange their sizes.
    """

    def __init__(
        self,
        weight: Weight | FusedWeight,
        bias: Tensor | Weight | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        gather: bool = False,
    ) -> None:
        super().__init__(weight, bias)
        self.group = checked_group(group)
        self._gather = Gather(weight, self.group) if gather else None

    def forward(self, x: Tensor) -> Tensor:
        """Multiply the whole input by this rank's rows, and gather the outputs if asked to."""
        y = super().forward(sum_gradients(x, self.group))
        return y if self._gather is None else self._gather.forward(y)

    def argmax(self, x: Tensor) -> Tensor:
        """The index of the largest output: of this rank's, or with `gather`, of all ranks'."""
        return super().argmax(x) if self._gather is None else self.forward(x).argmax(-1)

    def topk(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The `k` largest outputs and their indices: this rank's, or with `gather`, all ranks'."""
        return super().topk(x, k) if self._gather is None else _best(self.forward(x), k)


class RowParallelLinear(Linear):
    """A Linear over a shard by "cols", with the whole bias. It all-reduces its outputs."""

    def __init__(
        self,
        weight: Weight | FusedWeight,
        bias: Tensor | Weight | None = None,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(weight, bias)
        self.group = checked_group(group)

    def forward(self, x: Tensor) -> Tensor:
        """Multiply this rank's columns of the input, and sum the results over all ranks."""
        y = sum_values(self._multiply(x, None), self.group)
        return y if self.bias is None else (y + self.bias).to(y.dtype)

    def argmax(self, x: Tensor) -> Tensor:
        return self.forward(x).argmax(-1)

    def topk(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return _best(self.forward(x), k)


class ParallelEmbedding(Embedding):
    """A vocabulary-parallel Embedding of `total` rows. An id out of range gives a row of NaN."""

    def __init__(
        self, weight: Weight, dtype: torch.dtype, total: int, group: dist.ProcessGroup
    ) -> None:
        super().__init__(weight, dtype)
        self.group = group
        self._total = total
        self._start = weight.span[0].start
        self._stop = weight.span[0].stop

    def forward(self, ids: Tensor) -> Tensor:
        elsewhere = (ids < self._start) | (ids >= self._stop)
        rows = super().forward((ids - self._start).masked_fill(elsewhere, 0))
        rows = sum_values(rows.masked_fill(elsewhere[..., None], 0), self.group)
        return rows.masked_fill(((ids < 0) | (ids >= self._total))[..., None], torch.nan)


class Gather(nn.Module):
    """Concatenates the ranks' outputs of `weight`, which is sharded by rows.

    It zero-pads and all-reduces, since all_gather needs equal parts and gloo lacks it on GPUs.
    """

    def __init__(self, weight: Weight | FusedWeight, group: dist.ProcessGroup) -> None:
        super().__init__()
        if isinstance(weight, FusedWeight):
            raise UsageError(f"cannot gather the outputs of {weight.name!r}, which is fused")
        rows = weight.span[0]
        ends = torch.tensor([len(rows), rows.stop], device=weight.device)
        dist.all_reduce(ends[:1], group=group)
        dist.all_reduce(ends[1:], dist.ReduceOp.MAX, group=group)
        held, total = ends.tolist()
        if held != total:
            raise UsageError(
                f"the ranks hold {held} rows of {weight.name!r} in all, not {total}; "
                "each must load its own shard by 'rows'"
            )
        self.group = group
        self._margins = (rows.start, total - rows.stop)

    def forward(self, part: Tensor) -> Tensor:
        return sum_values(nn.functional.pad(part, self._margins), self.group)


def checked_group(group: object) -> dist.ProcessGroup:
    """Validate a process group. None means all ranks."""
    if not dist.is_initialized():
        raise UsageError("call torch.distributed.init_process_group first")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(f"group is {group!r}; it must be a process group that this rank is in")
    return group


class _SumValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, part: Tensor, group: dist.ProcessGroup) -> Tensor:
        total = _sum(part, group)
        # Compiled by torch 2.11, a result that was last changed in place gets a gradient of zero.
        return total.view_as(part) if torch.compiler.is_compiling() else total

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _GroupContext(Protocol):
    group: dist.ProcessGroup


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _GroupContext, whole: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: _GroupContext, grad: Tensor) -> tuple[Tensor, None]:
        return _sum(grad, ctx.group), None


def sum_values(part: Tensor, group: dist.ProcessGroup) -> Tensor:
    total: Tensor = _SumValues.apply(part, group)  # type: ignore[no-untyped-call]
    return total


def sum_gradients(whole: Tensor, group: dist.ProcessGroup) -> Tensor:
    same: Tensor = _SumGradients.apply(whole, group)  # type: ignore[no-untyped-call]
    return same


def _sum(part: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = part.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _best(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, ids = logits.detach().float().topk(k)
    return values, ids
