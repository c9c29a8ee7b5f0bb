"""Common GPUs by name."""

import re
from typing import NamedTuple

# By architecture: names, each with its memory in GiB. Of several sizes, it is the commonest.
_CARDS = {
    70: "v100:16",
    75: "t4:15 1650:4 1660:6 1660ti:6 1660super:6 2060:6 2060super:8 2070:8 2070super:8 2080:8 "
    "2080super:8 2080ti:11",
    80: "a100:40 a30:24",
    86: "3050:8 3060:12 3060ti:8 3070:8 3070ti:8 3080:10 3080ti:12 3090:24 3090ti:24 a10:22 "
    "a10g:22 a40:45 a4000:16 a5000:24 a6000:48",
    89: "4050:6 4060:8 4060ti:8 4070:12 4070super:12 4070ti:12 4070tisuper:16 4080:16 4080super:16 "
    "4090:24 l4:22 l40:45 l40s:45 6000ada:48",
    90: "h100:79 h200:139",
    100: "b200:179",
    120: "5050:8 5060:8 5060ti:16 5070:12 5070ti:16 5080:16 5090:32 pro6000:95",
}


class KnownCard(NamedTuple):
    arch: str
    memory: int


def card_named(name: str) -> KnownCard | None:
    """For a name such as 4090, "RTX 4070 Ti" or a100-80gb."""
    plain = re.sub(r"nvidia|geforce|tesla|[rg]tx", "", name.lower())
    model, *size = re.split(r"[ _-](\d{1,3}) ?gi?b?$", plain)
    for arch, entries in _CARDS.items():
        for known, usual in (entry.split(":") for entry in entries.split()):
            if known == re.sub(r"[ _-]", "", model):
                return KnownCard(f"sm_{arch}", int(size[0] if size else usual) << 30)
    return None
