"""What a run leaves out, what it says of that, and what CI may not leave out."""

import os
import subprocess
import sys

import pytest

from tests.support.common import ROOT

TESTS = """
import pytest
from tests.support.common import real_part

@pytest.mark.slow
def test_long(): pass

@pytest.mark.slow_after_first
@pytest.mark.parametrize("_", range(3))
def test_cases(_): pass

@pytest.mark.parametrize("_", range(2))
def test_real(_): real_part("nsys/bin")
"""


@pytest.mark.parametrize(
    ("options", "said", "outcome"),
    [
        ([], "3  stress loops, waits and further slow cases: add --full", "1 passed, 5 skipped"),
        (["--full"], "2  needs /nowhere/nsys: run .ci/install-real-parts", "4 passed, 2 skipped"),
        (["--full", "--require-all"], "needs /nowhere/nsys", "2 failed, 4 passed"),
    ],
)
@pytest.mark.slow_after_first
def test_a_missing_component_is_listed_or_fails(tmp_path, options, said, outcome):
    (tmp_path / "test_some.py").write_text(TESTS)
    plugin = ["-q", "-c", os.devnull, "--rootdir", tmp_path, "-p", "tests.support.skips"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *plugin, *options, tmp_path],
        env=os.environ | {"GPUPROBE_REAL_PARTS": "/nowhere", "PYTEST_ADDOPTS": ""},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert said in result.stdout
    assert result.stdout.splitlines()[-1].startswith(f"{outcome} in ")
