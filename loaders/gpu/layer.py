"""Matrices that share an input, and the launches that multiply by them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import numpy as np

from . import fused, general
from .arguments import MAX_SEGMENTS
from .catalog import ACTIVATION_DTYPES, ENGINES, TOP_K, WARP, Engine
from .device import Queue, Table
from .fused import FusedLaunch
from .matrix import Matrix
from .shapes import LaunchShape, Problem

_MAX_THREADS = 1024


class Layer:
    def __init__(
        self,
        segments: Sequence[Matrix | Table],
        shape_for: Callable[[Problem], LaunchShape],
        engines: Mapping[str, Engine] = ENGINES,
    ) -> None:
        self._shape_for, self._engines = shape_for, engines
        *starts, self.rows = accumulate((segment.rows for segment in segments), initial=0)
        self._segments = [(at, s) for at, s in zip(starts, segments, strict=True) if s.rows]
        self._routes: dict[
            tuple[str, int, bool], tuple[list[FusedLaunch], list[tuple[int, Matrix | Table]]]
        ] = {}
        self._largest_batch = max(engine.largest_batch for engine in engines.values())

    def multiply(
        self, queue: Queue, x: Table, bias: Table | None, y: Table, scratch: Callable[[int], int]
    ) -> None:
        """`scratch` gives the address of so many bytes. It is called at most once."""
        launches, others = self._route(x, any_batch=False)
        for launch in launches:
            launch.multiply(queue, x, bias, y)
        if others:
            nbytes = max(general.scratch_bytes(segment, x) for _, segment in others)
            address = scratch(nbytes) if nbytes else 0
            for first, segment in others:
                own_bias = bias.some_cols(first, segment.rows) if bias else None
                own_y = y.some_cols(first, segment.rows)
                general.multiply(queue, segment, x, own_bias, own_y, address)

    def fused_argmax(self, queue: Queue, x: Table, ids: Table) -> bool:
        """Does nothing, and says so, if a segment has no fused kernel for x."""
        launches, others = self._route(x, any_batch=True)
        if not others:
            fused.argmax(queue, launches, x, ids)
        return not others

    def _route(
        self, x: Table, any_batch: bool
    ) -> tuple[list[FusedLaunch], list[tuple[int, Matrix | Table]]]:
        """The fused launches, and the segments that are left for the general path."""
        key = (x.dtype, min(x.rows, self._largest_batch + 1), any_batch)
        if key not in self._routes:
            problems, others = self.problems(x.dtype, x.rows, any_batch)
            launches = [FusedLaunch(p, starts, self._shape_for(p)) for starts, p in problems]
            self._routes[key] = launches, others
        return self._routes[key]

    def problems(
        self, dtype: str, batch: int, any_batch: bool = False
    ) -> tuple[list[tuple[Sequence[int], Problem]], list[tuple[int, Matrix | Table]]]:
        by_layout: dict[str, list[tuple[int, Matrix]]] = defaultdict(list)
        others: list[tuple[int, Matrix | Table]] = []
        for first, segment in self._segments:
            if (
                isinstance(segment, Matrix)
                and dtype in ACTIVATION_DTYPES
                and (any_batch or batch <= self._engines[segment.layout.family].largest_batch)
            ):
                by_layout[segment.layout.name].append((first, segment))
            else:
                others.append((first, segment))
        problems: list[tuple[Sequence[int], Problem]] = []
        for members in by_layout.values():
            engine = self._engines[members[0][1].layout.family]
            for i in range(0, len(members), MAX_SEGMENTS):
                starts, matrices = zip(*members[i : i + MAX_SEGMENTS], strict=True)
                problems.append(
                    (starts, Problem(matrices, engine, dtype, engine.tokens_for(batch)))
                )
        return problems, others


def top_k(queue: Queue, logits: Table, values: Table | None, ids: Table) -> None:
    threads = min(_MAX_THREADS, logits.cols + -logits.cols % WARP)
    queue.launch(
        TOP_K,
        (logits.rows, 1, 1),
        (threads, 1, 1),
        np.uint64(logits.address),
        np.int32(logits.cols),
        np.int32(ids.cols),
        np.uint64(values.address if values else 0),
        np.uint64(ids.address),
    )
