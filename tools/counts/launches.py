"""What a layer, dense or routed, adds to the graph of a decode step."""

import re
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import gguf
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qpack.bench import random_model, whole_model
from qpack.loaders.decoding.decoder import Decoder
from qpack.loaders.gpu import discovery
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


def write_llama(folder: Path, layers: int) -> Path:
    return whole_model.write_seed_model(folder, small_llama(layers), whole=True)


def write_qwen3_moe(folder: Path, layers: int) -> Path:
    """The same attention, with norms for its heads; and 8 experts of 16, as a Q4_K_M has them."""
    shape, experts = replace(small_llama(layers), hidden=256), 16
    writer = gguf.GGUFWriter(path := folder / "routed.gguf", "qwen3moe")
    writer.add_block_count(layers)
    writer.add_context_length(16)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_expert_feed_forward_length(shape.hidden)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(8)
    writer.add_head_count(shape.width // random_model.HEAD_SIZE)
    writer.add_head_count_kv(shape.key_width // random_model.HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-5)
    tensors = {}
    for name, (kind, sizes) in random_model.list_tensors(shape).items():
        if re.search("ffn_(gate|up|down)", name):
            name, sizes = name.replace(".weight", "_exps.weight"), [experts, *sizes]
        tensors[name] = kind, sizes
    for layer in range(layers):
        tensors[f"blk.{layer}.ffn_gate_inp.weight"] = "F32", [experts, shape.width]
        for part in "qk":
            tensors[f"blk.{layer}.attn_{part}_norm.weight"] = "F32", [random_model.HEAD_SIZE]
    rng = np.random.default_rng(0)
    for name, (kind, sizes) in tensors.items():
        data = random_model.random_tensor(kind, sizes, rng)
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def of_a_step(
    write: Callable[[Path, int], Path], layers: int, switched_off: frozenset[str] = frozenset()
) -> list[str]:
    device = InterpretedDevice()
    device.switched_off, device.poisons_new_arrays = switched_off, False
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(discovery, "open_gpu", lambda index: device),
        whole_model.opened(write(Path(folder), layers), device) as model,
    ):
        decoder = Decoder(model, 16)
        # The first steps run the self-tests.
        list(decoder.generate([1], 2))
        device.launches, device.gemms = [], 0
        with TorchLaunches() as traced:
            decoder.step()
    return [*traced.names, *(launch.name for launch in device.launches), *["gemm"] * device.gemms]


def per_layer(switched_off: frozenset[str] = frozenset()) -> tuple[int, int]:
    """A Llama's: all launches, and qpack's matmuls among them."""
    one, two = (of_a_step(write_llama, layers, switched_off) for layers in (1, 2))
    fewer, more = (sum(name.startswith("matmul_") for name in names) for names in (one, two))
    return len(two) - len(one), more - fewer


def per_routed_layer() -> int:
    one, two = (len(of_a_step(write_qwen3_moe, layers)) for layers in (1, 2))
    return two - one
