"""An MoE layer with its RMSNorm and its residual, in five launches on a GPU."""

from typing import Any, cast

from msgspec.structs import replace
from torch import Tensor

from qpack.loaders.gpu.catalog import ADD_PARTS
from qpack.loaders.gpu.checks.self_test import self_tests
from qpack.loaders.gpu.launch.sums import add_parts
from qpack.loaders.gpu.matmul.call import Call
from qpack.loaders.gpu.runtime.device import Device
from qpack.loaders.hf.experts import AdaptableExperts
from qpack.loaders.hf.router import Router


def moe_layer(mlp: Any, norm: Any, x: Tensor, gpu: Device | None) -> Tensor:
    """`x + mlp(norm(x))`. Shared experts, adapters and ranks take the module's own forward pass."""
    experts = mlp.experts
    router, *others = (child for child in mlp.children() if child is not experts)
    is_plain = isinstance(router, Router) and type(experts) is AdaptableExperts and not others
    if (
        not (gpu and is_plain)
        or (router.is_changed or experts.is_changed or experts.group)
        or "router" in gpu.switched_off
        or not self_tests(gpu).trusts(ADD_PARTS)
    ):
        routed: Tensor = mlp(norm(x)[None])
        return x + routed[0]
    normed, weights, ids = router.after_norm(x, norm)
    outputs = experts.down(experts.gate_up(normed, ids, experts.gate), ids, factors=weights)
    with Call(gpu, gpu.arrays(torch=True), lambda: None) as call:
        parts, residual, chosen = call.readable(outputs), call.readable(x), ids.shape[1]
        total, y = call.result(residual.rows, residual.cols, residual.dtype)
        first = replace(parts, rows=y.rows, stride=chosen * y.cols)
        add_parts(call.stream, first, chosen, y.cols, y, residual=residual.address)
        return cast(Tensor, total)
