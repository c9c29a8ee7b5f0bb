"""Check whether this machine can run qpack on its GPU and its CPU, and suggest fixes."""

import importlib
import sys
from collections.abc import Callable, Iterator

import msgspec

from .format_spec.base.errors import DeviceError, QpackError, first_and_more
from .format_spec.base.sizes import format_size
from .format_spec.layouts.shipped import LAYOUTS, RAW, find_layout
from .format_spec.layouts.targets import OLDEST_ARCH, families_of
from .loaders.core.plan import ACTIVATIONS
from .loaders.cpu.catalog import every_format
from .loaders.cpu.compiler import INSTALL_ADVICE, REINSTALL_ZIG, KernelError
from .loaders.cpu.engine import find_engine
from .loaders.cpu.threads import thread_count
from .loaders.gpu import catalog, discovery
from .loaders.gpu.offload.host_self_test import require_host_memory
from .loaders.gpu.runtime import install
from .loaders.gpu.runtime.device import Device
from .loaders.gpu.runtime.libraries import library, require_compiler
from .loaders.gpu.self_tests import listing
from .loaders.gpu.self_tests.kernels import cublas_is_right
from .loaders.gpu.self_tests.results import self_tests
from .loaders.server.requirements import INSTALL, require_server
from .loaders.vllm import requirements
from .system import SYSTEM, System
from .system.console import quoted
from .system.processor import cpu_name

_INSTALL_DRIVER = {
    System.LINUX: "sudo ubuntu-drivers install && sudo reboot  # on Ubuntu; in Docker, --gpus all",
    System.WINDOWS: "explorer https://www.nvidia.com/drivers",
    System.MACOS: "qpack doctor --device cpu  # macOS has no driver for NVIDIA's GPUs",
}[SYSTEM]
_NO_GPU = "qpack generate MODEL --device cpu -p TEXT  # or use a machine with a V100 or later"
_REPORT = "qpack doctor --all --json > doctor.json  # and report that file"
# PyPI's last torch for CUDA 12, and for V100, is 2.10.
_TORCH = {12: quoted("torch==2.10.*"), 13: quoted("torch>=2.11")}
# For Windows, PyPI has only a torch without CUDA.
_TORCH_INDEXES = {
    12: "https://download.pytorch.org/whl/cu126",
    13: "https://download.pytorch.org/whl/cu130",
}
_OLDEST_CUPY = (14, 2)
_INSTALL_COMPILER = (
    "pip install '.[compiler]'  # in a clone; or install g++ or clang++"
    if SYSTEM is System.LINUX
    else REINSTALL_ZIG
)
_INSTALL_VLLM = f"{requirements.INSTALL}  # in a clone"


class Finding(msgspec.Struct, frozen=True):
    """A check's result. `ok` is None if it was skipped or not needed. `fix` is a shell command."""

    subject: str
    ok: bool | None
    found: str
    fix: str | None = None


_NO_CARD = Finding("GPU", None, "no NVIDIA GPU was found")


class Diagnosis(msgspec.Struct, frozen=True):
    """Whether `device`, "cuda" or "cpu", is `ready`. What the other one lacks is no problem."""

    ready: bool
    findings: list[Finding]
    device: str


def diagnose(
    device: str, index: int | None, every_kernel: bool, announce: Callable[[str], None]
) -> Diagnosis:
    """`device` is "cuda", "cpu", or "auto" for the one that the other commands would take."""
    findings: list[Finding] = []
    if device != "cpu":
        findings, gpu = _check_gpu(index, every_kernel, announce)
        if device == "auto" and _would_be_taken(gpu):
            device = "cuda"
            # The commands run without torch, so only the gate for a GPU insists on one that fits.
            findings = [
                _as_advice(finding) if finding.subject == "torch" else finding
                for finding in findings
            ]
        elif device == "auto":
            device = "cpu"
            has_card = gpu is not None or bool(install.list_cards())
            findings = list(map(_as_advice, findings)) if has_card else [_NO_CARD]
    findings.append(_check_server(device))
    findings.append(_check_cpu(every_kernel, is_needed=device == "cpu"))
    return Diagnosis(all(finding.ok is not False for finding in findings), findings, device)


