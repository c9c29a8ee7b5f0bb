"""The records themselves, and the docs' table of them."""

import ast
import re
import subprocess

from qpack.format_spec.layouts.types import RECORDS as TYPES
from qpack.loaders.models.architectures import ARCHITECTURES
from tests.support.commands import ROOT
from tools.architecture_table import PAGE, updated


def test_the_docs_table_is_made_from_the_records():
    page = PAGE.read_text()
    assert page == updated(page), "run `python -m tools.architecture_table`"
    assert all(f"| `{name}` |" in page for name in ARCHITECTURES)


def test_only_their_records_name_a_type_or_an_architecture():
    allowed = ["layouts/types/", "models/architectures/"]
    # Benchmarks of one model, tokenizers with an architecture's name, the usual pairs of types.
    allowed += ["qpack/bench/", "models/tokenizer/", "gpu/self_tests/listing.py", "qpack/doctor.py"]
    # The quantization that a name on the Hub defaults to, and Ollama's forms of a file.
    allowed += ["sources/tags.py", "models/ollama_forms.py"]
    # vLLM has named some of its parsers after a model.
    allowed += ["vllm/chat/parsers.py"]
    # After "repo:", a type is only in an example of a name on the Hub.
    types = re.compile(f"(?<!repo:)(?<!REVISION:)({'|'.join(TYPES)})", re.IGNORECASE)
    listing = [
        "git",
        "ls-files",
        "--",
        "format_spec/*.py",
        "converter",
        "loaders/*.py",
        "qpack/*.py",
    ]
    paths = subprocess.check_output(listing, cwd=ROOT, text=True).split()
    assert len(paths) > 100
    for path in (path for path in paths if not any(part in path for part in allowed)):
        tree = ast.parse((ROOT / path).read_bytes())
        texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
        assert not [t for t in map(str, texts) if t in ARCHITECTURES or types.search(t)], path
