"""`qpack serve` with vLLM."""

import os
from typing import Any

from qpack.cli.output.display import tell
from qpack.format_spec.base.errors import UsageError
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
from qpack.loaders.vllm.requirements import require_suitable_gpu, require_vllm, runs_on_cpu
from .settings import Settings

# On a CPU, vLLM's KV cache would otherwise take most of the machine's memory.
_CPU_CACHE_BYTES = 4 << 30
_BYTES_READ_IN_SECONDS = 2 << 30
_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def serve_on_vllm(settings: Settings) -> None:
    model = settings.model
    device = settings.device
    others = settings.others
    chat_template = settings.chat_template
    in_vllms_names = {
        "host": settings.host,
        "port": settings.port,
        "max_model_len": settings.context,
        "max_num_seqs": settings.parallel,
        "dtype": settings.dtype,
        "tensor_parallel_size": settings.tensor_parallel_size,
        "tokenizer": settings.tokenizer,
    }
    passed_on = {name: value for name, value in in_vllms_names.items() if value is not None}
    _refuse_builtin_options(settings)
    # vLLM takes many seconds to import, so run every check that does not need it first.
    flags = read_flags(others) | passed_on | {"chat_template": chat_template}
    check_options(flags)
    if HubName.parse(model):
        _check_machine(settings)
    path, source = locate(model, settings.source)
    with unchanged(path, source) as fingerprint:
        header = Header.read(path, source)
        check_file(header, flags)
        if sum(tensor.nbytes for tensor in header.tensors.values()) <= _BYTES_READ_IN_SECONDS:
            _check_checksums(path, source)
    _check_machine(settings)
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    on_cpu = runs_on_cpu(device)
    tell(f"engine  vLLM, on the {'CPU' if on_cpu else 'GPU'}")

    words = [f"--{name}={value}" for name, value in passed_on.items()]
    if gpu_index := device.partition(":")[2]:
        words.append(f"--device-ids={gpu_index}")
    command, args = _parse([path, f"--quantization={NAME}", *words, *others], on_cpu)
    args.served_model_name = args.served_model_name or model_names(model, path)
    for_load = {
        "source": source,
        "threads": settings.threads,
        "activations": settings.activations,
        "gpu_memory": settings.gpu_memory,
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


def _refuse_builtin_options(settings: Settings) -> None:
    if settings.draft not in ("auto", "none"):
        _refuse(f"--draft {settings.draft}", "its --speculative-config for n-grams")
    if settings.lora is not None:
        _refuse("--lora", "its --enable-lora and --lora-modules")
    if settings.cache_memory is not None:
        _refuse("--cache-memory", "its --kv-cache-memory-bytes")


def _refuse(option: str, instead: str) -> None:
    raise UsageError(f"vLLM cannot honour {option}; use {instead}, or --engine builtin")


def _check_machine(settings: Settings) -> None:
    if settings.device != "cpu":
        require_suitable_gpu()
    feature = "qpack serve --engine vllm"
    if settings.vllm_option:
        feature = f"{settings.vllm_option} is no option of the built-in server, so it"
    require_vllm(feature)


def _check_checksums(path: str, source: str | None) -> None:
    """Verify a small model before vLLM starts. A large one is verified as the ranks load it."""
    with Store(path, source) as store:
        store.open_sources()
        parts = map(Part.of, store.tensors.values())
        checks = [check for part in parts for check in chunk_checks(store, part)]
        with store.loading():
            for _ in in_order([*store.surrounding_checks(), *checks]):
                pass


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
    # Usage then has the cached tokens, as the built-in server's does.
    options.set_defaults(enable_prompt_tokens_details=True)
    args = parser.parse_args(["serve", *words])
    check_options(vars(args))
    configure_logging_from_args(args)
    return command, args


def _is_one_machine(args: Any) -> bool:
    """Whether vLLM's processes are all local, so their unauthenticated ports can use loopback."""
    uses_ray = "ray" in (args.distributed_executor_backend, args.data_parallel_backend)
    has_peers = args.data_parallel_address or args.kv_transfer_config
    return args.nnodes == 1 and not (uses_ray or has_peers)
