"""Write GGUFs with the shapes and types of popular models, and random weights, as FOLDER/NAME.gguf.

  qwen3-1.7b    1.1 GB  plain Llama layers, as a control
  qwen3.5-2b    1.3 GB  three Gated DeltaNet layers to one of attention, 248,320 output rows
  gemma4-e2b    3.4 GB  sliding windows, shared KV, per-layer embeddings, 262,144 tokens
  qwen3.5-moe   4.4 GB  a fifth of Qwen3.5-35B-A3B: 8 layers of 256 experts, and a shared one
  gpt-oss       2.9 GB  a quarter of gpt-oss-20b: 6 layers, MXFP4 experts, sinks
  qwen4-moe     4.7 GB  a fifth of Qwen4-35B-A3B: four streams, an indexer, a small table of n-grams
  inkling-mini  5.9 GB  a third of Inkling-2-Mini: 8 layers of 128 experts, 4 of which run 3 times

They are for measuring speed, memory and start-up: their text is noise. The last four have an output
layer that is cut in proportion. By default, ggml and the vocabularies are those of `make models`.
"""

import argparse
import ctypes
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from .models import MODELS, Model, Tensor

_BUILT = Path(__file__).parents[2] / ".cache" / "models"
_TOKENIZER = "tokenizer.ggml."
# A vocabulary that is cut keeps these, which Qwen's chat templates write.
_QWEN_CONTROL_IDS = range(151_643, 151_675)
_POOL_SHAPE = (1024, 256)


def add_tokenizer(writer: gguf.GGUFWriter, vocabulary: Path, rows: int) -> None:
    """Add a published vocabulary, cut or padded to `rows` tokens."""
    fields = {
        key.removeprefix(_TOKENIZER): field
        for key, field in gguf.GGUFReader(vocabulary).fields.items()
        if key.startswith(_TOKENIZER)
    }
    values = {key: field.contents() for key, field in fields.items()}
    if rows < len(values["tokens"]):
        _cut_vocabulary(values, rows)
    padding = range(len(values["tokens"]), rows)
    values["tokens"] += [f"[PAD{index}]" for index in padding]
    values["token_type"] += [gguf.TokenType.UNUSED] * len(padding)
    for key, field in fields.items():
        writer.add_key_value(_TOKENIZER + key, values[key], *field.types[:2])


def _cut_vocabulary(values: dict[str, Any], rows: int) -> None:
    first_control = rows - len(_QWEN_CONTROL_IDS)
    kept = [*range(first_control), *_QWEN_CONTROL_IDS]
    for key in ("tokens", "token_type"):
        values[key] = [values[key][index] for index in kept]
    known = set(values["tokens"])
    values["merges"] = [
        merge for merge in values["merges"] if {*merge.split(" "), merge.replace(" ", "")} <= known
    ]
    for key in values:
        if key.endswith("_token_id"):
            values[key] = first_control


def _floats(tensor: Tensor, random: np.random.Generator) -> NDArray[np.float32]:
    """Values near those of a trained model, so that activations stay finite."""
    spread = np.float32(0.3 if "conv" in tensor.name else 0.02)
    values = random.standard_normal(tensor.shape, np.float32) * spread
    if tensor.name == "rope_freqs.weight":
        # Gemma 4 applies RoPE to only a quarter of each head.
        return np.where(np.arange(256) < 64, 1, 1e30).astype(np.float32)
    if any(word in tensor.name for word in ("norm", "scale", "clip")):
        values += 1
    elif tensor.name.endswith("ssm_a"):
        values -= 0.2
    return values


