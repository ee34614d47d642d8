"""Runs gpuprobe, finds the real components, and picks values out of the answers."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from gpuprobe.analysis.steps import analyse
from gpuprobe.readers import read_inputs

ROOT = Path(__file__).resolve().parents[2]
GPUPROBE = [sys.executable, "-m", "gpuprobe"]
# Where .ci/install-real-parts puts vLLM, NCCL and the driver library.
REAL_PARTS = Path(os.environ.get("GPUPROBE_REAL_PARTS", Path.home() / ".cache/gpuprobe-tests"))
PRELUDE = "from gpuprobe import step\nfrom tests.standin.gpu import *\ngpu = Gpu()\n"


def need(path, remedy):
    """Skips for a user who lacks `path`, and fails in CI."""
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {path}: {remedy}")
    return path


def in_own_namespaces(*kinds):
    """The start of a command that runs the rest as root of new namespaces."""
    command = ["unshare", "--map-root-user", *kinds]
    if subprocess.run(["env", *command, "true"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs user namespaces")
    return command


def real_part(relative):
    return need(REAL_PARTS / relative, "run .ci/install-real-parts")


def real_trace(name):
    folder = Path(os.environ.get("GPUPROBE_REAL_TRACES", ROOT.parent / "shared/traces"))
    return need(folder, "the real traces are not distributed with the project") / name


def run(*arguments, env=None, **options):
    return subprocess.run(
        [*GPUPROBE, *map(str, arguments)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=options.pop("timeout", 120),
        cwd=options.pop("cwd", ROOT),
        check=False,
        **options,
    )


def children_of(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def python(source):
    return [sys.executable, "-c", textwrap.dedent(source)]


def as_json(command, *arguments):
    result = run(command, *arguments, "--format", "json")
    assert result.returncode != 2, result.stderr
    document = json.loads(result.stdout)
    assert document["schema"] == 1
    return document


def rows_of(analysis):
    return [row for rank in analysis.ranks for row in rank.rows()]


def analysed(*paths):
    return analyse(read_inputs(paths))


def steps_of(*paths):
    return rows_of(analysed(*paths))


def pick(row, names):
    return {name: row[name] for name in names}


def column(rows, name):
    return [row[name] for row in rows]


def unwrapped(text):
    return " ".join(text.split())


def assert_known_answers(rows, schedule):
    """For timed steps that are not at the edge."""
    assert rows
    for row in rows:
        known = {
            name: values[row["index"], row["rank"]] for name, values in schedule.answers.items()
        }
        assert pick(row, known) == known
        assert row["path"] == schedule.scenario.path
        assert row["allreduce_transfer_ns"] == known["comm_transfer_ns"]
        assert row["allreduce_wait_ns"] == known["comm_wait_ns"]
        assert row["unknown_ns"] == row["comm_unsplit_ns"] == 0
