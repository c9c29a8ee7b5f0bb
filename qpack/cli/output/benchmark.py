"""Print a benchmark's results as tables."""

from qpack.bench.cpu_matmul import PROMPT_TOKENS
from qpack.bench.results import (
    BusResult,
    CpuMatmul,
    CpuResult,
    DecodeStep,
    ExpertsResult,
    FileResult,
    MatrixResult,
    Result,
    WholeTokens,
)
from qpack.format_spec.base.sizes import format_size
from qpack.loaders.gpu.runtime.device import SWITCHES
from .display import counted, print_table, say


def show_benchmark(result: Result) -> None:
    say(result.model)
    if card := result.gpu:
        say(
            f"{card.name} ({card.arch}) copies {card.copy_gb_per_second:,.0f} GB/s, read plus write"
        )
        say(
            f"  memcpy {card.memcpy_gb_per_second:,.0f}, a copy kernel "
            f"{card.kernel_copy_gb_per_second:,.0f}, rated {card.rated_gb_per_second:,.0f}"
        )
    if cpu := result.processor:
        say(f"{cpu.name} reads {cpu.read_gb_per_second:,.1f} GB/s")
        threads = counted(cpu.threads, "thread")
        say(f"  {cpu.instruction_set}, {threads}, {cpu.activations} activations")
    if result.switched_off:
        say(f"Switched off: {', '.join(result.switched_off)}")
    if result.whole_tokens:
        _show_tokens(result.whole_tokens, "of copy" if result.gpu else "of read")
    if result.cpu_matmuls:
        _show_cpu_matmuls(result.cpu_matmuls)
    if result.decode_step and result.decode_step_without:
        _show_switches(result, result.decode_step)
    for matrix in result.matrices:
        _show_matrix(matrix)
    for stack in result.stacks:
        _show_experts(stack)
    if result.bus:
        _show_bus(result.bus)
    if result.cpu:
        _show_cpu(result.cpu)
    if result.files:
        _show_files(result.files, "read and upload" if result.gpu else "read")
    if found := result.generation:
        _heading(
            f"Generation: {found.qpack.tokens_per_second:,.1f} tokens a second, "
            f"{found.speedup:.2f} x the same model in fp16"
        )
    if result.decode_step:
        _show_step(result.decode_step)
    if result.tuning_file:
        _heading(f"Later loads use the launch shapes in {result.tuning_file}")
    for note in result.notes:
        _heading(note)


def _heading(text: str) -> None:
    say()
    say(text)


def _figure(value: float | None, digits: int = 2) -> str:
    return "" if value is None else f"{value:,.{digits}f}"


def _show_tokens(tokens: WholeTokens, share: str) -> None:
    _heading("Whole tokens")
    rows = [
        (
            label.format(count),
            _figure(rate.tokens_per_second, 1),
            "" if rate.bandwidth_share is None else f"{rate.bandwidth_share:.0%}",
            _figure(rate.llama_cpp_tokens_per_second, 1),
            _figure(rate.speedup),
        )
        for label, rates in [
            ("at position {:,}", tokens.decoding),
            ("a prompt of {:,}", tokens.prompts),
        ]
        for count, rate in rates.items()
    ]
    peer = (
        [f"llama.cpp ({tokens.llama_cpp_backends})", "qpack is"]
        if tokens.llama_cpp_backends
        else ["", ""]
    )
    print_table(["", "tokens/s", share, *peer], rows, right=range(1, 5), indent=2)
    if tokens.host_bytes:
        hits = "" if tokens.hit_rate is None else f", {tokens.hit_rate:.0%} hit rate"
        other = f"; llama.cpp has {tokens.llama_cpp_options}" if tokens.llama_cpp_options else ""
        say(f"  {format_size(tokens.host_bytes)} in host memory{hits}{other}")


def _show_switches(result: Result, step: DecodeStep) -> None:
    _heading("How many times faster each makes whole tokens, and a step's matmuls at each batch")
    tokens, rows = result.whole_tokens, []
    for name in SWITCHES:
        slower = result.decode_step_without.get(name)
        fastest = next(iter(tokens.decoding.values())).tokens_per_second if tokens else 0
        whole = fastest / tokens.without[name] if tokens else None
        gains = [
            slower.batches[m].microseconds / t.microseconds if slower else None
            for m, t in step.batches.items()
        ]
        rows.append((name, *map(_figure, (whole, *gains))))
    header = ["", "tokens", *map(str, step.batches)]
    print_table(header, rows, right=range(1, len(header)), indent=2)


