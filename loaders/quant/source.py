"""The source text of decoders, and of the kernels that are built around them."""

import math
import re
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

from qpack.format_spec.layouts.types import RECORDS

INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


@cache
def read_source(package: str, path: str) -> str:
    return files(f"qpack.loaders.{package}").joinpath(path).read_text(encoding="utf-8")


@cache
def _codebook(name: str) -> str:
    """Its values are divided by their greatest common divisor, which the decoder's scale has."""
    values = RECORDS[name].codebook_values.tolist()
    divisor = math.gcd(*values)
    listed = ",".join(str(value // divisor) for value in values)
    return f"CONSTANT_TABLE signed char {name}_CODEBOOK[] = {{{listed}}};"


def decoder_source(type_names: Iterable[str]) -> str:
    """The decoders of these types as one text, with each of their helpers and codebooks once."""
    texts = [read_source("quant", "decoder.h")]
    for name in type_names:
        decoder = read_source("quant", f"{name.lower()}.h")
        texts += [_codebook(RECORDS[name].codebook)] if RECORDS[name].codebook else []
        texts += [read_source("quant", helper) for helper in INCLUDE.findall(decoder)]
        texts.append(INCLUDE.sub("", decoder))
    return "\n".join(dict.fromkeys(texts))
