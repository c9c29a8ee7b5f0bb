"""Multiplying by one weight, or by several that share an input. Every argument is checked here."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from ..format_spec.base.errors import UsageError
from .arrays import Array, Arrays, describe, dtype_name
from .backend import Backend, Selection
from .dtypes import FLOATS


class Multiplier(ABC):
    def __init__(self, backend: Backend, name: str, shape: tuple[int, ...]) -> None:
        self._backend = backend
        self.name, self.shape = name, shape

    @property
    def device(self) -> str:
        return self._backend.device

    @abstractmethod
    def _segments(self) -> Sequence[Selection]:
        """The matrices to multiply by. Raises if there are none to be had."""

    def matmul(
        self, x: Array, bias: Array = None, out: Array = None, dtype: object = None
    ) -> Array:
        """`x @ w.T + bias`, in x's own type or in float32."""
        segments, arrays = self._segments(), self._arrays_of(x)
        shape = (*x.shape[:-1], self.shape[0])
        if bias is not None:
            _check_floats("bias", bias, arrays)
            _check_shape("bias", bias, shape[-1:])
        if out is not None:
            _check_floats("out", out, arrays)
            _check_shape("out", out, shape)
        result = _result_dtype(x, out, dtype)
        if out is None:
            out = arrays.empty(shape, result)
        if math.prod(shape) == 0:
            return out
        if self.shape[1] == 0:
            zero = arrays.from_numpy(np.zeros(1, np.float32), result)
            arrays.assign(out, zero if bias is None else bias)
        else:
            self._backend.matmul(segments, arrays, x, bias, out)
        return out

    def argmax(self, x: Array) -> Array:
        """The int64 index of each token's largest logit. Ties go to the lowest."""
        segments, arrays = self._segments(), self._arrays_of(x)
        self._check_rankable(1)
        if math.prod(x.shape) == 0:
            return arrays.empty(tuple(x.shape[:-1]), "int64")
        return self._backend.argmax(segments, arrays, x).reshape(x.shape[:-1])

    def topk(self, x: Array, k: int) -> tuple[Array, Array]:
        """Each token's `k` largest logits in float32, best first, and their int64 indices."""
        segments, arrays = self._segments(), self._arrays_of(x)
        k = whole_number("k", k)
        self._check_rankable(k)
        shape = (*x.shape[:-1], k)
        if math.prod(shape) == 0:
            return arrays.empty(shape, "float32"), arrays.empty(shape, "int64")
        values, ids = self._backend.topk(segments, arrays, x, k)
        return values.reshape(shape), ids.reshape(shape)

    def _arrays_of(self, x: Array) -> Arrays:
        arrays = self._backend.arrays_for(x)
        _check_floats("x", x, arrays)
        if tuple(x.shape[-1:]) != self.shape[1:]:
            raise UsageError(
                f"x has shape {tuple(x.shape)}, but {self.name!r} has {self.shape[1]} columns"
            )
        return arrays

    def _check_rankable(self, k: int) -> None:
        if not 0 <= k <= self.shape[0] or self.shape[1] == 0:
            raise UsageError(
                f"cannot take the best {k} rows of {self.name!r}, of shape {self.shape}"
            )


def whole_number(what: str, value: object) -> int:
    try:
        return operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise UsageError(f"{what} must be an integer, not {value!r}") from None


def _check_floats(what: str, array: Array, arrays: Arrays) -> None:
    if not arrays.holds(array):
        raise UsageError(f"{what} is {describe(array)}; it must be {arrays.description}")
    if dtype_name(array.dtype) not in FLOATS:
        raise UsageError(f"{what} is {array.dtype}; it must be float16, bfloat16 or float32")


def _check_shape(what: str, array: Array, shape: tuple[int, ...]) -> None:
    if tuple(array.shape) != shape:
        raise UsageError(f"{what} has shape {tuple(array.shape)}; it must have {shape}")


def _result_dtype(x: Array, out: Array, dtype: object) -> str:
    own = dtype_name(x.dtype)
    asked = [dtype_name(d) for d in (dtype, None if out is None else out.dtype) if d is not None]
    if len(set(asked)) > 1:
        raise UsageError(f"dtype is {asked[0]}, but out is {asked[1]}")
    if asked and asked[0] not in (own, "float32"):
        raise UsageError(f"the result can be x's own type ({own}) or float32, not {asked[0]}")
    return asked[0] if asked else own
