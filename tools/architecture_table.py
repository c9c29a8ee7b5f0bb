"""Write the table of architectures in docs/models.md, from their records."""

import re
from pathlib import Path

from qpack.loaders.models.architectures import RECORDS
from qpack.loaders.models.architectures.record import Architecture

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
_COLUMNS = ("architecture", "models", "transformers' class", "ranks")


def _cells(record: Architecture) -> list[str]:
    splits = "yes" if record.splits else "no"
    model_class = f"`{record.model_class}`" if record.model_class else "none"
    return [f"`{record.name}`", record.models, model_class, splits]


def updated(page: str) -> str:
    rows = [_COLUMNS, ["---"] * len(_COLUMNS), *map(_cells, sorted(RECORDS, key=lambda r: r.name))]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(r"^\| architecture \|.*\n(\|.*\n)*", table, page, count=1, flags=re.M)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
