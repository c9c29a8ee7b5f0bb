"""The matmuls of one decode step, from a model's file or from Llama-3-8B's shapes."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from qpack.format_spec.artifact.transforms import Tiling, tiling_of
from qpack.format_spec.base.digests import Bytes
from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.gguf.metadata import Metadata
from qpack.format_spec.gguf.tensor_roles import is_only_looked_up
from qpack.format_spec.layouts.ggml_types import GgmlType, type_by_name
from qpack.format_spec.layouts.shipped import RAW, Layout, find_layout
from qpack.format_spec.layouts.targets import families_of
from qpack.format_spec.store import Store
from qpack.loaders.core.parts import Part
from qpack.loaders.core.placement import Gpu
from qpack.loaders.core.plan import Planner
from qpack.loaders.quant.samples import random_blocks
from . import random_model

SYNTHETIC_NAME = "Llama-3-8B's shapes, with random weights"
_SHARES_INPUT = re.compile(r"(?<=attn_)[qkv](?=\.)|(?<=ffn_)(gate|up)(?=(_exps|_shexp)?\.)")
# Odd, so that repeats of these rows do not line up with tiles.
_DISTINCT_RANDOM_ROWS = 1021


@dataclass(frozen=True)
class MatrixShape:
    """A matrix to time: dense `dtype` if it has no `layout`. `sample` gives rows to repeat."""

    kind: GgmlType
    rows: int
    cols: int
    layout: Layout | None
    dtype: str | None
    sample: Callable[[], Bytes] = field(compare=False)

    def __str__(self) -> str:
        return f"{self.kind.name} {self.rows} x {self.cols}"

    @property
    def raw_layout(self) -> Layout:
        raw = find_layout(self.kind.name, RAW)
        assert raw is not None
        return raw

    @property
    def row_bytes(self) -> int:
        return self.cols // self.kind.block_weights * self.kind.block_bytes

    @property
    def tiling(self) -> Tiling | None:
        if self.layout is None or self.layout.variant == RAW:
            return None
        return tiling_of(self.layout, self.rows, self.cols)


@dataclass(frozen=True)
class ExpertsShape:
    """The shape of MoE expert weights. A token uses `chosen` of the `experts`."""

    expert: MatrixShape
    experts: int
    chosen: int


@dataclass(frozen=True)
class Workload:
    """The matmuls to time. Each of `layers` is a group of matrices that share an input."""

    layers: list[tuple[MatrixShape, ...]]
    stacks: list[ExpertsShape]

    @property
    def quantized_shapes(self) -> Counter[MatrixShape]:
        return Counter(shape for layer in self.layers for shape in layer if shape.layout)


def workload_of(store: Store | None, arch: int) -> Workload:
    return synthetic_workload(arch) if store is None else model_workload(store, arch)


def synthetic_workload(arch: int) -> Workload:
    """Llama-3-8B's matmuls. Its `stacks` are Qwen3-30B-A3B's experts."""

    def matrix(type_name: str, rows: int, cols: int) -> MatrixShape:
        kind = type_by_name(type_name)
        layout = find_layout(type_name, families_of(arch)[0])
        distinct = min(rows, _DISTINCT_RANDOM_ROWS)

        def sample() -> Bytes:
            return random_blocks(kind, distinct, cols, np.random.default_rng(0))

        return MatrixShape(kind, rows, cols, layout, None, sample)

    tensors = random_model.list_tensors(random_model.LLAMA_3_8B).items()
    matrices = [(name, matrix(kind, *shape)) for name, (kind, shape) in tensors if len(shape) == 2]
    moe = random_model.QWEN3_30B_A3B
    experts = dict.fromkeys(
        matrix(kind, *shape[1:])
        for kind, shape in random_model.list_tensors(moe).values()
        if len(shape) == 3
    )
    stacks = [ExpertsShape(expert, moe.experts, moe.experts_used) for expert in experts]
    return Workload(_group(matrices), stacks)


def model_workload(store: Store, arch: int) -> Workload:
    """A model's matmuls, in the layouts that a load would give, with the experts of one token."""
    store.open_sources()
    found = list(_stacks_of(store, arch))
    used = [(name, stack.expert) for name, stack in found for _ in range(stack.chosen)]
    stacks = {stack: None for _, stack in found if stack.experts > 1 and stack.expert.layout}
    workload = Workload(_group(used), list(stacks))
    if not workload.quantized_shapes:
        raise UsageError(f"{store.path} has no matrix of a type with kernels, so nothing to time")
    return workload


def _stacks_of(store: Store, arch: int) -> Iterator[tuple[str, ExpertsShape]]:
    """Each weight tensor's name and shape. An ordinary matrix counts as one expert."""
    planner = Planner(store.manifest, Gpu(arch))
    metadata = Metadata(store.read_gguf_header(0))
    used = metadata.get(f"{store.manifest.architecture}.expert_used_count")
    for tensor in store.tensors.values():
        placement = planner.place(Part.of(tensor))
        if len(tensor.shape) < 2 or placement.nbytes == 0:
            continue

        def sample(part: Part = placement.part) -> Bytes:
            span = range(part.source.rows * part.source.row_bytes)
            return store.read_source(part.source, span).reshape(part.source.rows, -1)

        shape = MatrixShape(
            tensor.type, tensor.rows, tensor.cols, placement.layout, placement.dtype, sample
        )
        chosen = min(tensor.experts, used if isinstance(used, int) and used > 0 else 1)
        yield tensor.name, ExpertsShape(shape, tensor.experts, chosen)


def _group(matrices: Iterable[tuple[str, MatrixShape]]) -> list[tuple[MatrixShape, ...]]:
    """Group Q, K and V, and gate with up. Skip embeddings, unless tied to the output layer."""
    named = list(matrices)
    names = {name for name, _ in named}
    layers: dict[object, list[MatrixShape]] = defaultdict(list)
    for index, (name, shape) in enumerate(named):
        if not is_only_looked_up(name, names):
            fused_name, fuses = _SHARES_INPUT.subn("*", name)
            layers[(fused_name, shape.cols) if fuses else index].append(shape)
    return [tuple(layer) for layer in layers.values()]
