"""Tensor parallelism for `from_pretrained`.

Attention is split by heads and an MLP by intermediate width, with one all-reduce each. Experts are
distributed whole. Any other matrix is split by rows, and its outputs are gathered.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.base.sizes import ceil_div
from qpack.loaders.core.parts import Shard
from qpack.loaders.core.weight import members_of
from qpack.loaders.models.architectures import architecture_of
from qpack.loaders.models.architectures.hparams import Hparams
from qpack.loaders.models.architectures.record import Block
from qpack.loaders.models.tensor_map import Source, bias_of
from qpack.loaders.torch.modules import Linear, frozen
from qpack.loaders.torch.parallel import (
    ColumnParallelLinear,
    Gather,
    ParallelEmbedding,
    RowParallelLinear,
)
from qpack.loaders.torch.scaled import LoadedMatrix, linear
from .projections import hand_over


class Split:
    """One rank's sharding plan. Load its `sources`, fill and fuse the model, then call `apply`."""

    def __init__(
        self, hparams: Hparams, sources: Mapping[str, Source], group: dist.ProcessGroup
    ) -> None:
        self._header = hparams.header
        self.sources = dict(sources)
        self._group = group
        self._rank = group.rank()
        self._ranks = group.size()
        # Each sharded block's module path, the Block, and whether its output is row-parallel.
        self._blocks: list[tuple[str, Block, bool]] = []
        record = architecture_of(hparams.header)
        if not record.splits:
            raise UsageError(
                f"{hparams.header.path} is a {record.name!r}, which ranks cannot share"
            )
        for block in record.blocks:
            self._plan_block(hparams, block)
        self._others = [name for name in sources if self._plan_other(name)]

    def apply(self, model: Any) -> None:
        for path, block, by_cols in self._blocks:
            self._share_block(model.get_submodule(path), block, by_cols)
        for name in self._others:
            path = name.rpartition(".")[0]
            source = self.sources[name]
            module = model.get_submodule(path)
            if source.kind == "experts":
                module.group = self._group
            elif source.kind == "table":
                rows = self._header.tensors[source.tensors[0]].rows
                table = ParallelEmbedding(module.qpack, model.dtype, rows, self._group)
                if hasattr(module, "scale"):
                    table.register_forward_hook(partial(_scaled, module.scale))
                model.set_submodule(path, table)
            else:
                parent, _, child = path.rpartition(".")
                self._by_rows(model.get_submodule(parent), child, gather=True)

    def _plan_block(self, hparams: Hparams, block: Block) -> None:
        """Shard a block, unless the file fuses its inputs, so a rank's rows are not contiguous."""
        layers = architecture_of(self._header).layers_path
        paths = {index: f"{layers}.{index}.{block.name}" for index in hparams.layers}
        fused = (self.sources.get(f"{path}.{block.fused}.weight") for path in paths.values())
        # A class that fuses Q, K and V itself splits them by the unsharded head counts.
        if any(source and (block.split == "heads" or len(source.tensors) == 1) for source in fused):
            return
        outputs = {
            index: self._header.tensors[self.sources[matrix].tensors[0]]
            for index, path in paths.items()
            if (matrix := f"{path}.{block.output}.weight") in self.sources
        }
        # A layer may share another's KV cache, so all layers must split their heads alike.
        common = math.lcm(*(output.type.block_weights for output in outputs.values()))
        for index, output in outputs.items():
            inputs = (f"{paths[index]}.{name}.weight" for name in block.inputs)
            first, *others = (name for name in inputs if name in self.sources)
            if block.split == "heads":
                first_shard, other_shard, by_cols = self._cut_heads(hparams.at(index), common)
            else:
                first_shard = other_shard = self._rows(output.type.block_weights)
                by_cols = True
            self._cut(first, first_shard)
            for name in others:
                self._cut(name, other_shard)
            if by_cols:
                self._cut(f"{paths[index]}.{block.output}.weight", replace(first_shard, by="cols"))
            else:
                self._cut(f"{paths[index]}.{block.output}.weight", self._rows())
            self._blocks.append((paths[index], block, by_cols))

    def _cut_heads(self, layer: Hparams, block_weights: int) -> tuple[Shard, Shard, bool]:
        """The shard of Q, that of K and V, and whether the output projection can be row-parallel.

        For that, boundaries must fall between groups of heads and between quantization blocks. KV
        heads are replicated if there are more ranks than KV heads.
        """
        heads = layer["num_attention_heads"]
        keys = layer["kv_heads"]
        size = layer["head"]
        copies = ceil_div(self._ranks, keys)
        if copies > 1 and (self._ranks % keys or heads % self._ranks):
            raise UsageError(
                f"{self._header.path} has {keys} key and value heads, too few for {self._ranks} "
                f"ranks, which cannot share them and the {heads} query heads equally"
            )
        group_width = heads * size // (keys * copies)
        unit = math.lcm(group_width, block_weights)
        by_cols = heads * size >= unit * self._ranks
        if not by_cols:
            unit = group_width
        holders = self._rank // copies, self._ranks // copies
        return self._rows(unit), Shard("rows", *holders, size * unit // group_width), by_cols

    def _plan_other(self, name: str) -> bool:
        """Shard a parameter outside the sharded blocks, if possible, and return whether it was."""
        source = self.sources[name]
        if source.kind not in ("matrix", "table", "experts"):
            return False
        tensor = self._header.tensors[source.tensors[0]]
        bias = self.sources.get(bias_of(name))
        if any(name.startswith(f"{path}.") for path, _, _ in self._blocks):
            return False
        if source.kind == "experts":
            if tensor.experts < self._ranks:
                raise UsageError(
                    f"{self._header.path} has {tensor.experts} experts, too few for "
                    f"{self._ranks} ranks"
                )
            self._cut(name, Shard("experts", self._rank, self._ranks))
            return True
        # A matrix or bias made of several tensors stays whole: its rows would gather out of order.
        is_fused = len(source.tensors) > 1 or (bias is not None and len(bias.tensors) > 1)
        if tensor.rows < self._ranks or is_fused:
            return False
        self._cut(name, self._rows())
        return True

    def _rows(self, multiple: int = 1) -> Shard:
        return Shard("rows", self._rank, self._ranks, multiple)

    def _cut(self, name: str, shard: Shard) -> None:
        self.sources[name] = self.sources[name].cut(shard)

    def _share_block(self, parent: Any, block: Block, by_cols: bool) -> None:
        first = members_of(self._by_rows(parent, block.fused, gather=False).qpack)[0]
        output: nn.Module
        if by_cols:
            matrix = LoadedMatrix.of(getattr(parent, block.output))
            output = linear(matrix, RowParallelLinear, group=self._group)
        else:
            by_rows = self._by_rows(parent, block.output, gather=True)
            output = nn.Sequential(Gather(first, self._group), by_rows)
        setattr(parent, block.output, output)
        if block.split == "heads":
            start = first.span[0].start // parent.head_dim
            count = first.shape[0] // parent.head_dim
            parent.num_key_value_groups = min(parent.num_key_value_groups, count)
            if hasattr(parent, "sinks"):
                parent.sinks = frozen(parent.sinks[start : start + count].clone())

    def _by_rows(self, parent: nn.Module, name: str, gather: bool) -> Linear:
        old = getattr(parent, name)
        new = linear(LoadedMatrix.of(old), ColumnParallelLinear, group=self._group, gather=gather)
        setattr(parent, name, new)
        hand_over(parent, old, new)
        return new


def _scaled(scale: float, _: nn.Module, __: object, rows: Tensor) -> Tensor:
    return rows * scale
