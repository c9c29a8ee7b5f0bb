"""`qpack serve`."""

import os
import re
from typing import Any

import click

from qpack.format_spec.base.errors import DeviceError, UsageError
from qpack.format_spec.base.workers import in_order
from qpack.format_spec.store import Store
from qpack.loaders.core.parts import Part
from qpack.loaders.cpu.loading.memory import chunk_checks
from qpack.loaders.models.header import Header
from qpack.loaders.sources import locate
from qpack.loaders.sources.names import HubName
from qpack.loaders.vllm import NAME
from qpack.loaders.vllm.entry import register
from qpack.loaders.vllm.fingerprint import FINGERPRINT, unchanged
from qpack.loaders.vllm.options import (
    LONGEST_THAT_FITS,
    check_file,
    check_options,
    model_names,
    read_flags,
)
from qpack.loaders.vllm.requirements import require_platform, require_suitable_gpu, require_vllm
from .devices import device_options
from .options import PATH, source_option
from .output.display import say, tell
from .text_options import chat_template_option

# On a CPU, vLLM's KV cache would otherwise take most of the machine's memory.
_CPU_CACHE_BYTES = 4 << 30
_BYTES_READ_IN_SECONDS = 2 << 30
_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


# No -h, since click would find one inside vLLM's -cc.cudagraph_mode.
@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("model", type=PATH)
@click.argument("others", nargs=-1, type=click.UNPROCESSED, metavar="[VLLM'S OPTIONS]")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="The port to listen on.",
)
@device_options()
@click.option(
    "--tensor-parallel-size",
    "-tp",
    type=click.IntRange(1),
    metavar="N",
    help="The number of GPUs to split each layer across.",
)
@click.option(
    "--tokenizer",
    metavar="NAME",
    help="Use the tokenizer in this folder or Hugging Face repo, not the model file's.",
)
@chat_template_option
@source_option
def serve(
    model: str,
    others: tuple[str, ...],
    device: str,
    threads: int | None,
    activations: str,
    gpu_memory: int | None,
    chat_template: str | None,
    source: str | None,
    **passed_on: object,
) -> None:
    """Run vLLM's OpenAI-compatible HTTP server on a model.

    MODEL is a GGUF or a .qpack artifact: a file, or a name on the Hugging Face Hub. Other options
    after it, such as --api-key or --max-model-len, go to vLLM; `vllm serve --help=all` lists them.
    """
    if model == "-h":
        return say(click.get_current_context().get_help())
    if model.startswith("-"):
        raise UsageError(f"MODEL must come before vLLM's options, such as {model}")
    if not (wanted := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device)):
        raise UsageError(f"--device is {device!r}; it must be auto, cpu, cuda or like cuda:1")
    # vLLM takes many seconds to import, so run every check that does not need it first.
    flags = read_flags(others) | passed_on | {"chat_template": chat_template}
    check_options(flags)
    if HubName.parse(model):
        _check_machine(device)
    path, source = locate(model, source)
    with unchanged(path, source) as fingerprint:
        header = Header.read(path, source)
        check_file(header, flags)
        if sum(tensor.nbytes for tensor in header.tensors.values()) <= _BYTES_READ_IN_SECONDS:
            _check_checksums(path, source)
    _check_machine(device)
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    on_cpu = _runs_on_cpu(device)

    words = [f"--{name}={value}" for name, value in passed_on.items() if value is not None]
    if gpu_index := wanted[1]:
        words.append(f"--device-ids={gpu_index}")
    command, args = _parse([path, f"--quantization={NAME}", *words, *others], on_cpu)
    args.served_model_name = args.served_model_name or model_names(model, path)
    for_load = {
        "source": source,
        "threads": threads,
        "activations": activations,
        "gpu_memory": gpu_memory,
    }
    args.model_loader_extra_config = (
        for_load | args.model_loader_extra_config | {FINGERPRINT: fingerprint}
    )
    if on_cpu and args.kv_cache_memory_bytes is None and args.gpu_memory_utilization is None:
        args.kv_cache_memory_bytes = _CPU_CACHE_BYTES
    if _is_one_machine(args):
        os.environ.update(_LOOPBACK | dict(os.environ))
    # VLLM_PLUGINS may leave the entry point out.
    register()
    from qpack.loaders.vllm.server import prepare_server

    prepare_server(args, header, chat_template)
    command.validate(args)
    try:
        command.cmd(args)
    except RuntimeError:
        # vLLM says only that its engine failed to start, so name the cause if it was this one.
        with unchanged(path, source, fingerprint):
            raise


def _check_machine(device: str) -> None:
    if device != "cpu":
        require_suitable_gpu()
    require_vllm("qpack serve")


def _check_checksums(path: str, source: str | None) -> None:
    """Verify a small model before vLLM starts. A large one is verified as the ranks load it."""
    with Store(path, source) as store:
        store.open_sources()
        parts = map(Part.of, store.tensors.values())
        checks = [check for part in parts for check in chunk_checks(store, part)]
        with store.loading():
            for _ in in_order([*store.surrounding_checks(), *checks]):
                pass


def _runs_on_cpu(device: str) -> bool:
    """Whether vLLM runs on the CPU. Its build decides, so a conflicting `device` is an error."""
    from vllm.platforms import current_platform

    on_cpu = bool(current_platform.is_cpu())
    if device == "cpu" and not on_cpu:
        raise DeviceError("--device cpu needs a build of vLLM for CPUs, and this one is for GPUs")
    require_platform(current_platform)
    if on_cpu and device.startswith("cuda"):
        raise DeviceError(f"--device {device} needs a vLLM for GPUs, and this one runs on the CPU")
    if device == "auto":
        tell(f"using the {'CPU' if on_cpu else 'GPU'}, which this vLLM was built for")
    return on_cpu


def _parse(words: list[str], on_cpu: bool) -> tuple[Any, Any]:
    """Parse the arguments as `vllm serve` does, with qpack's defaults."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.logger import configure_logging_from_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    cli_env_setup()
    command = ServeSubcommand()
    parser = FlexibleArgumentParser(prog="qpack")
    options = command.subparser_init(parser.add_subparsers(dest="subparser"))
    # On a CPU the time goes to qpack's matmuls, which torch.compile does not speed up.
    options.set_defaults(enforce_eager=on_cpu)
    # vLLM would refuse to start if the model's full context did not fit in its KV cache.
    options.set_defaults(max_model_len=LONGEST_THAT_FITS)
    # None stands for an option that was not given, which `prepare_server` then chooses.
    options.set_defaults(enable_auto_tool_choice=None, reasoning_parser=None)
    args = parser.parse_args(["serve", *words])
    check_options(vars(args))
    configure_logging_from_args(args)
    return command, args


def _is_one_machine(args: Any) -> bool:
    """Whether vLLM's processes are all local, so their unauthenticated ports can use loopback."""
    uses_ray = "ray" in (args.distributed_executor_backend, args.data_parallel_backend)
    has_peers = args.data_parallel_address or args.kv_transfer_config
    return args.nnodes == 1 and not (uses_ray or has_peers)
