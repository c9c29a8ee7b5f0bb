import torch
from vllm import _cpu_ops
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.v1.worker.cpu_worker import CPUWorker

from . import operators, recurrent


class Worker(CPUWorker):
    def __init__(self, *args, **options):
        torch.ops._C.init_cpu_memory_env = lambda numa_nodes: None
        vars(_cpu_ops).update(operators.BY_NAME)
        recurrent.install()
        # It rewrites calls to CUDA kernels, of which there are none to look up.
        FixFunctionalizationPass.__call__ = lambda self, graph: None
        super().__init__(*args, **options)
