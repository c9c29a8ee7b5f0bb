"""What other libraries take for the same work: cuBLAS in fp16, and torch's int4 and attention."""

from collections.abc import Iterable

from qpack.bench.gpu.contenders import Contender, LauncherContender, StagedMatrix
from qpack.bench.gpu.rig import Rig
from qpack.bench.random_model import HEAD_SIZE, ModelSizes
from qpack.bench.results import MatrixResult
from qpack.format_spec.layouts.targets import OLDEST_ARCH
from qpack.loaders.gpu.catalog import dequantize_kernel
from qpack.loaders.gpu.launch.dequantize import dequantize
from qpack.loaders.gpu.launch.matrix import Matrix
from qpack.loaders.gpu.runtime.device import Array2D
from . import torch_int4
from .results import PromptBaseline


def with_cublas(staged: StagedMatrix) -> dict[str, Contender]:
    rig = staged.rig
    shape = staged.shape
    dense = rig.table(shape.rows, shape.cols)
    rig.tests.require(dequantize_kernel(shape.raw_layout.name, dense.dtype))
    dequantize(rig.stream, Matrix.at(staged.raw, shape.raw_layout, shape.rows, shape.cols), dense)
    nbytes = dense.end - dense.address
    addresses = rig.copies(dense.address, nbytes, rig.copies_to_rotate(nbytes))
    copies = [Array2D.dense(address, "float16", shape.rows, shape.cols) for address in addresses]
    # Planning for a V100 makes dense weights use cuBLAS, not a qpack kernel.
    cublas = LauncherContender(rig, copies, nbytes, staged.truth, arch=OLDEST_ARCH)
    return {**staged.contenders(), "cublas_fp16": cublas}


def with_cublas_and_int4(staged: StagedMatrix) -> dict[str, Contender]:
    int4 = torch_int4.TorchInt4(staged.rig, staged.shape.rows, staged.shape.cols)
    return {**with_cublas(staged), "torch_int4": int4}


def prompt_baseline(
    rig: Rig, sizes: ModelSizes, matrices: Iterable[MatrixResult], tokens: int
) -> PromptBaseline:
    """For a Llama of these sizes, whose `matrices` were timed at a batch of `tokens`."""
    import torch

    # The output layer multiplies only a prompt's last token.
    microseconds = sum(
        matrix.count * matrix.batches[tokens].timings["cublas_fp16"].microseconds
        for matrix in matrices
        if matrix.rows != sizes.embedding_rows
    )

    def random_heads(width: int) -> torch.Tensor:
        shape = (1, width // HEAD_SIZE, tokens, HEAD_SIZE)
        return torch.randn(shape, dtype=torch.float16, device=rig.device.label)

    with torch_int4.on_stream(rig):
        queries = random_heads(sizes.query_width or sizes.width)
        keys = random_heads(sizes.key_width)
        values = random_heads(sizes.key_width)

    def attend() -> None:
        with torch_int4.on_stream(rig):
            torch.nn.functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=True, enable_gqa=True
            )

    return PromptBaseline(tokens, microseconds / 1e6, sizes.layers * rig.seconds_for_each([attend]))
