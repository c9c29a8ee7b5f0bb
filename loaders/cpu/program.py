"""Prepares the engine's operators for the CPU, as a list of launches to replay."""

import ctypes
from collections.abc import Iterable, Sequence
from ctypes import addressof
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from qpack.format_spec.base.errors import FallbackWarning, warn
from qpack.loaders.core.model import Model
from qpack.loaders.operators import samples
from qpack.loaders.operators.attention import Attend, RopeStore
from qpack.loaders.operators.backend import OperatorBackend
from qpack.loaders.operators.base import NumpyProgram, Operator, Program, unfused
from qpack.loaders.operators.batch import KvLayer
from qpack.loaders.operators.dequantize import Dequantize
from qpack.loaders.operators.elementwise import Argmax
from qpack.loaders.operators.memory import Block, HostMemory
from . import catalog, structs
from .compiler import KernelError
from .driver import Driver, address_of, function_in, run
from .engine import SelfTest, find_engine
from .file_watch import Reading
from .free_memory import require_memory
from .launches import (
    Launch,
    attention_launch,
    dequantize_launch,
    matmul_launch,
    other_launch,
    weight_of,
)
from .matrices import BoundMatrices, CpuExperts, CpuMatrices

# Attention keeps its queries on a thread's stack, which has room for heads of this size.
_LARGEST_HEAD = 1024
# Python sees Ctrl-C only between calls, so a call takes launches for about this many tokens.
_TOKEN_LAUNCHES_AT_ONCE = 2048


class _Replay:
    """Launches that one call runs. It keeps all that they point to alive."""

    def __init__(self, driver: Driver, calls: Sequence[tuple[int, Launch, Operator]]) -> None:
        self._driver = driver
        self._calls = calls
        self._launches = (structs.Launch * len(calls))(
            *(structs.Launch(kernel, addressof(launch.task)) for kernel, launch, _ in calls)
        )
        self._task = structs.Replay(addressof(self._launches), len(calls))

    def run(self) -> None:
        run(self._driver.replay, self._task)


class _CpuProgram:
    """It raises if the model of its `weights` is closed, or its file changes."""

    def __init__(self, parts: Sequence[Program], weights: Sequence[BoundMatrices]) -> None:
        self._parts = parts
        self._holds = {weight.hold for weight in weights}
        self._watches = {watch for weight in weights for watch in weight.watches}

    def run(self) -> None:
        with Reading(self._watches, [hold() for hold in self._holds]):
            for part in self._parts:
                part.run()


class _CheckedMemory(HostMemory):
    def block(self, nbytes: int, purpose: str) -> Block:
        require_memory(nbytes, purpose)
        return super().block(nbytes, purpose)


