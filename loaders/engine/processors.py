"""All that the engine does differently on a CPU and on a GPU."""

from collections.abc import Iterable
from dataclasses import dataclass

from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.base.limits import MIB
from qpack.format_spec.layouts.targets import BFLOAT16_ARCH, parse_arch
from qpack.loaders.core.model import Model
from qpack.loaders.core.multiplier import float_name
from qpack.loaders.cpu.program import CpuOperators
from qpack.loaders.models.architectures import architecture_of
from qpack.loaders.models.header import Header
from qpack.loaders.operators.backend import OperatorBackend
from qpack.loaders.operators.batch import SCALED_FLOAT16, KvLayer


@dataclass(frozen=True)
class StepSettings:
    """The dtypes of the activations and of the KV cache, and the limits of a step.

    A prompt longer than `most_tokens` runs in chunks, so that its activations do not grow with it.
    Chunks are shorter if those would take more than `activation_bytes`.
    """

    dtype: str
    cache_dtype: str
    most_tokens: int
    activation_bytes: int


def cpu_settings(activations: str | None) -> StepSettings:
    """float16 halves the KV cache's traffic, and its error is small beside int8 activations'."""
    cache_dtype = "float32" if activations == "exact" else SCALED_FLOAT16
    return StepSettings("float32", cache_dtype, 512, 64 * MIB)


def gpu_settings(header: Header, arch: int, dtype: object) -> StepSettings:
    """Chunks are long, since each dequantizes the matrices for cuBLAS, and fetches any experts."""
    name = default_dtype(header, arch) if dtype in (None, "auto") else float_name(dtype)
    if name == "bfloat16" and arch < BFLOAT16_ARCH:
        raise UsageError(f"bfloat16 needs sm_{BFLOAT16_ARCH}, not sm_{arch}; use float16")
    return StepSettings(name, name, 2048, 256 * MIB)


def default_dtype(header: Header, arch: int) -> str:
    """That of the activations on a GPU."""
    if not architecture_of(header).overflows_float16:
        return "float16"
    return "bfloat16" if arch >= BFLOAT16_ARCH else "float32"


def settings_for(header: Header, weights: Model, dtype: object) -> StepSettings:
    if weights.report.arch is None:
        return cpu_settings(weights.report.activations)
    return gpu_settings(header, parse_arch(weights.report.arch), dtype)


def backend_for(
    weights: Model, dtype: str, caches: Iterable[KvLayer], context: int
) -> OperatorBackend:
    if weights.report.arch is None:
        return CpuOperators(weights, caches)
    # A run on the CPU starts sooner without the GPU's modules.
    from qpack.loaders.gpu.program import GpuOperators

    return GpuOperators(weights, dtype, context)
