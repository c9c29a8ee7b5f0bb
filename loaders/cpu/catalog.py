"""The source of each library that the CPU engine is made of."""

from qpack.format_spec.layouts.ggml_types import type_by_name
from qpack.format_spec.layouts.shipped import LAYOUTS, RAW
from qpack.format_spec.layouts.types.float8 import E4M3_DTYPE
from qpack.loaders.operators.batch import SCALED_FLOAT16, KvLayer
from qpack.loaders.quant.source import INCLUDE, decoder_source, read_source

_NUMBERS = {
    "float32": "Float32",
    "float16": "Float16",
    "bfloat16": "BFloat16",
    E4M3_DTYPE: "Float8",
}
# The dtypes whose kernel may round its activations, in `int8`.
_ROUNDED_LANES = {"bfloat16": "RoundedBFloat16Lanes"}
_CACHE_NUMBERS = _NUMBERS | {SCALED_FLOAT16: "ScaledFloat16"}
_READERS = {"mma16": "Mma16", RAW: "RawBlocks"}


def joined(*headers: str) -> str:
    """One text of these files of kernels/ and of all that they include, each of them once."""
    seen: set[str] = set()

    def text_of(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        return INCLUDE.sub(lambda line: text_of(line[1]), read_source("cpu", f"kernels/{name}"))

    return "".join(map(text_of, headers))


def every_format() -> list[str]:
    """The layouts and dtypes that have a matmul kernel."""
    return [*(name for name, layout in LAYOUTS.items() if layout.variant in _READERS), *_NUMBERS]


def can_round_activations(format: str) -> bool:
    """Whether the format has another kernel for `int8` than for `exact`."""
    return format in LAYOUTS or format in _ROUNDED_LANES


def driver_source() -> str:
    """The thread pool, the replay, and the parts of a matmul that are the same for every type."""
    return joined("pool.h", "product.h", "replay.h")


def loading_source() -> str:
    """What a load itself needs: the handler of page faults, and the search for bad scales."""
    return joined("mapped_files.h", "scales.h")


def matmul_source(format: str, activations: str) -> str:
    """`format` is a layout's name or a dtype's. The library exports its `Kernel`."""
    if format in _NUMBERS:
        text = joined("unquantized.h")
        lanes = f"FloatLanes<{_NUMBERS[format]}>"
        if activations == "int8":
            lanes = _ROUNDED_LANES.get(format, lanes)
        kernel = f"Unquantized<{lanes}>::kernel()"
    else:
        layout = LAYOUTS[format]
        kind = type_by_name(layout.contract.type)
        text = joined("quantized.h") + decoder_source([kind.name])
        tile = f"Tile<{kind.name}, {_READERS[layout.variant]}, {kind.block_bytes}>"
        kernel = f"{activations}_kernel<{tile}>()"
    return f"{text}\nEXPORT const Kernel kernel = {kernel};\n"


def operators_source() -> str:
    """The engine's operators that need neither a weight's type nor a head's size."""
    return joined("elementwise.h", "moe.h", "recurrent.h", "indexer.h")


def attention_source(layer: KvLayer) -> str:
    """The operators that write and read the KV cache of layers with these heads."""
    shared = "true" if layer.values_are_keys else "false"
    number = _CACHE_NUMBERS[layer.dtype]
    page = f"Page<{layer.key_size}, {layer.value_size}, {shared}, {number}>"
    return f"""{joined("attention.h")}
EXPORT int rope_store(const RopeStore& task) {{ return rope_and_store<{page}>(task); }}
EXPORT int attend(const Attend& task) {{ return Attention<{page}>(task).run(); }}
"""
