"""The launches of a decode step: what a layer adds to it, and all of a model's. No kernel runs."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qpack.bench import random_model, whole_model
from qpack.loaders.core.multiplier import Multiplier
from qpack.loaders.decoding.torch_steps.decoder import Decoder
from qpack.loaders.gpu import discovery
from tests.support import outlines
from .cards import recording

MODELS = {
    "Qwen3-30B-A3B": outlines.QWEN3_30B,
    "gpt-oss-20b": outlines.GPT_OSS_20B,
    "Gemma 4 26B-A4B": outlines.GEMMA4_26B,
    "Qwen3.6-35B-A3B": outlines.QWEN3_6_35B,
}


class TorchLaunches(TorchDispatchMode):
    """Notes each of torch's operators that writes memory, those inside qpack's own too."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: list[str] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "qpack":
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)
        result = op(*args, **kwargs or {})
        is_new = _storages(result) - _storages((args, kwargs)) and "empty" not in op.name()
        if is_new or op._schema.is_mutable:
            self.names.append(op.name())
        return result


def _storages(values: Any) -> set[int]:
    tensors = (one for one in tree_leaves(values) if isinstance(one, torch.Tensor))
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


def small_llama(layers: int) -> random_model.Shape:
    """Its second layer has a Q6_K V."""
    return random_model.Shape(layers, width=256, key_width=128, hidden=512, embedding_rows=64)


def of_a_step(
    write: Callable[[Path], Path], switched_off: frozenset[str] = frozenset()
) -> list[str]:
    with (
        recording("RTX 4090") as device,
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(discovery, "open_gpu", lambda index: device),
        # The routers do not run either, so the experts' ids are whatever was in memory.
        mock.patch.object(Multiplier, "_check_ids", lambda self, ids, *_: ids),
        whole_model.opened(write(Path(folder)), device) as model,
    ):
        device.switched_off = switched_off
        decoder = Decoder(model, 16)
        # A recurrent layer takes another code path once it has a state.
        decoder.hidden_states(torch.tensor([1]))
        device.launch.reset_mock()
        device.gemm.reset_mock()
        with TorchLaunches() as traced:
            decoder.step()
        own = [call.args[1].name for call in device.launch.call_args_list]
        return [*traced.names, *own, *["gemm"] * device.gemm.call_count]


def per_layer(switched_off: frozenset[str] = frozenset()) -> tuple[int, int]:
    """A Llama's: all launches, and qpack's matmuls among them."""
    write = partial(whole_model.write_seed_model, whole=True)
    one, two = (of_a_step(partial(write, shape=small_llama(n)), switched_off) for n in (1, 2))
    fewer, more = (sum(name.startswith("matmul_") for name in names) for names in (one, two))
    return len(two) - len(one), more - fewer


def per_token(model: str, switched_off: frozenset[str] = frozenset(), **changes: object) -> int:
    """With the model's own layers and heads. Its widths, which change no launch, are shrunk."""
    outline = outlines.shrunk(MODELS[model], **changes)
    return len(of_a_step(partial(outlines.write_outline, outline=outline), switched_off))


def per_routed_layer(switched_off: frozenset[str] = frozenset()) -> int:
    one, two = (per_token("Qwen3-30B-A3B", switched_off, block_count=n) for n in (1, 2))
    return two - one
