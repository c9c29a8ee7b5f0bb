"""The self-test of the expert cache's three kernels, which only work together."""

from collections.abc import Iterator

import numpy as np

from qpack.loaders.core.offload import ENTRY_BYTES, SLOT_BYTES, STATE_BYTES
from qpack.loaders.gpu.catalog import Kernel
from qpack.loaders.gpu.launch.expert_cache import CachedTensor, Visit
from qpack.loaders.gpu.launch.routes import Routes
from qpack.loaders.gpu.runtime.device import Array2D
from .cache_policy import Policy
from .fixture import Fixture

# More slots than a warp has lanes, and experts that start in the middle of a word.
_EXPERTS = 70
_SLOTS = 35
_EXPERT_BYTES = 1002
_ROOM = 1024
_HALF_LIFE = 4
_CHOSEN = 30


def cache_kernels(fixture: Fixture, kernel: Kernel) -> Iterator[bool]:
    weights = fixture.random.integers(0, 256, (_EXPERTS + 1, _EXPERT_BYTES), np.uint8)
    sizes = (
        STATE_BYTES,
        ENTRY_BYTES * _EXPERTS,
        SLOT_BYTES * _SLOTS,
        _ROOM * _SLOTS,
        _ROOM * _CHOSEN,
    )
    state, entries, slots, pool, staging = (
        fixture.empty(1, size, "uint8").address for size in sizes
    )
    home = fixture.put(weights, "uint8").address
    tensor = CachedTensor(home, entries, slots, pool, staging, _EXPERT_BYTES, _ROOM, _SLOTS)
    policy = Policy(_SLOTS, _HALF_LIFE)
    hits = 0
    cached_routes: list[Routes] = []
    for _ in range(5):
        ids = fixture.random.integers(0, _EXPERTS, _CHOSEN)
        routes = Routes(fixture.put(ids, "int32"), range(_EXPERTS), _EXPERTS)
        visit = Visit(routes, [tensor], state, _HALF_LIFE, False)
        visit.around(
            fixture.stream,
            fixture.empty(1, visit.scratch_bytes, "uint8").address,
            cached_routes.append,
        )
        hits += policy.use([0], ids.tolist())
        moves = fixture.get(Array2D.dense(cached_routes[-1].moves, "int64", 1, _EXPERTS))[0]
        for expert in ids[:8].tolist():
            address = tensor.home + expert * _EXPERT_BYTES + int(moves[expert])
            copy = fixture.get(Array2D.dense(address, "uint8", 1, _EXPERT_BYTES))[0]
            yield moves[expert] != 0 and np.array_equal(copy, weights[expert])
    visitor, _, own_hits, _ = fixture.get(Array2D.dense(state, "int64", 1, 4))[0]
    yield (visitor, own_hits) == (0, hits)
