"""Convert the tiny fixture model, load it, and multiply by one of its weights."""

import importlib
import tempfile
from pathlib import Path

import gguf
import numpy as np

import qpack
from qpack.cli import main as command_line

MODEL = Path(__file__).parents[1] / "fixtures" / "tiny-llama-Q4_K_M.gguf"
TENSOR = "blk.0.ffn_up.weight"
TOLERANCE = 1e-4


def find_device() -> str:
    try:
        qpack.convert(MODEL, arch="native", dry_run=True)
    except qpack.QpackError as error:
        print(f"This demo will use the CPU: {error}\n")
        return "cpu"
    return "cuda"


def main() -> None:
    device = find_device()
    tensor = next(t for t in gguf.GGUFReader(MODEL).tensors if t.name == TENSOR)
    values = gguf.dequantize(tensor.data, tensor.tensor_type).astype(np.float64)
    x = np.random.default_rng(0).standard_normal((4, values.shape[1])).astype(np.float16)

    with tempfile.TemporaryDirectory() as folder:
        artifact = str(Path(folder, "tiny-llama.qpack"))
        target = ["--arch", "native"] if device == "cuda" else []
        command_line.main(["convert", str(MODEL), "-o", artifact, *target], standalone_mode=False)
        with qpack.load(artifact, device) as model:
            print(f"\n{model.report}\n")
            arrays = importlib.import_module("cupy" if device == "cuda" else "numpy")
            y = np.array(model[TENSOR].matmul(arrays.asarray(x), dtype="float32").tolist())

    error = np.linalg.norm(y - x @ values.T) / np.linalg.norm(x @ values.T)
    print(f"x {x.shape} @ {TENSOR}.T on {device}: {error:.0e} from gguf.dequantize in float64")
    if not error < TOLERANCE:
        raise SystemExit("That is wrong.")


if __name__ == "__main__":
    main()
