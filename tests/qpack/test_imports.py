"""Who may import the tests' modules. import-linter checks the imports within qpack."""

import ast
import importlib.util

from tests.support.commands import ROOT


def imports_under(*folders):
    """(file, dotted name) for all that the files import, with relative names made absolute."""
    for folder in folders:
        for path in (ROOT / folder).rglob("*.py"):
            file = path.relative_to(ROOT)
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Import):
                    yield from ((file, alias.name) for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    written = "." * node.level + (node.module or "")
                    module = importlib.util.resolve_name(written, ".".join(file.parent.parts))
                    yield from ((file, f"{module}.{alias.name}") for alias in node.names)


def test_only_tests_import_from_tests():
    """What both tests and tools need is in testing/."""
    imports = list(imports_under("tools", "testing", "benchmarks", "fixtures", "examples"))
    assert any(name.startswith("testing.") for _, name in imports)
    assert [f"{file}: {name}" for file, name in imports if name.split(".")[0] == "tests"] == []


def test_no_test_module_is_imported():
    """What several need belongs in a module that has no tests."""
    test_modules = {path.stem for path in (ROOT / "tests").rglob("test_*.py")}
    imports = [(file, name) for file, name in imports_under("tests") if name.startswith("tests.")]
    assert any(name.startswith("tests.support.") for _, name in imports)
    assert [f"{file}: {name}" for file, name in imports if test_modules & {*name.split(".")}] == []
