"""Build a tiny random model of each architecture whose logits in llama.cpp are recorded.

    python -m tools.test_models.recorded OUT SOURCE [--record]

llama.cpp's own converter, which is fetched into SOURCE, makes OUT/NAME-F32.gguf, and `gguf`
quantizes that to OUT/NAME-Q4_0.gguf. With --record, the `llama-debug` on PATH then writes:

    fixtures/logits/NAME.npz    ids       the prompt, a token for each byte
                                lengths   where it is cut
                                f32       the logits after each of those lengths, from NAME-F32.gguf
                                q4_0      the same, from NAME-Q4_0.gguf expanded to F32

A model fails unless transformers, given the original weights, agrees with the recorded logits.
Without --record, one that is already built is skipped.
"""

import argparse
import re
import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from . import tiny
from .settings import RECORDED, RECORDED_OTHERS

LOGITS = Path(__file__).parents[2] / "fixtures" / "logits"
_SETTINGS = RECORDED | RECORDED_OTHERS
_PROMPT = (
    f"{tiny.PROMPT}. The cook, who had never been to sea, asked how long the crossing would take, "
    "and the mate said two days, or three if the wind turned. It turned that evening, and they "
    "saw no land for a week."
)
# The first is for the PTX interpreter, which is slow. The last is past two pages of the KV cache.
_LENGTHS = (35, 130, len(_PROMPT))
_CONTEXT = 512
# What llama-quantize leaves in F32, beside vectors.
_UNQUANTIZED = re.compile("conv(1d)?\\.|norm|_query|_clip|_rel_bias|_ctrl_|ffn_gate_inp")
_STEPS = 1 << 12


def _uniform(shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    """Unlike `randn`, it has the same bits on every processor, and so is quantized alike."""
    return torch.randint(-_STEPS, _STEPS, shape, generator=generator) * (1.75 / _STEPS)


def random_model(name: str) -> Any:
    torch.manual_seed(0)
    return tiny.random_model(name, _SETTINGS[name], _uniform)


def _keep_published_layer_types() -> None:
    """transformers renames Qwen4's sparse layers, and the converter would then make them dense."""
    kind = import_module("conversion.qwen4exp").Qwen4ExpTextModel
    write_keys = kind.set_gguf_parameters

    def with_published_names(converter: Any) -> None:
        types = converter.hparams["layer_types"]
        types[:] = [name.replace("indexed", "full") for name in types]
        write_keys(converter)

    kind.set_gguf_parameters = with_published_names


def _copy(source: Path, target: Path, change: Callable[[Any], tuple[NDArray[Any], Any]]) -> None:
    """`change` gives each tensor's new data and type."""
    gguf = import_module("gguf")
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        data, kind = change(tensor)
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _quantized(tensor: Any) -> tuple[NDArray[Any], Any]:
    if tensor.data.ndim == 1 or _UNQUANTIZED.search(tensor.name):
        return tensor.data, None
    gguf = import_module("gguf")
    kind = gguf.GGMLQuantizationType.Q4_0
    return gguf.quantize(tensor.data, kind), kind


def _expanded(tensor: Any) -> tuple[NDArray[Any], None]:
    return import_module("gguf").dequantize(tensor.data, tensor.tensor_type), None


def _ask_llama_cpp(path: Path, work: Path) -> tiny.Logits:
    prompts = [_PROMPT[:length] for length in _LENGTHS]
    return np.stack([tiny.llama_cpp_logits(path, work, prompt, _CONTEXT) for prompt in prompts])


def build(name: str, out: Path, work: Path, records: bool) -> str:
    f32 = out / f"{name}-F32.gguf"
    quantized = work / f"{name}-Q4_0.gguf"
    ids = np.array(list(_PROMPT.encode()))
    model = random_model(name)
    with torch.no_grad():
        original = model(torch.tensor(ids)[None], use_cache=False).logits[0].numpy()
    tiny.convert(model, work / "tiny", f32, merges_projections=True)
    _copy(f32, quantized, _quantized)
    if records:
        _copy(quantized, work / "expanded.gguf", _expanded)
        np.savez(
            LOGITS / f"{name}.npz",
            ids=ids,
            lengths=_LENGTHS,
            f32=_ask_llama_cpp(f32, work),
            q4_0=_ask_llama_cpp(work / "expanded.gguf", work),
        )
    logits = np.load(LOGITS / f"{name}.npz")["f32"]
    error = np.linalg.norm(original[np.subtract(_LENGTHS, 1)] - logits) / np.linalg.norm(logits)
    if not error < 1e-4:
        raise RuntimeError(f"transformers and llama.cpp differ by {error:.1e} on {name}")
    (out / quantized.name).write_bytes(quantized.read_bytes())
    return f"transformers is within {error:.1e} of llama.cpp"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("source", type=Path)
    parser.add_argument("--record", action="store_true")
    arguments = parser.parse_args()
    tiny.prepare_converter(arguments.source)
    _keep_published_layer_types()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in _SETTINGS:
        if arguments.record or not (arguments.out / f"{name}-Q4_0.gguf").exists():
            with tempfile.TemporaryDirectory() as work:
                report = build(name, arguments.out, Path(work), arguments.record)
                print(f"{name:24} {report}", flush=True)


if __name__ == "__main__":
    main()
