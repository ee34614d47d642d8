"""What import-linter does not check of the layout in docs/how-it-works.md."""

import ast
import configparser
import re
import sys
from collections import Counter

import pytest

from gpuprobe.engines.known import ENGINES
from tests.support.common import ROOT

PACKAGE = ROOT / "gpuprobe"


@pytest.fixture(scope="module")
def sources():
    return {
        path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")
    }


def test_no_folder_has_over_25_modules():
    files = [*PACKAGE.rglob("*.py"), *(ROOT / "tests").rglob("*.py")]
    sizes = Counter(file.parent for file in files)
    assert {folder: size for folder, size in sizes.items() if size > 25} == {}


def test_engines_import_the_standard_library_alone(sources):
    imported = set()
    for tree in (tree for path, tree in sources.items() if path.parts[0] == "engines"):
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    assert "re" in imported and imported - sys.stdlib_module_names == set()


def test_nothing_outside_engines_asks_which_engine_it_is(sources):
    asking = [
        f"{path}:{node.lineno}"
        for path, tree in sources.items()
        if path.parts[0] != "engines"
        for choice in ast.walk(tree)
        if isinstance(choice, ast.Compare | ast.Dict | ast.For | ast.comprehension)
        for node in ast.walk(choice)
        if isinstance(node, ast.Constant) and node.value in ENGINES
    ]
    assert asking == []


def test_the_manuals_table_is_the_one_that_is_enforced():
    contracts = configparser.ConfigParser()
    contracts.read(ROOT / ".importlinter")
    rows = contracts["importlinter:contract:layers"]["layers"].strip().splitlines()
    layers = [set(row.split(" | ")) for row in rows[1:-1]]  # between __main__ and _version
    allowed = {
        name: set().union(*layers[height + 1 :])
        for height, layer in enumerate(layers)
        for name in layer
    }
    for contract in contracts.values():
        for source in contract.get("source_modules", "").replace("gpuprobe.", "").split():
            allowed[source] -= set(contract["forbidden_modules"].replace("gpuprobe.", "").split())

    page = (ROOT / "docs/how-it-works.md").read_text().partition("## Layout")[2]
    listed = {}
    for names, imports in re.findall(r"(?m)^\| (`[\w`, ]+`) \| .* \| (.*) \|$", page):
        may = set(listed) if imports == "any of the above" else set(re.findall(r"`(\w+)`", imports))
        listed |= dict.fromkeys(re.findall(r"\w+", names), may)
    assert listed == allowed