def _check_gpu(
    index: int | None, every_kernel: bool, announce: Callable[[str], None]
) -> tuple[list[Finding], Device | None]:
    cupy = _check_cupy()
    gpu = None
    cause = "CuPy is not ready"
    libraries = _check_libraries() if cupy.ok else Finding("NVRTC", None, "it comes with CuPy")
    if libraries.ok:
        try:
            gpu = discovery.open_gpu(index)
        except DeviceError as error:
            cause = str(error).partition(";")[0]
    hardware = list(_check_open_gpu(gpu) if gpu else _check_closed_gpu(libraries.ok, cause))
    findings = [*hardware, cupy, libraries, _check_torch(gpu)]
    if gpu and all(finding.ok for finding in hardware):
        findings.append(_check_self_tests(gpu, every_kernel, announce))
        findings.append(_check_offloading(gpu))
    else:
        findings.append(Finding("self-tests", None, "not checked"))
    return findings, gpu


def _would_be_taken(gpu: Device | None) -> bool:
    """As `--device auto` decides. It also takes a GPU whose CuPy is too old to be checked here."""
    try:
        if gpu is None:
            gpu = discovery.open_gpu(None)
        discovery.arch_to_plan_for(gpu, None)
    except DeviceError:
        return False
    return True


def _as_advice(finding: Finding) -> Finding:
    return msgspec.structs.replace(finding, ok=None) if finding.ok is False else finding


def _check_cpu(every_kernel: bool, is_needed: bool) -> Finding:
    """Compiles the commonest kernel, or all that a load may use, and runs their self-tests."""
    threads = thread_count()
    try:
        engine = find_engine()
        for activations in ACTIVATIONS if every_kernel else ["exact"]:
            engine.prepare(every_format() if every_kernel else ["q4_k/mma16"], activations)
    except KernelError as error:
        found = f"{cpu_name()}: NumPy, about a hundred times slower, since {error.cause}"
        fix = _INSTALL_COMPILER if error.fix == INSTALL_ADVICE else error.fix
        return Finding("CPU", False if is_needed else None, found, fix)
    path = f"{engine.instructions.name} kernels from {engine.compiler.name}"
    noun = "thread" if threads == 1 else "threads"
    return Finding("CPU", True, f"{cpu_name()}: {path}, {threads} {noun}")


def _check_server(device: str) -> Finding:
    """The engine that `qpack serve` would take. It does not bear on whether the device is ready."""
    obstacle = requirements.why_no_vllm(device)
    if obstacle is None:
        return Finding("server", True, f"vLLM {requirements.installed_vllm()}")
    try:
        require_server("qpack serve")
    except QpackError as error:
        return Finding("server", None, str(error).partition(";")[0], f"{INSTALL}  # in a clone")
    return Finding("server", True, f"built-in, since {obstacle}")


def _check_cupy() -> Finding:
    packages = install.installed_versions(r"cupy(-.*)?")
    found = ", ".join(f"{name} {version}" for name, version in packages.items())
    try:
        cupy = importlib.import_module("cupy")
    except ImportError:
        problem = f"{found} cannot be imported" if packages else "not installed"
    else:
        # The runtime's own version is not asked for, since that crashes a Windows with no driver.
        cuda = cupy.cuda.driver.get_build_version() // 1000
        cards = install.list_cards()
        if len(packages) > 1:
            problem = f"{found}, which overwrite each other"
        elif tuple(map(int, cupy.__version__.split(".")[:2])) < _OLDEST_CUPY:
            problem = f"{found}, which is too old"
        elif cards and cards[0].cuda_versions and cuda not in cards[0].cuda_versions:
            problem = f"{found}, but this GPU and driver do not run CUDA {cuda}"
        else:
            return Finding("CuPy", True, found)
    return Finding("CuPy", False, problem, install.install_command())


def _check_libraries() -> Finding:
    try:
        require_compiler()
        library("cublas")
    except DeviceError as error:
        return Finding("NVRTC", False, str(error).partition(";")[0], install.install_command())
    version = importlib.import_module("cupy").cuda.nvrtc.getVersion()
    return Finding("NVRTC", True, "{}.{}, with CUDA's headers and cuBLAS".format(*version))


def _check_open_gpu(gpu: Device) -> Iterator[Finding]:
    try:
        with gpu.active():
            free = format_size(gpu.free_bytes())
    except DeviceError as error:
        yield Finding("GPU", False, str(error), "nvidia-smi  # to see what holds the GPU")
    else:
        yield _check_arch(f"{gpu.label}, {gpu.name}, sm_{gpu.arch}, {free} free", gpu.arch)
    yield Finding("driver", True, gpu.versions["driver"])


