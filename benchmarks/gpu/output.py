"""Print what the developers' benchmark adds to `qpack bench`, as tables."""

from qpack.cli.output.benchmark import figure, heading, show_benchmark
from qpack.cli.output.display import print_table
from qpack.format_spec.base.sizes import format_size
from qpack.loaders.gpu.runtime.device import SWITCHES
from .results import BusResult, DecodeStep, ExpertsResult, GpuResult


def show(result: GpuResult) -> None:
    show_benchmark(result)
    if result.switched_off:
        heading(f"Switched off: {', '.join(result.switched_off)}")
    for stack in result.stacks:
        _show_experts(stack)
    if result.bus:
        _show_bus(result.bus)
    if baseline := result.prompt_baseline:
        heading(
            f"A prompt of {baseline.tokens:,}: its matmuls take "
            f"{baseline.matmul_seconds * 1e3:,.1f} ms in cuBLAS fp16, and its attention "
            f"{baseline.attention_seconds * 1e3:,.1f} ms in torch"
        )
    if result.decode_step:
        _show_step(result.decode_step)
        if result.decode_step_without:
            _show_switches(result, result.decode_step)


def _show_experts(stack: ExpertsResult) -> None:
    heading(
        f"{stack.layout}, {stack.chosen} of {stack.experts} experts of {stack.rows} x {stack.cols}"
    )
    rows = [
        (
            batch if timing.correct else f"{batch} (WRONG)",
            figure(timing.microseconds, 1),
            figure(timing.gb_per_second, 0),
            f"{timing.bandwidth_share:.0%}",
            figure(timing.speedup),
        )
        for batch, timing in stack.batches.items()
    ]
    print_table(["batch", "us", "GB/s", "of copy", "x cuBLAS fp16"], rows, right=range(5), indent=2)


def _show_bus(bus: BusResult) -> None:
    heading("Experts in host memory" if bus.correct else "Experts in host memory (WRONG)")
    rows = [
        (name, figure(rate, 1), f"{share:.0%}")
        for name, rate, share in [
            ("a pinned copy", bus.pinned_copy_gb_per_second, 1),
            ("fetched by the cache", bus.fetched_gb_per_second, bus.fetched_share),
            ("read in place", bus.in_place_gb_per_second, bus.in_place_share),
        ]
    ]
    print_table(["", "GB/s", "of the copy"], rows, right=range(1, 3), indent=2)


def _show_step(step: DecodeStep) -> None:
    heading(f"One decode step: {step.layers} fused matmuls, {format_size(step.weight_bytes)}")
    rows = [
        (
            batch,
            figure(timing.microseconds, 1),
            figure(timing.gb_per_second, 0),
            f"{timing.bandwidth_share:.0%}",
        )
        for batch, timing in step.batches.items()
    ]
    print_table(["batch", "us", "GB/s", "of copy"], rows, right=range(4), indent=2)


def _show_switches(result: GpuResult, step: DecodeStep) -> None:
    heading("How many times faster each makes whole tokens, and a step's matmuls at each batch")
    rows = []
    for switch in SWITCHES:
        token_gain = None
        if result.whole_tokens and switch in result.tokens_without:
            decoding = result.whole_tokens.decoding
            token_gain = decoding[min(decoding)].tokens_per_second / result.tokens_without[switch]
        slower = result.decode_step_without.get(switch)
        step_gains = [
            slower.batches[batch].microseconds / timing.microseconds if slower else None
            for batch, timing in step.batches.items()
        ]
        rows.append((switch, figure(token_gain), *map(figure, step_gains)))
    header = ["", "tokens", *map(str, step.batches)]
    print_table(header, rows, right=range(1, len(header)), indent=2)
