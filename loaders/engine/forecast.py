"""Forecasts the memory of a run, and how much of a given memory is left for weights."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple, TypeAlias

from qpack.format_spec.base.errors import DamageError, FormatError, MissingSourceError, notify
from qpack.format_spec.base.limits import MIB
from qpack.format_spec.gguf.dimensions import attention_sizes
from qpack.format_spec.store import Store
from qpack.loaders.core.offload import CachePlan, bytes_at, pinned_experts
from qpack.loaders.core.parts import Part
from qpack.loaders.core.placement import Cpu, Gpu, Home, Placement, without_tables
from qpack.loaders.core.plan import Planner
from qpack.loaders.gpu.loading.upload import RingSize
from qpack.loaders.gpu.matmul import gemm
from qpack.loaders.lora.adapter import Adapter
from qpack.loaders.models.architectures.hparams import Hparams
from qpack.loaders.models.describe import describe_model
from qpack.loaders.models.header import Header
from qpack.loaders.models.mtp import MtpConfig, UnusableMtpError, find_mtp
from qpack.loaders.models.read_hparams import read_hparams
from qpack.loaders.operators.batch import KvLayer
from .processors import StepSettings, cpu_settings, gpu_settings
from .run_sizes import RunSizes

# Allowances that no GPU has confirmed: for CUDA's context, and for the kernels and cuBLAS handles
# that are loaded later, with the rounding of allocations.
CONTEXT_BYTES = 256 * MIB
RESERVE_BYTES = 256 * MIB
# On a CPU, what Python, the kernels and a large tokenizer take.
PROCESS_BYTES = 256 * MIB
# Weights give way to a KV cache of this many tokens, if nobody has said how many are needed.
USUAL_CONTEXT = 4096
_LONGEST_CONTEXT = 1 << 48
# The MTP layer to count. "auto" is the one that a run would find by default.
_MtpChoice: TypeAlias = MtpConfig | Literal["auto"] | None


class _Contents(NamedTuple):
    parts: Sequence[Part]
    sizes: RunSizes | None
    side_bytes: int


@dataclass(frozen=True)
class Forecast:
    """`sizes` is None for a model that qpack cannot run, whose activations are then not counted.

    `side_bytes` are the weights of an adapter, and of an MTP layer in another file. Those and a
    `draft_model` are never offloaded. A `chat` also keeps a checkpoint.
    """

    planner: Planner
    parts: Sequence[Part]
    sizes: RunSizes | None
    side_bytes: int = 0
    is_chat: bool = False
    draft_model: "Forecast | None" = None

    @staticmethod
    def of(
        store: Store,
        arch: int,
        dtype: object = None,
        mtp: _MtpChoice = "auto",
        lora: Adapter | None = None,
    ) -> "Forecast":
        """`dtype` is that of the activations, if it is not to be the default."""
        planner = Planner(store.manifest, Gpu(arch), path=store.path, source=store.given_source)
        settings = partial(gpu_settings, arch=arch, dtype=dtype)
        return Forecast(planner, *_contents(store, settings, mtp, lora))

    def capped(self, gpu_memory: int | None) -> "Forecast":
        return replace(self, planner=replace(self.planner, gpu_memory=gpu_memory))

    @cached_property
    def placements(self) -> list[Placement]:
        return self.planner.place_all(self.parts)

    @cached_property
    def weight_bytes(self) -> int:
        """On the GPU, with the expert cache."""
        cache = CachePlan.of(self.placements, self.planner.gpu_memory)
        return bytes_at(Home.GPU, self.placements) + cache.nbytes + self.side_bytes

    @cached_property
    def loading_bytes(self) -> int:
        return RingSize.of(without_tables(self.placements)).device_bytes

    def cache_bytes(self, context: int) -> int:
        if not context:
            return 0
        if self.sizes is not None:
            return self.sizes.cache_bytes(context, has_checkpoint=self.is_chat)
        # Of an unknown architecture, every layer is taken to attend to the whole context.
        stated = attention_sizes(self.planner.manifest)
        layer = KvLayer(stated.kv_heads, stated.key_size, stated.value_size, "float16")
        return context * stated.layers * layer.unpadded_token_bytes

    def working_bytes(self, context: int) -> int:
        """Scratch memory and activations."""
        assert self.planner.gpu is not None
        arch = self.planner.gpu.arch
        if not context:
            return 0
        if self.sizes is None:
            return max(gemm.workspace_bytes(arch), self._staged_bytes)
        workspace = self.sizes.gpu_workspace(context, arch)
        scratch_bytes = max(workspace.scratch, self._staged_bytes) + workspace.temporaries
        return scratch_bytes + self.sizes.gpu_working_bytes(context)

    def total_bytes(self, context: int) -> int:
        """The peak, but for CUDA's context. The load's buffers are freed before a run starts."""
        run = self.cache_bytes(context) + self.working_bytes(context)
        own_bytes = self.weight_bytes + max(self.loading_bytes, run)
        if self.draft_model is not None:
            return own_bytes + self.draft_model.total_bytes(context)
        return own_bytes + RESERVE_BYTES

    def largest_context(self, free: int) -> int:
        first_too_long = bisect_right(range(_LONGEST_CONTEXT + 1), free, key=self.total_bytes)
        return max(first_too_long - 1, 0)

    def room_for_weights(self, free: int, context: int) -> int:
        """What `free` bytes leave for weights if some are offloaded. It may be negative."""
        return free - self.capped(0).total_bytes(context)

    @cached_property
    def _staged_bytes(self) -> int:
        """A layer's experts that are not cached, which a prompt stages in scratch memory."""
        most = 0
        for placement in pinned_experts(self.placements):
            staged = 2 * placement.nbytes
            single_expert = staged // placement.tensor.experts
            most = max(most, min(staged, gemm.SLICE_BYTES), single_expert)
        return most


