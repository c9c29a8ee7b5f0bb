"""Record what a GPU answers for lop3, prmt and mma, for the interpreter to match.

    python -m tools.instruction_answers fixtures/hardware

Needs sm_80 or later. A record holds its own inputs, so it outlasts a change to `questions`.
"""

import argparse
import re
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from qpack.format_spec.layouts.targets import BFLOAT16_ARCH
from qpack.loaders.gpu.catalog import WARP, Kernel
from qpack.loaders.gpu.runtime.device import Device, Stream
from testing.gpus import real_gpu

_THREADS = 8 * WARP
_MMA = """asm("mma.sync.aligned.m16n8k16.row.col.f32.HALF.HALF.f32 "
    "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%11,%12,%13};"
    : "=f"(sum[0]), "=f"(sum[1]), "=f"(sum[2]), "=f"(sum[3])
    : "r"(in[0]), "r"(in[1]), "r"(in[2]), "r"(in[3]), "r"(in[4]), "r"(in[5]),
      "f"(start[0]), "f"(start[1]), "f"(start[2]), "f"(start[3]));"""
_STATEMENTS = {
    "lop3": "".join(
        f'asm("lop3.b32 %0, %1, %2, %3, {table};" : "=r"(out[{i}])'
        ' : "r"(in[0]), "r"(in[1]), "r"(in[2]));'
        for i, table in enumerate([0xEA, 0xCA, 0x96, 0x1B])
    ),
    "prmt": """for (int i = 0; i < 4; i++) asm("prmt.b32 %0, %1, %2, %3;"
        : "=r"(out[i]) : "r"(in[0]), "r"(in[1]), "r"(in[2 + i]));""",
    "mma_f16": _MMA.replace("HALF", "f16"),
    "mma_bf16": _MMA.replace("HALF", "bf16"),
}


def kernel_for(instruction: str) -> Kernel:
    """A thread takes ten words, which for mma are its parts of A, B and C, and gives four."""
    entry = f"""extern "C" __global__ void {instruction}(const u32* inputs, u32* outputs) {{
      const u32* in = inputs + 10 * threadIdx.x;
      u32* out = outputs + 4 * threadIdx.x;
      [[maybe_unused]] const float* start = reinterpret_cast<const float*>(in + 6);
      [[maybe_unused]] float* sum = reinterpret_cast<float*>(out);
      {_STATEMENTS[instruction]}
    }}"""
    return Kernel(instruction, (), entry, oldest_arch=BFLOAT16_ARCH)


def questions() -> dict[str, NDArray[np.uint32]]:
    """Inputs by "instruction case". Only the sums of a case named "rounded" can be inexact."""
    random = np.random.default_rng(0)

    def whole(count: int, dtype: DTypeLike) -> NDArray[np.generic]:
        return random.integers(-8, 9, (_THREADS, count)).astype(dtype)

    def subnormal(count: int) -> NDArray[np.float16]:
        return random.integers(0, 256, (_THREADS, count), np.uint16).view(np.float16)

    def words(*fragments: NDArray[np.generic]) -> NDArray[np.uint32]:
        return np.hstack([fragment.view(np.uint32) for fragment in fragments])

    bits = random.integers(0, 1 << 32, (_THREADS, 10), np.uint32)
    zero = np.zeros((_THREADS, 4), np.float32)
    start = whole(4, np.float32)
    activations = random.standard_normal((_THREADS, 4)).astype(np.float16)
    bf16 = ml_dtypes.bfloat16
    return {
        "lop3 random": bits,
        "prmt random": bits,
        "mma_f16 whole": words(whole(8, np.float16), whole(4, np.float16), start),
        "mma_bf16 whole": words(whole(8, bf16), whole(4, bf16), start),
        "mma_f16 subnormal_codes": words(subnormal(8), whole(4, np.float16), zero),
        "mma_f16 all_subnormal": words(subnormal(8), subnormal(4), zero),
        "mma_f16 rounded": words(subnormal(8), activations, zero),
    }


def answer(device: Device, name: str, inputs: NDArray[np.uint32]) -> NDArray[np.uint32]:
    nbytes = len(inputs) * 4 * inputs.itemsize
    with device.active(), device.new_stream() as stream:
        given = device.allocate(inputs.nbytes, name)
        found = device.allocate(nbytes, name)
        device.upload(stream, given.address, inputs.view(np.uint8).ravel())
        addresses = np.uint64(given.address), np.uint64(found.address)
        kernel = kernel_for(name.split()[0])
        Stream(device, stream).launch(kernel, (1, 1, 1), (len(inputs), 1, 1), *addresses)
        return device.download(stream, found.address, nbytes).view(np.uint32).reshape(-1, 4)


def record(device: Device, folder: Path) -> Path:
    """For each case, a row for each thread: its ten inputs, and then its four outputs."""
    cases = {name: np.hstack([q, answer(device, name, q)]) for name, q in questions().items()}
    path = folder / (re.sub(r"\W+", "-", device.name).lower() + ".npz")
    folder.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(path, allow_pickle=False, **cases)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    device = real_gpu()
    if device is None or device.arch < BFLOAT16_ARCH:
        sys.exit(f"nothing was recorded: this needs a GPU of sm_{BFLOAT16_ARCH} or later")
    print(record(device, folder))


if __name__ == "__main__":
    main()