def _show_matrix(matrix: MatrixResult) -> None:
    _heading(f"{matrix.layout}, {matrix.rows} x {matrix.cols}, {format_size(matrix.nbytes)}")
    rows = [
        (
            batch,
            name if timing.correct else f"{name} (WRONG)",
            _figure(timing.microseconds, 1),
            _figure(timing.gb_per_second, 0),
            f"{timing.bandwidth_share:.0%}",
            _figure(found.speedups.get(name)),
            _figure(found.break_even_calls if name == matrix.packing_baseline else None, 0),
        )
        for batch, found in matrix.batches.items()
        for name, timing in found.timings.items()
    ]
    header = ["batch", "kernel", "us", "GB/s", "of copy", "packed is", "break-even calls"]
    print_table(header, rows, right={0, *range(2, 7)}, indent=2)
    if matrix.pack_microseconds:
        pack, unpack = _figure(matrix.pack_microseconds, 0), _figure(matrix.unpack_microseconds, 0)
        say(f"  On the GPU, packing takes {pack} us and unpacking {unpack} us")


def _show_experts(stack: ExpertsResult) -> None:
    _heading(
        f"{stack.layout}, {stack.chosen} of {stack.experts} experts of {stack.rows} x {stack.cols}"
    )
    rows = [
        (
            batch if timing.correct else f"{batch} (WRONG)",
            _figure(timing.microseconds, 1),
            _figure(timing.gb_per_second, 0),
            f"{timing.bandwidth_share:.0%}",
            _figure(timing.speedup),
        )
        for batch, timing in stack.batches.items()
    ]
    print_table(["batch", "us", "GB/s", "of copy", "x cuBLAS fp16"], rows, right=range(5), indent=2)


def _show_bus(bus: BusResult) -> None:
    _heading(f"Experts in host memory{' (WRONG)' * (not bus.correct)}")
    rows = [
        (name, _figure(rate, 1), f"{share:.0%}")
        for name, rate, share in [
            ("a pinned copy", bus.pinned_copy_gb_per_second, 1),
            ("fetched by the cache", bus.fetched_gb_per_second, bus.fetched_share),
            ("read in place", bus.in_place_gb_per_second, bus.in_place_share),
        ]
    ]
    print_table(["", "GB/s", "of the copy"], rows, right=range(1, 3), indent=2)


def _show_cpu_matmuls(matmuls: list[CpuMatmul]) -> None:
    _heading(f"Matmuls: one token, and a prompt of {PROMPT_TOKENS}")
    rows = [
        (
            one.layout if one.correct else f"{one.layout} (WRONG)",
            _figure(one.gb_per_second, 1),
            f"{one.read_share:.0%}",
            _figure(one.prompt_gflops, 0),
        )
        for one in matmuls
    ]
    print_table(["layout", "GB/s", "of read", "prompt GFLOP/s"], rows, right=range(1, 4), indent=2)


def _show_cpu(results: list[CpuResult]) -> None:
    _heading("One CPU core, in GB of raw blocks a second")
    rates = [
        (
            c.layout,
            *map(_figure, (c.pack_gb_per_second, c.unpack_gb_per_second, c.decode_gb_per_second)),
        )
        for c in results
    ]
    print_table(["layout", "pack", "unpack", "decode"], rates, right=range(1, 4), indent=2)


def _show_files(files: FileResult, plain: str) -> None:
    _heading(f"Files of {files.model}, {format_size(files.nbytes)}")
    say(f"  convert {files.convert_seconds:.2f} s, unpack {files.unpack_seconds:.2f} s")
    rows = [(f"plain {plain}", "", _figure(files.plain_read_seconds, 3), "", "")]
    for mode, start in files.cold_start.items():
        peak = "" if start.peak_gpu_bytes is None else format_size(start.peak_gpu_bytes)
        figures = (_figure(start.seconds, 3), _figure(start.ratio), peak)
        rows.append((f"load {mode}", ", ".join(start.paths), *figures))
    header = ["cold start", "paths", "seconds", "x plain", "peak GPU memory"]
    print_table(header, rows, right=range(2, 5), indent=2)


def _show_step(step: DecodeStep) -> None:
    _heading(f"One decode step: {step.layers} fused matmuls, {format_size(step.weight_bytes)}")
    rows = [
        (batch, _figure(t.microseconds, 1), _figure(t.gb_per_second, 0), f"{t.bandwidth_share:.0%}")
        for batch, t in step.batches.items()
    ]
    print_table(["batch", "us", "GB/s", "of copy"], rows, right=range(4), indent=2)