@dataclass(frozen=True)
class CpuForecast(Forecast):
    """A run on the CPU, with the default int8 activations, in which all the weights stay in RAM."""

    @staticmethod
    def within(store: Store, ram: int | None) -> "CpuForecast":
        """`ram` decides, as at a load, whether a GGUF is copied or mapped."""
        planner = Planner(
            store.manifest, Cpu(), path=store.path, source=store.given_source, free_ram=ram
        )
        return CpuForecast(planner, *_contents(store, lambda _: cpu_settings("int8"), "auto"))

    @cached_property
    def weight_bytes(self) -> int:
        return sum(placement.nbytes for placement in self.placements) + self.side_bytes

    @cached_property
    def mapped_bytes(self) -> int:
        """The weights that processes share, and that the system can page out."""
        mapped = (placement for placement in self.placements if placement.home is Home.MAPPED)
        return sum(placement.nbytes for placement in mapped)

    def working_bytes(self, context: int) -> int:
        return self.sizes.cpu_working_bytes(context) if self.sizes and context else 0

    def total_bytes(self, context: int) -> int:
        run = self.cache_bytes(context) + self.working_bytes(context)
        return self.weight_bytes + run + PROCESS_BYTES


def _contents(
    store: Store,
    settings_of: Callable[[Header], StepSettings],
    mtp: _MtpChoice,
    lora: Adapter | None = None,
) -> _Contents:
    try:
        header = Header.of(store, str(store.path))
        hparams = read_hparams(header)
        config = describe_model(hparams)
        if isinstance(mtp, str):
            mtp = _usable_mtp(hparams, store)
        sizes = RunSizes(header, config, mtp, lora, settings_of(header))
    except (DamageError, FormatError, MissingSourceError):
        return _Contents([Part.of(tensor) for tensor in store.tensors.values()], None, 0)
    # A file's vision and audio tensors are not loaded.
    names = list(config.tensors)
    side_bytes = sizes.adapter_bytes
    if mtp is not None and mtp.is_in(header):
        names += mtp.tensors
    elif mtp is not None:
        side_bytes += mtp.nbytes
    stored = {header.stored_names.get(name, name) for name in names}
    parts = [Part.of(tensor) for tensor in store.tensors.values() if tensor.name in stored]
    return _Contents(parts, sizes, side_bytes)


def _usable_mtp(hparams: Hparams, store: Store) -> MtpConfig | None:
    try:
        return find_mtp(hparams, store.given_source)
    except UnusableMtpError as error:
        notify(f"the model's MTP layer is not counted, since it cannot be used: {error}")
        return None
