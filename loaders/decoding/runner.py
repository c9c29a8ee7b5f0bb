"""`Runner`: a loaded model that turns token ids into more of them, with no tokenizer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Protocol

from qpack.format_spec.base.errors import (
    DeviceError,
    FallbackWarning,
    notify,
    option,
    warn,
)
from qpack.loaders.core.extras import MissingExtraError, require_extra
from qpack.loaders.core.model import Model
from qpack.loaders.core.multiplier import float_name
from qpack.loaders.gpu import discovery
from qpack.loaders.gpu.runtime.install import list_cards
from qpack.loaders.operators.base import Floats
from .engine_runner import EngineRunner
from .model_file import ModelFile
from .text_generator import Request

if TYPE_CHECKING:
    from qpack.loaders.gpu.runtime.device import Device


class Runner(Protocol):
    """One thread may use it at a time. `dtype` is that of its activations."""

    weights: Model
    dtype: str

    @property
    def replays_graph(self) -> bool: ...

    def generate(self, request: Request) -> Iterator[int]: ...

    def hidden_states(self, ids: list[int], wanted: int) -> Floats:
        """What the output layer takes, for the last `wanted` tokens of a new text."""

    def logits(self, hidden: Floats) -> Floats:
        """Raises unless they are finite."""

    def load_output_layer(self, cleanup: ExitStack) -> Callable[[Floats], Floats]:
        """A function like `logits` that outlasts `close`, with only the tensors that it needs."""

    def close(self) -> None: ...


def load_runner(
    file: ModelFile,
    device: object,
    context: int,
    keep_cache: bool,
    dtype: object = None,
    **options: Any,
) -> Runner:
    """`options` are those of `qpack.load`."""
    device = resolve_device(device)
    if find_gpu(device):
        from .torch_steps.adapter import TorchRunner

        return TorchRunner(file, device, context, keep_cache, dtype, **options)
    if dtype not in (None, "auto") and float_name(dtype) != "float32":
        ignored = option("dtype", float_name(dtype))
        notify(f"{ignored} changes nothing on the CPU, where qpack computes in float32")
    return EngineRunner(file, context, keep_cache, **options)


def resolve_device(device: object) -> str:
    """Turns "auto" into a device. It warns only if the machine has a GPU that cannot be used."""
    if str(device) != "auto":
        return str(device)
    try:
        discovery.ready_gpu(_require_torch)
    except (DeviceError, MissingExtraError) as error:
        if list_cards():
            warn(f"using the CPU, since {error}", FallbackWarning)
        return "cpu"
    return "cuda"


def find_gpu(device: str) -> "Device | None":
    """The GPU of this name, or None for the CPU."""
    if gpu := discovery.find_device(device):
        _require_torch(gpu.label)
    return gpu


def _require_torch(gpu: str) -> None:
    require_extra("hf", "generating text on a GPU")
    from qpack.loaders.torch.modules import check_torch_reaches

    check_torch_reaches(gpu)
