"""`qpack doctor` on machines that lack something. The stand-in's tests have a ready one."""

import os
import shlex
import sys
import tomllib
from importlib import metadata
from types import SimpleNamespace

import pytest

from qpack import doctor
from qpack.format_spec.base.errors import DeviceError
from qpack.loaders.gpu import catalog, discovery
from qpack.loaders.gpu.runtime import install
from qpack.loaders.gpu.self_tests import results as self_test_results
from qpack.loaders.gpu.self_tests.listing import all_kernels
from qpack.loaders.vllm import requirements
from tests.support.commands import ROOT, run, run_json

H100, V100 = "NVIDIA H100 80GB HBM3, 9.0, 580.95.05", "Tesla V100-SXM2-16GB, 7.0, 580.95.05"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up what nvidia-smi lists and what is installed, and gives the findings by subject."""

    def diagnose(card, cupy=None, torch=None, status=1, device="cuda", **packages):
        tool = tmp_path / "nvidia-smi"
        tool.write_text(f"#!/bin/sh\necho '{card}'\n")
        tool.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        modules = {"cupy": None}
        if cupy:
            packages[f"cupy-cuda{cupy}x"] = "14.2.0"
            driver = SimpleNamespace(get_build_version=lambda: 1000 * cupy)
            cuda = SimpleNamespace(
                driver=driver, nvrtc=SimpleNamespace(getVersion=lambda: (cupy, 0))
            )
            modules["cupy"] = SimpleNamespace(__version__="14.2.0", cuda=cuda)
        if torch:
            packages["torch"] = "2.11.0"
            cuda = SimpleNamespace(
                is_available=lambda: torch != "cpu", get_arch_list=lambda: ["sm_75", "sm_90a"]
            )
            version = SimpleNamespace(cuda=None if torch == "cpu" else torch)
            modules["torch"] = SimpleNamespace(__version__="2.11.0", version=version, cuda=cuda)
        listed = [SimpleNamespace(name=name, version=at) for name, at in packages.items()]
        with monkeypatch.context() as patch:
            patch.setattr(metadata, "distributions", lambda: listed)
            patch.setattr(requirements, "installed_vllm", lambda: packages.get("vllm", ""))
            for name, module in modules.items():
                patch.setitem(sys.modules, name, module)
            command = ("doctor", "--device", device)
            found, text = run_json(*command, status=status), run(*command, status=status).stdout
        diagnose.device, diagnose.text = found["device"], text
        problems = {f["subject"]: f for f in found["findings"] if f["ok"] is False}
        assert found["ready"] == (not problems) and len(text.splitlines()) <= 24
        assert all(problem["fix"] in text for problem in problems.values())
        diagnose.server = next(one for one in found["findings"] if one["subject"] == "server")
        assert (diagnose.server["fix"] or "") in text
        return problems

    return diagnose


@pytest.fixture
def toolkit(monkeypatch):
    monkeypatch.setattr(doctor, "require_compiler", lambda: None)
    monkeypatch.setattr(doctor, "library", lambda name: None)


@pytest.fixture
def working(toolkit, interpreter, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(self_test_results, "find_fault", lambda device, kernel: None)
    return interpreter


def test_with_no_gpu(machine):
    assert list(machine("NVIDIA-SMI has failed")) == ["GPU", "driver", "CuPy"]


def test_with_no_gpu_auto_judges_the_cpu(machine):
    assert not machine("NVIDIA-SMI has failed", torch="cpu", status=0, device="auto")
    assert machine.device == "cpu" and "READY on the CPU" in machine.text
    assert not any(advice in machine.text for advice in ("NOT READY", "reboot", "cupy"))


def test_a_gpu_that_auto_would_not_take_only_gets_advice(machine):
    assert not machine(H100, status=0, device="auto")
    assert machine.device == "cpu" and f"pip install {install.PACKAGES[13]}" in machine.text


@pytest.mark.parametrize("torch", [None, "12.8", "cpu"])
def test_auto_judges_a_gpu_that_it_would_take_whatever_the_torch(machine, working, torch):
    working()
    assert not machine(H100, 13, torch, status=0, device="auto")
    assert machine.device == "cuda"


def test_naming_a_gpu_asks_for_it(no_gpu):
    assert run_json("doctor", "--gpu", 0, status=1)["device"] == "cuda"
    assert "--device cpu" in run("doctor", "--gpu", 0, "--device", "cpu", status=2).stderr


@pytest.mark.parametrize(
    "card, packages, cuda",
    [
        (H100, {}, 13),
        (V100, {}, 12),
        (H100.replace("580", "570"), {}, 12),
        (H100, {"nvidia-cuda-runtime-cu12": "12.8.90"}, 12),
        (V100, {"nvidia-cuda-runtime": "13.0.96"}, 12),
    ],
)
def test_a_missing_cupy_gets_the_cuda_that_suits(machine, card, packages, cuda):
    (problem,) = machine(card, **packages).values()
    assert problem["fix"] == f"pip install {install.PACKAGES[cuda]}"


@pytest.mark.parametrize("cuda", [12, 13])
def test_the_advice_installs_what_the_extra_does(cuda):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert shlex.split(install.PACKAGES[cuda]) == project["optional-dependencies"][f"cuda{cuda}"]


@pytest.mark.parametrize("card, packages", [(V100, {}), (H100, {"cupy-cuda12x": "14.2.0"})])
def test_the_wrong_cupy_is_removed_first(machine, card, packages):
    fix = machine(card, 13, **packages)["CuPy"]["fix"]
    assert fix.startswith("pip uninstall -y cupy-cuda13x cupy-cuda12x && pip install 'cupy-cuda12x")


def test_an_old_driver_and_an_old_gpu(machine):
    problems = machine("NVIDIA GeForce GTX 1080, 6.1, 470.82")
    assert "sm_70" in problems["GPU"]["found"] and "too old" in problems["driver"]["found"]


def test_cupy_without_its_toolkit(machine, monkeypatch):
    def refuse():
        raise DeviceError("CuPy cannot find NVRTC; run this")

    monkeypatch.setattr(doctor, "require_compiler", refuse)
    (problem,) = machine(H100, 13).values()
    assert problem["found"] == "CuPy cannot find NVRTC" and "[ctk]" in problem["fix"]


def test_a_hidden_gpu(machine, toolkit, monkeypatch):
    def refuse(index):
        raise DeviceError("CuPy found no CUDA GPU")

    monkeypatch.setattr(discovery, "open_gpu", refuse)
    assert "CUDA_VISIBLE_DEVICES" in machine(H100, 13)["GPU"]["fix"]


@pytest.mark.parametrize(
    "arch, cupy, torch, cause",
    [(90, 13, "cpu", "CPU only"), (90, 13, "12.8", "use CUDA 13"), (70, 12, "12.8", "no kernels")],
)
def test_a_torch_that_does_not_fit(machine, working, arch, cupy, torch, cause):
    working(arch)
    (problem,) = machine(H100 if arch == 90 else V100, cupy, torch).values()
    assert cause in problem["found"] and f"cupy-cuda{cupy}" in problem["fix"]


@pytest.mark.parametrize("torch", [None, "13.0"])
def test_a_ready_machine(machine, working, torch):
    gpu = working()
    assert not machine(H100, 13, torch, status=0)
    assert set(catalog.UNTYPED_KERNELS) < {k for k in all_kernels() if k.name in gpu.checked}


def test_host_memory_that_kernels_cannot_reach_is_a_problem(machine, working, monkeypatch):
    device = working().device
    map_host = device.map_host
    monkeypatch.setattr(device, "map_host", lambda memory: map_host(memory.copy()))
    assert "failed its self-test" in machine(H100, 13)["offloading"]["found"]
    device.shares_host_memory = True
    assert not machine(H100, 13, status=0)


@pytest.mark.parametrize(
    "card, vllm, found",
    [
        (H100, "0.35.0", "vLLM 0.35.0"),
        (H100, "", "built-in, since vLLM is not installed"),
        (H100, "0.36.0", "built-in, since qpack needs vLLM 0.35.0, not 0.36.0"),
        (H100, "0.35.0+cpu", "built-in, since --device cuda needs a vLLM for GPUs"),
        (H100.replace("580", "570"), "0.35.0", "built-in, since vLLM needs CUDA 13"),
        (V100, "0.35.0", "built-in, since vLLM needs a GPU of sm_75"),
    ],
)
def test_which_server_would_run(machine, card, vllm, found):
    machine(card, vllm=vllm)
    assert machine.server["ok"] and machine.server["found"].startswith(found)


def test_what_the_server_needs(machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "server" not in machine(V100)
    assert "needs uvicorn" in machine.server["found"] and "'.[server]'" in machine.server["fix"]


def test_beside_vllm_the_advice_keeps_its_torch(machine, working):
    working(90)
    assert requirements.INSTALL in machine(H100, 13, "cpu", vllm="0.35.0")["torch"]["fix"]


def test_a_failure_is_reported_until_it_passes_again(machine, working):
    gpu, kernel = working(), catalog.dequantize_kernel("q8_0/mma16", "bfloat16")
    gpu._find_fault = lambda device, asked: "it is wrong" if asked is kernel else None
    self_test_results.self_tests(gpu.device).run(kernel)
    assert machine(H100, 13)["self-tests"]["found"] == "it is wrong"
    gpu._find_fault = lambda device, asked: None
    assert not machine(H100, 13, status=0)
    assert not self_test_results.self_tests(gpu.device).has_failed(kernel)
