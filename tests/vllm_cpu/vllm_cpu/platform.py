import os
import sys
from types import ModuleType

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

_START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"

# The module of vLLM's Qwen3.5 imports this for pictures, and it would import torchvision.
_pictures = ModuleType("transformers.models.qwen2_vl.image_processing_qwen2_vl")
_pictures.smart_resize = None
sys.modules[_pictures.__name__] = _pictures


class Platform(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def get_cpu_architecture(cls):
        """On an x86, vLLM would ask for Triton."""
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls):
        """The wheel's kernels are for CUDA."""

    @classmethod
    def check_and_update_config(cls, vllm_config):
        compilation = vllm_config.compilation_config
        mode, start = compilation.mode, os.environ.get(_START_METHOD, "spawn")
        super().check_and_update_config(vllm_config)
        os.environ[_START_METHOD] = start
        # vLLM gives CPUs a simpler compiler than the piecewise one of GPUs, which is to be tested.
        compilation.mode, compilation.custom_ops, compilation.compile_sizes = mode, ["none"], []
        # These passes make calls to CUDA kernels.
        compilation.pass_config.fuse_norm_quant = compilation.pass_config.fuse_act_quant = False
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.parallel_config.worker_cls = "vllm_cpu.worker.Worker"
