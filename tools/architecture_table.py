"""Write the table of architectures in docs/models.md, from their records."""

import re
from pathlib import Path

from qpack.loaders.models.architectures import RECORDS
from qpack.loaders.models.architectures.record import Architecture

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
_COLUMNS = ("architecture", "models", "transformers' class", "experts", "ranks", "vLLM")


def _cells(record: Architecture) -> list[str]:
    abilities = (record.expert_gate, record.splits, record.on_vllm)
    names = [f"`{record.name}`", record.models, f"`{record.model_class}`"]
    return [*names, *("yes" if able else "no" for able in abilities)]


def updated(page: str) -> str:
    rows = [_COLUMNS, ["---"] * len(_COLUMNS), *map(_cells, sorted(RECORDS, key=lambda r: r.name))]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(r"^\| architecture \|.*\n(\|.*\n)*", table, page, count=1, flags=re.M)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
