"""The expert cache's hit rate on a model's real routing, beside that of other policies.

    python -m benchmarks.expert_cache MODEL TEXT_FILE...

The routing is recorded on the CPU, for the first tokens of each file. Every policy starts empty.
For a batch, it is cut into equal parts, which are decoded side by side.
"""

import heapq
import sys
from collections import Counter, OrderedDict
from itertools import product
from pathlib import Path

import torch

from qpack.hf import from_pretrained
from qpack.loaders.gpu.self_tests.cache_policy import HALF_LIFE_TOKENS, Policy
from qpack.loaders.hf.router import Router

SHARES = (0.12, 0.25, 0.5)
BATCHES = (1, 16)
TOKENS_OF_EACH = 800
# For each token and each layer in turn: the layer, and the experts that it chose.
Calls = list[tuple[int, list[int]]]


def record(path: str, texts: list[str]) -> tuple[Calls, int, int]:
    """The calls, and the numbers of MoE layers and of all their experts."""
    model, tokenizer = from_pretrained(path, "cpu")
    routers = [module for module in model.modules() if isinstance(module, Router)]
    chosen: list[torch.Tensor] = []
    for router in routers:
        router.register_forward_hook(
            lambda module, _, out: chosen.append(out[0 if module.gives_ids_first else 2])
        )
    calls: Calls = []
    for text in texts:
        chosen.clear()
        with torch.inference_mode():
            model.base_model(torch.tensor([tokenizer.encode(text)[:TOKENS_OF_EACH]]))
        calls += [call for token in torch.stack(chosen, 1).tolist() for call in enumerate(token)]
    return calls, len(routers), sum(router.qpack.shape[0] for router in routers)


def in_batches(calls: Calls, layers: int, batch: int) -> Calls:
    each = len(calls) // layers // batch * layers
    steps = (calls[index : each * batch : each] for index in range(each))
    return [(step[0][0], sorted({expert for _, ids in step for expert in ids})) for step in steps]


def least_recently_used(calls: Calls, slots: int) -> int:
    held = OrderedDict[tuple[int, int], None]()
    hits = 0
    for layer, ids in calls:
        hits += sum((layer, expert) in held for expert in ids)
        for expert in ids:
            held[layer, expert] = None
            held.move_to_end((layer, expert))
        while len(held) > slots:
            held.popitem(last=False)
    return hits


def best_fixed_set(calls: Calls, slots: int) -> int:
    """The experts that turn out to be used most."""
    uses = Counter((layer, expert) for layer, ids in calls for expert in ids)
    return sum(count - 1 for _, count in uses.most_common(slots))


def best_possible(calls: Calls, slots: int) -> int:
    """Belady's rule: drop the expert whose next use is furthest off."""
    keys = [(layer, expert) for layer, ids in calls for expert in ids]
    later: dict[tuple[int, int], int] = {}
    following = [0] * len(keys)
    for index in reversed(range(len(keys))):
        following[index] = later.get(keys[index], len(keys) + index)
        later[keys[index]] = index
    awaited: set[int] = set()
    furthest: list[int] = []
    hits = 0
    for index, next_use in enumerate(following):
        hits += index in awaited
        awaited.discard(index)
        awaited.add(next_use)
        heapq.heappush(furthest, -next_use)
        if len(awaited) > slots:
            awaited.remove(-heapq.heappop(furthest))
    return hits


def main(path: str, *files: str) -> None:
    recorded, layers, experts = record(path, [Path(file).read_text("utf-8") for file in files])
    others = (least_recently_used, best_fixed_set, best_possible)
    print(f"{len(recorded) // layers:,} tokens\nbatch cached  qpack    LRU  fixed   best")
    for batch, share in product(BATCHES, SHARES):
        calls = in_batches(recorded, layers, batch)
        slots = int(share * experts)
        policy = Policy(slots, HALF_LIFE_TOKENS * layers)
        uses = sum(len(ids) for _, ids in calls)
        hits = [sum(policy.use([layer], ids) for layer, ids in calls)]
        hits += [other(calls, slots) for other in others]
        print(f"{batch:>5} {share:>6.0%}", *(f"{count / uses:>6.1%}" for count in hits))


if __name__ == "__main__":
    main(*sys.argv[1:])
