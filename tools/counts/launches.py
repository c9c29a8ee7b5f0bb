"""What a Llama's layer adds to the graph of a decode step."""

import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qpack.bench import random_model, whole_model
from qpack.loaders import discovery
from qpack.loaders.decoding.decoder import Decoder
from tests.support.interpreted_device import InterpretedDevice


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


def of_a_step(layers: int, switched_off: frozenset[str] = frozenset()) -> list[str]:
    device = InterpretedDevice()
    device.switched_off = switched_off
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(discovery, "open_gpu", lambda index: device),
    ):
        path = whole_model.write_seed_model(Path(folder), small_llama(layers), whole=True)
        with whole_model.opened(path, device) as model:
            decoder = Decoder(model, 16)
            # The first steps run the known-answer checks.
            list(decoder.generate([1], 2))
            device.launches.clear()
            with TorchLaunches() as traced:
                decoder.step()
    return [*traced.names, *(launch.name for launch in device.launches)]


def per_layer(switched_off: frozenset[str] = frozenset()) -> tuple[int, int]:
    """All launches, and qpack's matmuls among them."""
    one, two = (of_a_step(layers, switched_off) for layers in (1, 2))
    fewer, more = (sum(name.startswith("matmul_") for name in names) for names in (one, two))
    return len(two) - len(one), more - fewer
