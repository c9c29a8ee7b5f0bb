"""The matmul, argmax and top-k methods of weights. Every argument is validated here."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import NoReturn

import numpy as np

from qpack.format_spec.base.errors import UsageError
from qpack.format_spec.base.sizes import whole_number
from .arrays import Array, Arrays, describe, dtype_name, is_torch, name_of
from .backend import ExpertMatrices, Matrices, Routing
from .dtypes import FLOATS, INDICES


class RangeError(UsageError, IndexError):
    """Also an IndexError, so that iterating over a tensor's experts stops at the end."""


class Multiplier(ABC):
    """The base class of weights that can be multiplied.

    Inputs are torch tensors, or else CuPy arrays on a GPU and NumPy arrays on the CPU. Results come
    from the same library.
    """

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        self.name = name
        self.shape = shape

    @abstractmethod
    def _prepare(self) -> Matrices:
        """Get the matrices from the backend. Raises if they cannot be used."""

    @abstractmethod
    def _prepare_experts(self) -> ExpertMatrices: ...

    @cached_property
    def _matrices(self) -> Matrices:
        if len(self.shape) != 2:
            self._refuse_as_matrix()
        return self._prepare()

    @cached_property
    def _expert_matrices(self) -> ExpertMatrices:
        if len(self.shape) != 3:
            raise UsageError(f"{self.name!r} has shape {self.shape}, so it is no tensor of experts")
        return self._prepare_experts()

    def matmul(
        self,
        x: Array,
        bias: Array = None,
        out: Array = None,
        dtype: object = None,
        *,
        experts: Array = None,
    ) -> Array:
        """`x @ w.T + bias`, for `x` of shape `(..., cols)` and `bias` of shape `(rows,)`.

        The result has x's dtype, unless `dtype` or `out` is float32. If `out` is given, it is
        filled and returned.

        For expert weights, pass the expert ids as `experts`, shaped `(..., k)`; the result is
        `(..., k, rows)`. Then `x` may also be `(..., k, cols)`, and `bias` is `(experts, rows)`. An
        id out of range raises, unless the ids are on the GPU, where it gives a row of NaN.
        """
        if experts is not None:
            total = self.shape[0] if self.shape else 0
            return self._route(x, bias, out, dtype, Routing(experts, 0, total))
        arrays, result = self._check_input(x)
        shape = (*x.shape[:-1], self.shape[0])
        if bias is not None:
            _check_floats("bias", bias, arrays, shape[-1:])
        if out is not None or dtype is not None:
            result = _result_dtype(result, out, dtype, arrays, shape)
        if out is None:
            out = arrays.empty(shape, result)
        if 0 in shape:
            return out
        if self.shape[1] == 0:
            zero = arrays.from_numpy(np.zeros(1, np.float32), result)
            arrays.assign(out, zero if bias is None else bias)
        else:
            self._matrices.matmul(arrays, x, bias, out)
        return out

    def argmax(self, x: Array) -> Array:
        """The int64 index of each token's largest logit. Ties go to the lowest index."""
        arrays, _ = self._check_input(x)
        self._check_rankable(1)
        if math.prod(x.shape) == 0:
            return arrays.empty(tuple(x.shape[:-1]), "int64")
        return self._matrices.argmax(arrays, x).reshape(x.shape[:-1])

    def topk(self, x: Array, k: int) -> tuple[Array, Array]:
        """Each token's `k` largest logits in float32, best first, and their int64 indices."""
        arrays, _ = self._check_input(x)
        k = whole_number("k", k)
        self._check_rankable(k)
        shape = (*x.shape[:-1], k)
        if math.prod(shape) == 0:
            return arrays.empty(shape, "float32"), arrays.empty(shape, "int64")
        values, ids = self._matrices.topk(arrays, x, k)
        return values.reshape(shape), ids.reshape(shape)

    def _route(self, x: Array, bias: Array, out: Array, dtype: object, routing: Routing) -> Array:
        arrays = self._expert_matrices.arrays_for(x)
        x_dtype = _check_floats("x", x, arrays)
        experts, rows, cols = self.shape
        ids = self._check_ids(routing.ids, arrays, routing.total, "expert")
        check_routed_input(self.name, cols, x, ids)
        if bias is not None:
            _check_floats("bias", bias, arrays, (experts, rows))
        if routing.factors is not None:
            _check_floats("weights", routing.factors, arrays, tuple(ids.shape))
        shape = (*ids.shape, rows // 2 if routing.gate else rows)
        result = _result_dtype(x_dtype, out, dtype, arrays, shape)
        out = arrays.empty(shape, result) if out is None else out
        if 0 in shape:
            return out
        if cols and experts:
            self._expert_matrices.matmul(arrays, x, bias, out, replace(routing, ids=ids))
        else:
            zero = arrays.from_numpy(np.zeros(1, np.float32), result)
            arrays.assign(out, zero if bias is None or not experts else bias[ids])
        return out

    def _refuse_as_matrix(self) -> NoReturn:
        advice = "; pick an expert with w[i], or pass `experts`" if len(self.shape) > 2 else ""
        raise UsageError(f"{self.name!r} has shape {self.shape}, so it is no matrix{advice}")

    def _look_up(self, ids: Array, dtype: object) -> Array:
        arrays = self._matrices.arrays_for(ids if is_torch(ids) else dtype)
        name = float_name(dtype)
        ids = self._check_ids(ids, arrays, self.shape[0], "row")
        shape = (*ids.shape, self.shape[1])
        if math.prod(shape) == 0:
            return arrays.empty(shape, name)
        return self._matrices.rows(arrays, ids, name).reshape(shape)

    def _check_input(self, x: Array) -> tuple[Arrays, str]:
        arrays = self._matrices.arrays_for(x)
        dtype = _check_floats("x", x, arrays)
        if x.shape[-1:] != self.shape[1:]:
            raise wrong_width(self.name, self.shape[1], x)
        return arrays, dtype

    def _check_rankable(self, k: int) -> None:
        if not 0 <= k <= self.shape[0] or self.shape[1] == 0:
            raise UsageError(
                f"cannot take the best {k} rows of {self.name!r}, of shape {self.shape}"
            )

    def _check_ids(self, ids: Array, arrays: Arrays, count: int, what: str) -> Array:
        """Validate ids. Those on a GPU are not range-checked, since reading them would stall it."""
        if str(getattr(ids, "device", "cpu")) != "cpu":
            if not arrays.holds(ids):
                raise UsageError(f"ids is {describe(ids)}; it must be {arrays.description}")
            if dtype_name(ids.dtype) not in INDICES:
                raise UsageError(f"ids is {ids.dtype}; it must be int32 or int64")
            return ids
        try:
            host = np.asarray(ids)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(f"ids must be integers: {error}") from None
        if host.size and host.dtype.kind not in "iu":
            raise UsageError(f"ids must be integers, not {host.dtype}")
        if (outside := host[(host < 0) | (host >= count)]).size:
            raise RangeError(f"{self.name!r} has {count} {what}s, so no {what} {outside[0]}")
        return arrays.from_numpy(host.astype(np.int64), "int64")


def float_name(dtype: object) -> str:
    name = "float32" if dtype is None else dtype_name(dtype)
    if name not in FLOATS:
        raise UsageError(f"dtype is {name}; it must be float32, float16 or bfloat16")
    return name


def wrong_width(name: str, cols: int, x: Array) -> UsageError:
    return UsageError(f"x has shape {tuple(x.shape)}, but {name!r} has {cols} columns")


def check_routed_input(name: str, cols: int, x: Array, ids: Array) -> None:
    if x.shape[-1:] != (cols,):
        raise wrong_width(name, cols, x)
    if not ids.shape or x.shape[:-1] not in (ids.shape[:-1], ids.shape):
        raise UsageError(
            f"x has shape {tuple(x.shape)} and the experts' ids {tuple(ids.shape)}; for ids of "
            "shape (..., k), x must be (..., cols) or (..., k, cols)"
        )


def _check_floats(what: str, array: Array, arrays: Arrays, shape: object = None) -> str:
    if not arrays.holds(array):
        raise UsageError(f"{what} is {describe(array)}; it must be {arrays.description}")
    if (dtype := name_of(array.dtype)) not in FLOATS:
        raise UsageError(f"{what} is {array.dtype}; it must be float16, bfloat16 or float32")
    if shape is not None and array.shape != shape:
        raise UsageError(f"{what} has shape {tuple(array.shape)}; it must have {shape}")
    return dtype


def _check_writable(out: Array) -> None:
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise UsageError("out is read-only")
    strides = out.stride() if is_torch(out) else out.strides
    axes = zip(out.shape, strides, strict=True)
    repeats = 0 in strides and any(size > 1 and stride == 0 for size, stride in axes)
    if repeats and 0 not in out.shape:
        raise UsageError("out is a broadcast view, whose elements share their memory")


def _result_dtype(x_dtype: str, out: Array, dtype: object, arrays: Arrays, shape: object) -> str:
    out_dtype = None if out is None else _check_floats("out", out, arrays, shape)
    if out_dtype:
        _check_writable(out)
    asked = out_dtype if dtype is None else dtype_name(dtype)
    if out_dtype and out_dtype != asked:
        raise UsageError(f"dtype is {asked}, but out is {out_dtype}")
    if asked not in (None, x_dtype, "float32"):
        raise UsageError(f"the result can be x's own type ({x_dtype}) or float32, not {asked}")
    return asked or x_dtype