class CpuOperators(OperatorBackend):
    """The kernels for a model's operators. An operator that has none runs in NumPy.

    `caches` are the model's KV caches, for whose heads attention is compiled.
    """

    def __init__(self, model: Model, caches: Iterable[KvLayer] = ()) -> None:
        self.memory = _CheckedMemory()
        self._activations = model.report.activations or "exact"
        self._driver: Driver | None = None
        self._libraries: dict[KvLayer | None, ctypes.CDLL] = {}
        # Without kernels for its matrices, the load has already warned.
        if model.report.instruction_set is None:
            return
        try:
            self._load_kernels({_heads_of(layer) for layer in caches}, model.report.threads or 1)
        except KernelError as error:
            warn(f"all but the matmuls run in NumPy, which is slow, since {error}", FallbackWarning)

    def prepare(
        self, operators: Sequence[Operator], tokens: int, inputs: Sequence[NDArray[np.generic]] = ()
    ) -> Program:
        operators = list(unfused(operators))
        parts: list[Program] = []
        calls: list[tuple[int, Launch, Operator]] = []

        def end_replay() -> None:
            if self._driver and calls:
                parts.append(_Replay(self._driver, calls.copy()))
            calls.clear()

        for operator in operators:
            if found := self._launch(operator):
                library, launch = found
                calls.append((address_of(library, launch.kernel), launch, operator))
                if len(calls) * tokens >= _TOKEN_LAUNCHES_AT_ONCE:
                    end_replay()
            else:
                end_replay()
                parts.append(NumpyProgram([operator]))
        end_replay()
        return _CpuProgram(parts, list(filter(None, map(_bound_matrices, operators))))

    def _load_kernels(self, shapes: set[KvLayer], threads: int) -> None:
        engine = find_engine()
        self._driver = engine.driver
        self._threads = engine.driver.threads(threads)
        tests: dict[KvLayer | None, tuple[str, SelfTest]] = {None: operators_test(engine.driver)}
        for shape in shapes:
            if (size := max(shape.key_size, shape.value_size)) <= _LARGEST_HEAD:
                tests[shape] = attention_test(engine.driver, shape)
            else:
                warn(
                    f"attention runs in NumPy, since heads of {size} have no kernel",
                    FallbackWarning,
                )
        by_source = dict(tests.values())
        libraries = engine.libraries([source for source, _ in tests.values()], by_source)
        self._libraries = dict(zip(tests, libraries, strict=True))

    def _launch(self, operator: Operator) -> tuple[ctypes.CDLL, Launch] | None:
        """The operator's launch and the library of its kernel, or None if it has no kernel."""
        if self._driver is None or isinstance(operator, Argmax):
            return None
        if isinstance(operator, Dequantize):
            if operator.format is None:
                return None
            kernel = find_engine().kernel(operator.format, self._activations)
            return self._driver.library, dequantize_launch(operator, kernel, self._threads)
        if weight_of(operator) is not None:
            if (matrices := _bound_matrices(operator)) is None:
                return None
            return self._driver.library, matmul_launch(operator, matrices, self._threads)
        heads = _heads_of(operator.cache) if isinstance(operator, RopeStore | Attend) else None
        if heads not in self._libraries:
            return None
        return self._libraries[heads], _launch_without_weights(operator, self._threads)


def operators_test(driver: Driver) -> tuple[str, SelfTest]:
    """The source of the operators that every model has, and its self-test."""
    passes = partial(_agrees, driver, samples.samples_without_attention, "float32")
    return catalog.operators_source(), SelfTest("the engine's operators", passes)


def attention_test(driver: Driver, shape: KvLayer) -> tuple[str, SelfTest]:
    """The source of attention for such heads, and its self-test."""
    passes = partial(
        _agrees, driver, partial(samples.all_attention_samples, shape=shape), shape.dtype
    )
    return catalog.attention_source(shape), SelfTest("attention", passes)


def _agrees(
    driver: Driver,
    problems: samples.Samples,
    dtype: str,
    library: ctypes.CDLL,
) -> bool:
    threads = driver.threads(1)

    def run_kernels(operators: list[Operator]) -> None:
        for operator in unfused(operators):
            launch = _launch_without_weights(operator, threads)
            run(function_in(library, launch.kernel), launch.task)

    return samples.agree(problems, HostMemory(), run_kernels, dtype)


def _launch_without_weights(operator: Operator, threads: structs.Threads) -> Launch:
    if isinstance(operator, RopeStore | Attend):
        return attention_launch(operator, threads)
    return other_launch(operator, threads)


def _bound_matrices(operator: Operator) -> BoundMatrices | None:
    """The weight that the operator reads, if it reads one that has kernels."""
    if (weight := weight_of(operator)) is None:
        return None
    matrices = weight._expert_matrices if len(weight.shape) == 3 else weight._matrices
    return matrices.bound if isinstance(matrices, CpuMatrices | CpuExperts) else None


def _heads_of(layer: KvLayer) -> KvLayer:
    """The layer without what its kernels are not compiled for."""
    return replace(layer, heads=1, offset=0, window=None)
