"""Where tests and their helpers stand."""

import ast

import pytest

from tests.support.common import ROOT

TESTS = ROOT / "tests"


def imported_tests(source):
    """The test modules that `source` imports, however it spells the import."""
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            found += [part for name in names for part in name.split(".") if part[:5] == "test_"]
    return found


@pytest.mark.parametrize(
    "source",
    [
        "import tests.cli.test_env",
        "from tests.cli import test_env as env",
        "from .test_env import STEP",
        "def helper():\n    from tests.cli.test_env import STEP",
    ],
)
def test_each_way_to_import_a_test_is_noticed(source):
    assert imported_tests(source) == ["test_env"]


def test_nothing_imports_a_test():
    found = {path: imported_tests(path.read_text()) for path in TESTS.rglob("*.py")}
    assert not {path: names for path, names in found.items() if names}, "share it in tests/support"


def test_each_package_has_a_folder_of_tests():
    packages = [path.parent.name for path in ROOT.glob("gpuprobe/*/__init__.py")]
    assert packages
    assert not [name for name in packages if not any((TESTS / name).rglob("test_*.py"))]


def test_no_folder_of_tests_has_over_25_modules():
    folders = {path.parent for path in TESTS.rglob("*.py")}
    assert not [folder for folder in folders if len(list(folder.glob("[!_]*.py"))) > 25]
