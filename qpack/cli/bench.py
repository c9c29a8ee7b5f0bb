"""`qpack bench`."""

import sys
from pathlib import Path
from typing import Any

import click

from qpack.bench import plot
from qpack.bench.cpu_matmul import PROMPT_TOKENS
from qpack.bench.results import (
    CpuMatmul,
    CpuResult,
    DecodeStep,
    ExpertsResult,
    FileResult,
    MatrixResult,
    Result,
    WholeTokens,
)
from qpack.bench.run import DEFAULT_BATCHES, Options, run_benchmark
from qpack.format_spec.base.sizes import format_size
from qpack.loaders.gpu.runtime.device import SWITCHES
from qpack.loaders.sources import locate
from .devices import device_options
from .failures import EXIT_NO
from .options import PATH, json_option
from .output.display import counted, print_json, print_table, say, tell

_MAX_BATCH = 1 << 16


def _parse_batches(context: click.Context, option: click.Parameter, text: str) -> list[int]:
    batch = click.IntRange(1, _MAX_BATCH)
    return sorted({batch(word, option, context) for word in text.split(",")})


@click.command()
@click.argument("file", type=PATH, required=False)
@click.option(
    "--batch",
    "batches",
    default=",".join(map(str, DEFAULT_BATCHES)),
    show_default=True,
    callback=_parse_batches,
    help="Batch sizes to time on the GPU, separated by commas.",
)
@device_options
@click.option(
    "--tune",
    is_flag=True,
    help="First autotune the GPU kernels, and save the results for later loads.",
)
@click.option(
    "--brief",
    is_flag=True,
    help="Time only memory bandwidth and a decode step's matmuls (on the CPU, each type's matmul).",
)
@click.option(
    "--llama-bench",
    type=click.Path(
        exists=True, dir_okay=False, executable=True, resolve_path=True, path_type=Path
    ),
    help="The path of llama.cpp's llama-bench, to run on the same GGUF for comparison.",
)
@click.option(
    "--without",
    type=click.Choice(SWITCHES),
    multiple=True,
    help="Switch off this GPU optimisation. Can be repeated.",
)
@click.option(
    "--each-off",
    is_flag=True,
    help="Also time with each optimisation that --without lists switched off in turn.",
)
@click.option(
    "--plot",
    "picture",
    type=PATH,
    metavar="OUT.svg",
    help="Plot the results to this .svg, .png or .pdf file.",
)
@json_option
def bench(file: str | None, picture: str | None, as_json: bool, **given: Any) -> None:
    """Benchmark tokens a second, the kernels and load times.

    FILE is a GGUF or a .qpack artifact. Without it, random weights in Llama-3-8B's shapes are used.
    Exits with 1 if a kernel's result is wrong, or if a part of the run failed.
    """
    if given["brief"] and picture:
        raise click.UsageError("a --brief run leaves nothing to --plot")
    figure = plot.new_figure(Path(picture)) if picture else None
    path = None if file is None else Path(locate(file)[0])
    result = run_benchmark(path, Options(**given), tell)
    if as_json:
        print_json(result)
    else:
        _show(result)
    if picture:
        plot.draw(figure, result, Path(picture))
    if not result.ok:
        sys.exit(EXIT_NO)


def _show(result: Result) -> None:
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
