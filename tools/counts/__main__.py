"""`make counts`: print the counts, write them to counts.json, and fail past a budget."""

import json
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from qpack.format_spec.layouts.shipped import LAYOUTS
from qpack.loaders.gpu.engines import TENSOR_CORE
from . import attention, bus, kernels, launches, memory, occupancy, states
from .cards import CARDS
from .kernels import BUDGETS, Count

_PACKED = {
    layout.contract.type: name for name, layout in LAYOUTS.items() if layout.variant == "mma16"
}


def show_kernels(counts: Sequence[Count]) -> None:
    print(
        "layout           pipeline          batch  arch  per weight  budget  registers  spills"
        "  run-on"
    )
    for found in counts:
        kernel = found.kernel
        run_on = found.run_on or ""
        pipeline = f"{kernel.pipeline} routed" if kernel.routed else kernel.pipeline
        print(
            f"{kernel.layouts[0].name:<17}{pipeline:<15}"
            f"{kernel.tokens:>8}{found.arch:>6}"
            f"{found.per_weight:>12.2f}{found.budget or '':>8}{found.registers:>11}"
            f"{found.spilled_bytes:>8}{run_on:>8}".rstrip()
        )


def summarize(counts: Sequence[Count]) -> dict[str, Any]:
    dense = [count for count in counts if not count.kernel.routed]
    by_case = {
        (count.kernel.layouts[0].name, count.kernel.tokens, count.arch): count for count in dense
    }
    traffic = {
        (kind, tokens): memory.traffic(name, tokens)
        for kind, name in _PACKED.items()
        for tokens in (8, 16)
    }
    every, matmuls = launches.per_layer()
    return {
        "launches_per_layer": every,
        "matmul_launches_per_layer": matmuls,
        "launches_per_routed_layer": launches.per_routed_layer(),
        "launches_per_token": {model: launches.per_token(model) for model in launches.MODELS},
        "bytes_in_flight": {kind: memory.bytes_in_flight(name) for kind, name in _PACKED.items()},
        "activation_traffic": round(traffic["Q4_K", 16][0], 3),
        "attention_blocks": {card: attention.thread_blocks(card) for card in CARDS},
        "attention_traffic": max(map(attention.traffic, attention.HEADS)),
        "prefill_kv_reads": max(map(attention.prefill_reads, attention.HEADS)),
        "state_traffic": round(states.traffic(), 3),
        "resident_warps": {card: occupancy.resident_warps(card) for card in CARDS},
        "useful_columns": {card: round(occupancy.useful_columns(card), 3) for card in CARDS},
        "busy_multiprocessors": {
            card: round(occupancy.busy_multiprocessors(card), 3) for card in CARDS
        },
        "bus_traffic": bus.traffic(),
        "mmas_per_tile": {
            card: by_case[_PACKED["Q4_K"], 16, arch].mmas for card, (arch, _) in CARDS.items()
        },
        "bank_conflicts": sum(conflicts for _, conflicts in traffic.values()),
        "instructions_per_weight": {
            kind: {
                tokens: round(by_case[name, tokens, 90].per_weight, 3)
                for tokens in TENSOR_CORE.passes
            }
            for kind, name in _PACKED.items()
        },
    }


def failures(summary: dict[str, Any], counts: Sequence[Count]) -> Iterator[str]:
    for key in (
        "launches_per_layer",
        "matmul_launches_per_layer",
        "launches_per_routed_layer",
        "activation_traffic",
        "attention_traffic",
        "prefill_kv_reads",
        "state_traffic",
    ):
        if summary[key] > BUDGETS[key]:
            yield f"{key} is {summary[key]}, over {BUDGETS[key]}"
    for key in ("bytes_in_flight", "resident_warps", "useful_columns", "busy_multiprocessors"):
        for name, count in summary[key].items():
            if count < BUDGETS[key]:
                yield f"{key} is {count} for {name}, under {BUDGETS[key]}"
    for key in ("launches_per_token", "mmas_per_tile"):
        for name, count in summary[key].items():
            if count > BUDGETS[key][name]:
                yield f"{key} is {count} for {name}, over {BUDGETS[key][name]}"
    for name, ratio in summary["bus_traffic"].items():
        if abs(ratio - 1) > BUDGETS["bus_traffic"]:
            yield f"{name} reads {ratio:.2f} times the missed experts' bytes from host memory"
    for card, blocks in summary["attention_blocks"].items():
        if blocks < CARDS[card][1]:
            yield f"attention has {blocks} thread blocks, fewer than the {card}'s multiprocessors"
    if summary["bank_conflicts"]:
        yield f"{summary['bank_conflicts']} bank conflicts"
    for found in counts:
        yield from (f"{found.kernel.name} on sm_{found.arch}: {why}" for why in found.failures)


def main() -> int:
    with ThreadPoolExecutor(2) as pool:
        counts = list(pool.map(lambda case: kernels.count(*case), kernels.all_cases()))
    show_kernels(counts)
    summary = summarize(counts)
    Path("counts.json").write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
    for key, value in summary.items():
        print(f"{key}: {json.dumps(value)}")
    found = list(failures(summary, counts))
    for failure in found:
        print(f"error: {failure}", file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
