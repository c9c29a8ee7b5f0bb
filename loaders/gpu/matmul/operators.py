"""Queues the engine's operators that read weights. What a kernel cannot fuse follows it."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from qpack.format_spec.layouts.shipped import LAYOUTS
from qpack.loaders.core.weight import FusedWeight
from qpack.loaders.gpu.launch.matrix import Matrix
from qpack.loaders.gpu.launch.operators import Epilogue, Launch, normalize_table
from qpack.loaders.gpu.launch.routes import Routes
from qpack.loaders.gpu.runtime.device import Array2D, NoKernelError
from qpack.loaders.gpu.runtime.memory import GpuMemory
from qpack.loaders.gpu.self_tests.results import self_tests
from qpack.loaders.operators.base import Floats
from qpack.loaders.operators.dequantize import Dequantize
from qpack.loaders.operators.elementwise import Norm
from qpack.loaders.operators.matmul import Linear, Matmul, RoutedMatmul, Rows
from qpack.loaders.operators.number_formats import encoded
from .experts import GpuExperts
from .matrices import GpuMatrices, dequantize_into
from .workspace import Workspace


def queue_checked(workspace: Workspace, launch: Launch) -> None:
    """Raises NoKernelError, and queues nothing, if the kernel fails its self-test."""
    self_tests(workspace.stream.device).require_for_operator(launch.kernel)
    launch.queue(workspace.stream)


def matrices_of(weight: FusedWeight) -> GpuMatrices:
    assert isinstance(weight._matrices, GpuMatrices)
    return weight._matrices


class MatmulOperators:
    def __init__(self, memory: GpuMemory, workspace: Workspace) -> None:
        self._memory = memory
        self._workspace = workspace
        # A fused norm reads its weights in the activations' dtype.
        self._rounded_norms: WeakKeyDictionary[Norm, Floats] = WeakKeyDictionary()

    def rows(self, lookup: Rows) -> None:
        matrices = matrices_of(lookup.table)
        out = self._memory.table(lookup.out)
        ids = self._memory.table(lookup.ids)
        dequantize_into(self._workspace, matrices.launcher.matrices[0], out, ids)

    def dequantize(self, operator: Dequantize) -> None:
        if operator.format is None:
            raise NoKernelError(f"{operator.kind.name} has no kernels")
        out = self._memory.table(operator.out)
        address = self._memory.address(operator.blocks)
        source: Matrix | Array2D
        if layout := LAYOUTS.get(operator.format):
            source = Matrix.at(address, layout, out.rows, out.cols)
        else:
            source = Array2D.dense(address, operator.format, out.rows, out.cols)
        dequantize_into(self._workspace, source, out)

    def matmul(self, matmul: Matmul) -> None:
        memory = self._memory
        workspace = self._workspace
        linear = matmul.linear
        norm = matmul.norm
        gate = matmul.gate
        matrices = matrices_of(linear.weight)
        x = memory.table(matmul.x)
        out = memory.table(matmul.out)
        bias = memory.optional_table(linear.bias)
        residual = memory.optional_table(matmul.residual)
        is_scaled = linear.scales is not None or matmul.scale != 1
        fusable = matrices.fusable(x.dtype, x.rows, norm is not None, None if is_scaled else gate)
        if norm is not None and "norm" not in fusable:
            x = workspace.temporary(x.rows, x.cols, x.dtype)
            queue_checked(workspace, normalize_table(memory, matmul.x, norm, x))
            norm = None
        is_gated = gate is None or "gate" in fusable
        if not is_scaled and is_gated and (residual is None or "residual" in fusable):
            self._multiply(matrices, x, norm, bias, gate, residual, out)
            return
        product = self._unfinished(linear, out, is_in_place=gate is None and residual is None)
        self._multiply(matrices, x, norm, None, None, None, product)
        scales = memory.optional_table(linear.scales)
        epilogue = Epilogue(
            product, out, linear.weight.splits, bias, scales, gate, matmul.scale, residual
        )
        queue_checked(workspace, epilogue.launch())

    def routed_matmul(self, matmul: RoutedMatmul) -> None:
        memory = self._memory
        linear = matmul.linear
        gate = matmul.gate
        experts = linear.weight._expert_matrices
        assert isinstance(experts, GpuExperts)
        x = memory.table(matmul.x)
        out = memory.table(matmul.out)
        ids = memory.table(matmul.ids)
        bias, scales, factors = map(
            memory.optional_table, (linear.bias, linear.scales, matmul.weights)
        )
        count = linear.weight.shape[0]
        routes = Routes(ids, range(count), count)
        # The kernel scales an expert's whole result, after any bias and gate.
        fuses_scales = scales is None or (scales.rows == 1 and bias is None and gate is None)
        if fuses_scales and (gate is None or experts.takes_gate):
            routes = replace(routes, factors=factors, scales=memory.address(linear.scales))
            experts.multiply(self._workspace, routes, x, bias, out, gate)
            return
        product = self._unfinished(linear, out, is_in_place=gate is None)
        experts.multiply(self._workspace, routes, x, None, product, None)
        splits = linear.weight.splits
        epilogue = Epilogue(product, out, splits, bias, scales, gate, experts=ids, factors=factors)
        queue_checked(self._workspace, epilogue.launch())

    def _unfinished(self, linear: Linear, out: Array2D, is_in_place: bool) -> Array2D:
        """Room for a product before its epilogue. Before second scales, it needs float32."""
        dtype = out.dtype if linear.scales is None else "float32"
        if is_in_place and dtype == out.dtype:
            return out
        return self._workspace.temporary(out.rows, linear.output_size(), dtype)

    def _multiply(
        self,
        matrices: GpuMatrices,
        x: Array2D,
        norm: Norm | None,
        bias: Array2D | None,
        gate: str | None,
        residual: Array2D | None,
        y: Array2D,
    ) -> None:
        """With only what `fusable` has allowed."""
        stream = self._workspace.stream
        scratch = self._workspace.scratch
        if norm is None and gate is None and residual is None:
            matrices.launcher.multiply(stream, x, bias, y, scratch)
            return
        if norm is not None and norm not in self._rounded_norms:
            self._rounded_norms[norm] = encoded(norm.weights, x.dtype)
        for launch in matrices.launcher.steps(x.dtype, x.rows, False, bool(norm), gate).launches:
            launch.multiply(
                stream,
                x,
                bias,
                y,
                residual=residual.address if residual else 0,
                norm=self._memory.address(self._rounded_norms[norm]) if norm else 0,
                epsilon=norm.epsilon if norm else 0,
                scratch=scratch,
            )
