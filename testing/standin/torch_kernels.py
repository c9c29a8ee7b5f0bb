"""torch's CUDA kernels are machine code, so its CPU kernels are queued on the streams instead."""

import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map

from .errors import Refusal
from .machine import machine

aten = torch.ops.aten

# These launch no kernel: they allocate, make views, or go through the runtime.
_KEPT = {
    "empty", "empty_strided", "resize_", "set_", "record_stream", "is_pinned", "is_set_to",
    "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
    "_local_scalar_dense", "_efficientzerotensor", "_fused_sdp_choice",
}  # fmt: skip
_TAKE_HOST_TENSORS = {"copy_", "index", "_index_put_impl_"}
_library = torch.library.Library("aten", "IMPL")


def install():
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    with warnings.catch_warnings(action="ignore"):  # torch says that a kernel is being replaced.
        for full_name in [*registered, "aten::copy_"]:
            name, _, overload = full_name.removeprefix("aten::").partition(".")
            if full_name.startswith("aten::") and name not in _KEPT:
                operator = getattr(getattr(aten, name), overload or "default")
                _library.impl(operator, _Kernel(operator), "CUDA")
    for kind in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)
    torch.backends.cudnn.enabled = False


@dataclass(frozen=True)
class _Pointer:
    """All that a launch keeps of a tensor. Like a real one, it does not keep the memory alive."""

    index: int
    address: int
    dtype: torch.dtype
    shape: tuple
    strides: tuple

    def on_host(self):
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=self.dtype)
        items = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        data = machine.gpu(self.index).heap.view(self.address, items * self.dtype.itemsize)
        return torch.frombuffer(data, dtype=self.dtype).as_strided(self.shape, self.strides)


def _is_on_gpu(value):
    return isinstance(value, torch.Tensor) and value.is_cuda


def _as_launched(value):
    if _is_on_gpu(value):
        shape = tuple(value.shape)
        return _Pointer(value.device.index, value.data_ptr(), value.dtype, shape, value.stride())
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, torch.Generator):
        return None
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _on_host(values):
    return tree_map(lambda value: value.on_host() if isinstance(value, _Pointer) else value, values)


def _as_meta(value):
    if _is_on_gpu(value):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


@contextmanager
def _plain_torch():
    """Work runs inside whichever call waits for it, under that caller's modes."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch.inference_mode(),
    ):
        yield


def _on_cpu(operator, *args, **kwargs):
    """A number that torch wrapped as a tensor arrives unwrapped, so needs another overload."""
    has_number = any(
        isinstance(value, int | float) and isinstance(argument.type, torch.TensorType)
        for argument, value in zip(operator._schema.arguments, args, strict=False)
    )
    return (operator.overloadpacket if has_number else operator)(*args, **kwargs)


class _Kernel:
    def __init__(self, operator):
        self._operator = operator
        self._name = operator._opname
        self._function = _CUDA_ONLY.get(operator, partial(_on_cpu, operator))
        self._written = [
            (index, argument.name)
            for index, argument in enumerate(operator._schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]

    def __call__(self, *args, **kwargs):
        device = self._device_of(args, kwargs)
        try:
            with torch.cuda.device(device):
                torch.cuda.is_current_stream_capturing()  # Makes the context, as a launch would.
                stream = machine.stream(torch.cuda.current_stream().cuda_stream)
                if self._operator is aten.copy_.default:
                    return _copy(stream, *args, **kwargs)
                return self._launch(stream, device, args, kwargs)
        except Refusal as refusal:
            machine.complaints.append(str(refusal))
            raise

    def _device_of(self, args, kwargs):
        leaves = tree_leaves((args, kwargs))
        devices = {leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.ndim}
        if len(devices) > 1 and self._name not in _TAKE_HOST_TENSORS:
            raise RuntimeError(f"Expected all tensors to be on the same device, not {devices}")
        on_gpu = (leaf.device for leaf in leaves if _is_on_gpu(leaf))
        return next(on_gpu, kwargs.get("device") or torch.device("cuda"))

    def _launch(self, stream, device, args, kwargs):
        try:
            shapes = self._function(*tree_map(_as_meta, args), **tree_map(_as_meta, kwargs))
        except RuntimeError:
            # The result's shape depends on the values, so the real kernel waits here too.
            _wait(stream)
            shapes = self._compute(*tree_map(_as_launched, (args, kwargs)))
        if self._written:
            outs = [kwargs[name] if name in kwargs else args[i] for i, name in self._written]
            for out, like in zip(tree_leaves(outs), tree_leaves(shapes), strict=False):
                if like is not None and out.shape != like.shape:
                    out.resize_(like.shape)
            result = None if shapes is None else outs[0] if len(outs) == 1 else tuple(outs)
        else:
            result = tree_map(lambda like: _allocate(like, device), shapes)
        inputs, outputs = tree_map(
            _as_launched, ((args, kwargs), None if self._written else result)
        )

        def run():
            found = self._compute(*inputs)
            with _plain_torch():
                for out, values in zip(tree_leaves(outputs), tree_leaves(found), strict=False):
                    if isinstance(out, _Pointer):
                        out.on_host().copy_(values)

        with machine.locked():
            stream.enqueue(run)
        return result

    def _compute(self, args, kwargs):
        with _plain_torch():
            return self._function(*_on_host(args), **_on_host(kwargs))


def _allocate(like, device):
    return torch.empty_like(like, device=device) if isinstance(like, torch.Tensor) else like


def _wait(stream):
    with machine.locked():
        machine.check_safe("a wait for a stream")
        stream.synchronize()


def _copy(stream, target, source, non_blocking=False):
    ends = _as_launched(target) if target.is_cuda else target, _as_launched(source)
    if target.is_cuda and source.is_cuda and target.device != source.device:
        torch.cuda.current_stream(source.device).synchronize()

    def run():
        with _plain_torch():
            torch.Tensor.copy_(*_on_host(ends))

    with machine.locked():
        stream.enqueue(run)
    if target.device != source.device and not (
        non_blocking and (target.is_cuda or target.is_pinned())
    ):
        _wait(stream)
    return target


def _pack_int4(pairs, inner_tiles):
    """The real layout is private to torch, so any will do that has its shape."""
    return pairs.view(torch.int32).reshape(len(pairs) // 8, -1, 32, inner_tiles // 2)


def _multiply_int4(x, packed, group, scales_and_zeros):
    pairs = packed.view(torch.uint8).reshape(8 * len(packed), -1)
    codes = torch.stack([pairs >> 4, pairs & 15], -1).flatten(1).float()
    scales, zeros = scales_and_zeros.float().repeat_interleave(group, 0).unbind(2)
    return (x.float() @ ((codes.T - 8) * scales + zeros)).to(x.dtype)


def _convolve_depthwise(x, weight, _, bias, stride, padding, dilation):
    return torch.conv2d(x, weight, bias, stride, padding, dilation, groups=x.shape[1])


def _softmax(x, dim, half_to_float):
    return x.softmax(dim, torch.float32 if half_to_float else x.dtype)


_CUDA_ONLY = {
    aten._softmax.default: _softmax,
    aten._conv_depthwise2d.default: _convolve_depthwise,
    aten._convert_weight_to_int4pack.default: _pack_int4,
    aten._weight_int4pack_mm.default: _multiply_int4,
    **{
        operator: decomposition_table[operator]
        for operator in (aten._fused_rms_norm.default, aten._fused_rms_norm_backward.default)
    },
}
