"""Each of the checks of `make counts` can fail."""

import pytest

from qpack.format_spec.layouts.shipped import LAYOUTS
from qpack.loaders.gpu import engines
from qpack.loaders.gpu.launch import shapes
from qpack.loaders.gpu.matmul import autotuning
from tools.counts import kernels, launches, memory, occupancy, sass
from tools.counts.__main__ import failures

WITHIN = {
    "launches_per_layer": 10,
    "matmul_launches_per_layer": 4,
    "launches_per_routed_layer": 10,
    "launches_per_token": {"Qwen3-30B-A3B": 450},
    "mmas_per_tile": {"RTX 3090": 44},
    "bus_traffic": {"decoding": 1.049},
    "busy_multiprocessors": {"H100": 0.85},
    "activation_traffic": 1.0,
    "bytes_in_flight": {"Q4_K": 32768},
    "bank_conflicts": 0,
    "resident_warps": {"H100": 8},
    "useful_columns": {"H100": 0.4},
    "attention_traffic": 1.05,
    "prefill_kv_reads": 32,
    "state_traffic": 1.1,
    "attention_blocks": {"H100": 132},
}


@pytest.mark.parametrize(
    "arch, old, new, failure",
    [
        (90, "__launch_bounds__(512, 1)", "__launch_bounds__(1024, 2)", "local memory"),
        (90, "sum[i] = fmaf(part[i],", "sum[i] = fmaf(__expf(part[i]),", "over the budget"),
        (90, "copy_async<16>(stage", "copy_async<8>(stage", "16 bytes wide"),
        (
            75,
            "if (HALVES > 1) fetch",
            "if (HALVES > 1) engine.multiply(ring[i], first, 0), fetch",
            "waits for",
        ),
        (75, "ld.global.nc.L1::no_allocate.v4", "ld.global.nc.v4", "16 bytes wide"),
    ],
)
def test_a_worse_kernel_is_caught(arch, old, new, failure):
    kernel = kernels.default_kernel("q4_k/mma16", 8, arch)
    assert old in kernel.source and kernels.count(kernel, arch).failures == []
    assert failure in str(kernels.count(kernel, arch, kernel.source.replace(old, new)).failures)


def test_a_wait_for_everything_leaves_nothing_in_flight():
    kernel = kernels.default_kernel("q4_k/mma16", 8, 90)
    for allowed in (0, 1):
        source = kernel.source.replace("copies_but<AHEAD - 1>();", f"copies_but<{allowed}>();")
        assert sass.copies_left_in_flight(kernels.count(kernel, 90, source).loop) == allowed


def test_activations_that_are_not_staged_are_read_for_every_tile_row(monkeypatch):
    monkeypatch.setattr(memory, "pipeline_groups", lambda *_: [[engines.RING]])
    assert memory.traffic("q4_k/mma16", 16)[0] == pytest.approx(16 * 256 * 2 / 2304)


def test_shapes_chosen_by_cost_alone_leave_a_geforce_with_few_warps(monkeypatch):
    assert occupancy.resident_warps("RTX 4090") >= 8
    monkeypatch.setattr(autotuning, "_LEAST_RESIDENT_WARPS", 0)
    assert occupancy.resident_warps("RTX 4090") < 8


def test_what_is_not_fused_shows_as_launches():
    assert launches.per_layer() == (7, 4)
    assert launches.per_layer(frozenset({"mixed_types", "norm"})) == (10, 5)
    assert launches.per_routed_layer(frozenset({"router"})) > launches.per_routed_layer() == 9


def test_without_slices_of_columns_small_matrices_leave_multiprocessors_idle(monkeypatch):
    assert occupancy.busy_multiprocessors("RTX 5090") >= 0.85
    monkeypatch.setattr(shapes, "_MOST_SLICES", 1)
    assert occupancy.busy_multiprocessors("RTX 5090") < 0.8


def test_a_routed_kernel_s_main_loop_is_its_dense_twin_s():
    routed = occupancy.routed_kernels("H100")[0]
    dense = kernels.default_kernel(routed.layouts[0].name, routed.tokens, 90)
    own, other = (kernels.count(kernel, 90) for kernel in (routed, dense))
    assert own.mmas == other.mmas and len(own.loop) == pytest.approx(len(other.loop), rel=0.1)


@pytest.mark.parametrize("key", WITHIN)
def test_each_budget_is_held(key):
    limit, step = (
        WITHIN[key],
        0.01 if key in ("launches_per_token", "mmas_per_tile", "bus_traffic") else -0.01,
    )
    past = (
        {name: n + step for name, n in limit.items()} if isinstance(limit, dict) else limit + 0.01
    )
    assert [len(list(failures(WITHIN | extra, []))) for extra in ({}, {key: past})] == [0, 1]


@pytest.mark.parametrize("name", [name for name, one in LAYOUTS.items() if one.variant == "mma16"])
def test_a_decode_batch_s_budget_is_within_what_an_h100_issues(name):
    tile, budgets = LAYOUTS[name].contract, kernels.BUDGETS["instructions_per_weight"][name]
    assert list(map(int, budgets)) == list(engines.TENSOR_CORE.passes)
    assert budgets["8"] <= 10 * tile.tile_bytes / (tile.rows * tile.cols)