def _check_closed_gpu(cupy_has_tried: bool | None, cause: str) -> Iterator[Finding]:
    """Findings from nvidia-smi, for a GPU that CuPy could not open."""
    if not (cards := install.list_cards()):
        yield Finding("GPU", False, cause if cupy_has_tried else "none was found", _NO_GPU)
        yield Finding("driver", False, "nvidia-smi is missing or lists no GPU", _INSTALL_DRIVER)
        return
    card = cards[0]
    if cupy_has_tried and card.cuda_versions:
        fix = "unset CUDA_VISIBLE_DEVICES; nvidia-smi -L  # and name one of these with --gpu"
        yield Finding("GPU", False, cause, fix)
    else:
        yield _check_arch(f"{card.name}, sm_{card.arch}", card.arch)
    if card.cuda_versions:
        yield Finding("driver", True, card.driver)
    else:
        yield Finding("driver", False, f"{card.driver}, too old for CUDA 12", _INSTALL_DRIVER)


def _check_arch(found: str, arch: int) -> Finding:
    if arch < OLDEST_ARCH:
        return Finding("GPU", False, f"{found}; the kernels need sm_{OLDEST_ARCH}", _NO_GPU)
    return Finding("GPU", True, found)


def _check_torch(gpu: Device | None) -> Finding:
    if not install.installed_versions("torch"):
        return Finding("torch", None, "not installed; only qpack.torch, qpack.hf and vLLM need it")
    cuda = install.suitable_cuda()
    fix = f"pip uninstall -y torch && pip install {_TORCH[cuda]} {install.PACKAGES[cuda]}"
    if SYSTEM is System.WINDOWS:
        fix += f" --extra-index-url {_TORCH_INDEXES[cuda]}"
    elif cuda == 13 and requirements.installed_vllm():
        # vLLM pins its own torch.
        fix = f"pip uninstall -y torch && {_INSTALL_VLLM}"
    try:
        torch = importlib.import_module("torch")
    except (ImportError, OSError) as error:
        return Finding("torch", False, f"it cannot be imported: {error}", fix)
    built_for = torch.version.cuda
    cupy = sys.modules.get("cupy")
    found = f"{torch.__version__}, for {f'CUDA {built_for}' if built_for else 'the CPU only'}"
    wanted = cupy.cuda.driver.get_build_version() // 1000 if gpu and cupy else cuda
    if built_for is None:
        return Finding("torch", False, found, fix)
    if int(built_for.partition(".")[0]) != wanted:
        return Finding("torch", False, f"{found}, but qpack would use CUDA {wanted}", fix)
    if gpu and not torch.cuda.is_available():
        return Finding("torch", False, f"{found}, but it finds no GPU", _INSTALL_DRIVER)
    if gpu and gpu.arch < min(
        int(name.split("_")[1].rstrip("af")) for name in torch.cuda.get_arch_list()
    ):
        return Finding("torch", False, f"{found}, with no kernels for sm_{gpu.arch}", fix)
    return Finding("torch", True, found)


def _check_offloading(gpu: Device) -> Finding:
    if gpu.shares_host_memory:
        return Finding("offloading", None, "not needed, since the GPU shares the host's memory")
    try:
        require_host_memory(gpu)
    except DeviceError as error:
        return Finding("offloading", False, str(error), _REPORT)
    return Finding("offloading", True, "kernels read and write pinned host memory")


def _check_self_tests(gpu: Device, every_kernel: bool, announce: Callable[[str], None]) -> Finding:
    """Self-test the kernels that a first load uses and any that failed before, or every kernel."""
    tests = self_tests(gpu)
    family = families_of(gpu.arch)[0]
    types = [layout.contract.type for layout in LAYOUTS.values() if layout.variant == RAW]
    layouts = [find_layout(name, family) or find_layout(name, RAW) for name in types]
    pairs = [listing.first_kernels(layout, gpu.arch) for layout in layouts if layout]
    first = {kernel.name for floor, decoding in pairs for kernel in (floor, decoding[0])}
    first |= {kernel.name for kernel in catalog.UNTYPED_KERNELS}
    kernels = [
        kernel
        for kernel in listing.all_kernels()
        if kernel.oldest_arch <= gpu.arch
        and (every_kernel or kernel.name in first or tests.has_failed(kernel))
    ]
    announce(f"Checking {len(kernels)} kernels; compiling each takes a second or two, once")
    try:
        faults = [fault for kernel in kernels if (fault := tests.run(kernel))]
        if not cublas_is_right(gpu):
            faults.append("cuBLAS failed its self-test")
    except DeviceError as error:
        faults = [str(error)]
    if faults:
        return Finding("self-tests", False, first_and_more(faults), _REPORT)
    return Finding("self-tests", True, f"{len(kernels)} kernels and cuBLAS are right")