def _block_pool(kind: Type, random: np.random.Generator, ggml: ctypes.CDLL) -> NDArray[np.uint8]:
    """Blocks of normally distributed weights, which ggml has quantized."""
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    rows, columns = _POOL_SHAPE
    values = random.normal(0, 0.02, _POOL_SHAPE).astype(np.float32)
    importance = np.ones(columns, np.float32)
    pool = np.empty((values.size // block_weights, block_bytes), np.uint8)
    ggml.ggml_quantize_chunk(
        int(kind),
        ctypes.c_void_p(values.ctypes.data),
        ctypes.c_void_p(pool.ctypes.data),
        ctypes.c_int64(0),
        ctypes.c_int64(rows),
        ctypes.c_int64(columns),
        ctypes.c_void_p(importance.ctypes.data),
    )
    return pool


def contents(
    tensors: list[Tensor], ggml: ctypes.CDLL
) -> Iterator[NDArray[np.float32] | NDArray[np.uint8]]:
    """Each tensor's data. Drawing blocks from a pool is far faster than quantizing them all."""
    random = np.random.default_rng(0)
    pools: dict[Type, NDArray[np.uint8]] = {}
    for tensor in tensors:
        if tensor.type == Type.F32:
            yield _floats(tensor, random)
            continue
        if tensor.type not in pools:
            pools[tensor.type] = _block_pool(tensor.type, random, ggml)
        pool = pools[tensor.type]
        blocks = math.prod(tensor.shape) // gguf.GGML_QUANT_SIZES[tensor.type][0]
        chosen = random.integers(0, len(pool), blocks, dtype=np.int32)
        yield pool.take(chosen, axis=0).reshape(*tensor.shape[:-1], -1)


def with_type(model: Model, kind: Type) -> Model:
    tensors = [
        replace(tensor, type=kind) if tensor.type in (Type.Q4_K, Type.Q6_K) else tensor
        for tensor in model.tensors
    ]
    return replace(model, tensors=tensors)


def _add_key(writer: gguf.GGUFWriter, key: str, value: object) -> None:
    """llama.cpp wants a count in 32 bits, and the constants of a hash in 64."""
    kinds = gguf.GGUFValueType
    if isinstance(value, np.ndarray):
        writer.add_key_value(key, value.tolist(), kinds.ARRAY, kinds.UINT64)
    else:
        writer.add_key_value(
            key, value, kinds.UINT32 if type(value) is int else kinds.get_type(value)
        )


def write(path: Path, model: Model, ggml: ctypes.CDLL, published: Path) -> None:
    writer = gguf.GGUFWriter(path, model.architecture)
    for key, value in model.keys.items():
        _add_key(writer, f"{model.architecture}.{key}", value)
    vocabulary = published / f"ggml-vocab-{model.vocabulary}.gguf"
    add_tokenizer(writer, vocabulary, rows=model.tensors[0].shape[0])
    writer.add_chat_template((published / "templates" / f"{model.template}.jinja").read_text())
    for tensor in model.tensors:
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, tensor.type)
        nbytes = math.prod(shape)
        writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), nbytes, tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for data in contents(model.tensors, ggml):
        writer.write_tensor_data(data)
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, all")
    parser.add_argument("--type", choices=list(Type.__members__), help="in place of Q4_K and Q6_K")
    library = _BUILT / "llama.cpp" / "lib" / "libggml-base.so"
    parser.add_argument("--ggml", type=Path, default=library, help="libggml-base.so")
    published = _BUILT / "source" / "models"
    parser.add_argument("--published", type=Path, default=published, help="llama.cpp's models/")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - MODELS.keys():
        parser.error(f"there is no model {min(unknown)}; choose from {', '.join(MODELS)}")
    ggml = ctypes.CDLL(str(arguments.ggml))
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or MODELS:
        model = MODELS[name]()
        path = arguments.folder / f"{name}.gguf"
        if arguments.type:
            model = with_type(model, Type[arguments.type])
            path = path.with_stem(f"{name}-{arguments.type}")
        if not path.exists():
            partial = path.with_suffix(".partial")
            write(partial, model, ggml, arguments.published)
            partial.rename(path)
        print(path, flush=True)


if __name__ == "__main__":
    main()
