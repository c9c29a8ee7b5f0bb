"""An upper bound on the `Workspace` of a list of operators, from their shapes alone."""

from collections.abc import Iterable
from typing import NamedTuple

from qpack.format_spec.base.limits import MIB
from qpack.loaders.core.dtypes import ITEM_BYTES
from qpack.loaders.operators.base import Operator, unfused
from qpack.loaders.operators.matmul import Matmul, RoutedMatmul
from . import gemm

# For attention's splits on the largest card, and the lists of an MoE matmul's pairs.
_SMALL_BYTES = 6 * MIB


class WorkspaceSize(NamedTuple):
    """`scratch` is for cuBLAS. Offloaded experts are staged in the same block."""

    scratch: int
    temporaries: int


def workspace_size(operators: Iterable[Operator], dtype: str, arch: int) -> WorkspaceSize:
    item_bytes = ITEM_BYTES[dtype]
    expanded = normalized = product = 0
    for operator in unfused(operators):
        if not isinstance(operator, Matmul | RoutedMatmul):
            continue
        linear = operator.linear
        outputs = operator.out.size // operator.out.shape[-1] * linear.output_size()
        if linear.scales is not None:
            product = max(product, outputs * ITEM_BYTES["float32"])
        if isinstance(operator, RoutedMatmul):
            continue
        if operator.gate is not None or operator.residual is not None:
            product = max(product, outputs * item_bytes)
        if operator.norm is not None:
            normalized = max(normalized, operator.x.nbytes)
        # A bias is added to float32 sums.
        staged = 0 if linear.bias is None else outputs * ITEM_BYTES["float32"]
        matrix = max(linear.weight.splits) * linear.weight.shape[-1] * item_bytes
        expanded = max(expanded, min(matrix + staged, gemm.SLICE_BYTES))
    # A product takes the first temporary's block, or after a norm the second's.
    temporaries = max(normalized, product, _SMALL_BYTES) + product
    return WorkspaceSize(gemm.workspace_bytes(arch) + expanded, temporaries)
