"""Print a benchmark's results as tables."""

from qpack.bench.results import FileResult, MatrixResult, Result, WholeTokens
from qpack.format_spec.base.sizes import format_size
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
    if result.whole_tokens:
        _show_tokens(result.whole_tokens, "of copy" if result.gpu else "of read")
    for matrix in result.matrices:
        _show_matrix(matrix)
    if result.files:
        _show_files(result.files, "read and upload" if result.gpu else "read")
    if result.tuning_file:
        heading(f"Later loads use the launch shapes in {result.tuning_file}")
    for note in result.notes:
        heading(note)


def heading(text: str) -> None:
    say()
    say(text)


def figure(value: float | None, digits: int = 2) -> str:
    return "" if value is None else f"{value:,.{digits}f}"


def _show_tokens(tokens: WholeTokens, share: str) -> None:
    heading("Whole tokens")
    rows = [
        (
            label.format(count),
            figure(rate.tokens_per_second, 1),
            "" if rate.bandwidth_share is None else f"{rate.bandwidth_share:.0%}",
            figure(rate.llama_cpp_tokens_per_second, 1),
            figure(rate.speedup),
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


def _show_matrix(matrix: MatrixResult) -> None:
    heading(f"{matrix.layout}, {matrix.rows} x {matrix.cols}, {format_size(matrix.nbytes)}")
    rows = [
        (
            batch,
            name if timing.correct else f"{name} (WRONG)",
            figure(timing.microseconds, 1),
            figure(timing.gb_per_second, 0),
            f"{timing.bandwidth_share:.0%}",
            figure(found.speedups.get(name)),
            figure(found.break_even_calls if name == matrix.packing_baseline else None, 0),
        )
        for batch, found in matrix.batches.items()
        for name, timing in found.timings.items()
    ]
    header = ["batch", "kernel", "us", "GB/s", "of copy", "packed is", "break-even calls"]
    print_table(header, rows, right={0, *range(2, 7)}, indent=2)
    if matrix.pack_microseconds:
        pack = figure(matrix.pack_microseconds, 0)
        unpack = figure(matrix.unpack_microseconds, 0)
        say(f"  On the GPU, packing takes {pack} us and unpacking {unpack} us")


def _show_files(files: FileResult, plain: str) -> None:
    heading(f"Files of {files.model}, {format_size(files.nbytes)}")
    say(f"  convert {files.convert_seconds:.2f} s, unpack {files.unpack_seconds:.2f} s")
    rows = [(f"plain {plain}", "", figure(files.plain_read_seconds, 3), "", "")]
    for mode, start in files.cold_start.items():
        peak = "" if start.peak_gpu_bytes is None else format_size(start.peak_gpu_bytes)
        figures = (figure(start.seconds, 3), figure(start.ratio), peak)
        rows.append((f"load {mode}", ", ".join(start.paths), *figures))
    header = ["cold start", "paths", "seconds", "x plain", "peak GPU memory"]
    print_table(header, rows, right=range(2, 5), indent=2)
