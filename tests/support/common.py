"""Runs gpuprobe, finds the real components, and picks values out of the answers."""

import atexit
import json
import os
import shutil
import socket
import subprocess
import sys
import textwrap
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuprobe.analysis.steps import analyse
from gpuprobe.readers import read_inputs

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
GPUPROBE = [sys.executable, "-m", "gpuprobe"]
# Where .ci/install-real-parts puts vLLM, NCCL and the driver library.
REAL_PARTS = Path(os.environ.get("GPUPROBE_REAL_PARTS", Path.home() / ".cache/gpuprobe-tests"))
PRELUDE = "from gpuprobe import step\nfrom tests.standin.gpu import *\ngpu = Gpu()\n"
RUN = SimpleNamespace(is_full=False)
_FIRST_VARIABLES = dict(os.environ)


def need(path, remedy):
    """Skips if `path` is not there. Under --require-all, as in CI, a skip that "needs" fails."""
    if not path.exists():
        pytest.skip(f"needs {path}: {remedy}")
    return path


def only_in_a_full_run(what):
    if not RUN.is_full:
        pytest.skip(f"{what}: add --full")


def seeds(count, has_seen_enough):
    """All with --full. Otherwise a tenth, and then more only until the test has seen enough."""
    for seed in range(count):
        if not RUN.is_full and seed >= count / 10 and has_seen_enough():
            return
        yield seed


def in_own_namespaces(*kinds):
    """The start of a command that runs the rest as root of new namespaces."""
    command = ["unshare", "--map-root-user", *kinds]
    if subprocess.run(["env", *command, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    return command


def real_part(relative):
    only_in_a_full_run("real servers, NVIDIA's tools and libraries, Prometheus and Perfetto")
    part = REAL_PARTS / Path(relative).parts[0]
    if not (part / ".installed").exists():
        pytest.skip(f"needs {part}: run .ci/install-real-parts")
    return REAL_PARTS / relative


def real_program(*names):
    """The first of them that is on PATH."""
    found = next(filter(None, map(shutil.which, names)), None)
    return found or pytest.skip(f"needs {names[0]} on PATH")


def real_trace(name):
    given = os.environ.get("GPUPROBE_REAL_TRACES")
    if not (given or SHARED.exists()):
        pytest.skip("real traces: they are in ../shared, which is not distributed")
    return need(Path(given or SHARED / "traces"), "it holds the real traces") / name


def _read_at_start_up(variables):
    names = ("LD_", "PYTHON", "LC_", "LANG")
    found = {name: value for name, value in variables.items() if name.startswith(names)}
    # A folder that holds only the imitation of an engine means nothing to gpuprobe itself.
    if {path.name for path in Path(found.get("PYTHONPATH") or ROOT).glob("*")} == {"vllm"}:
        del found["PYTHONPATH"]
    return found


@cache
def _warm_gpuprobe():
    """A socket to a process that forks a gpuprobe for each request, and ends when we do."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-m", "tests.support.programs.warm_gpuprobe"]
        server = subprocess.Popen(
            [*command, str(theirs.fileno())],
            env=_FIRST_VARIABLES,
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
    atexit.register(lambda: (ours.close(), server.wait()))
    return ours


def run(*arguments, env=None, fresh=False, **options):
    """Runs gpuprobe as a process. `fresh` is for a test of how it starts, or what it imports."""
    variables = os.environ | (env or {})
    starts_alike = _read_at_start_up(variables) == _read_at_start_up(_FIRST_VARIABLES)
    program = GPUPROBE
    if arguments and starts_alike and not fresh and "preexec_fn" not in options:
        options["pass_fds"] = [server := _warm_gpuprobe().fileno()]
        client = ROOT / "tests/support/programs/warm_gpuprobe.py"
        program = [sys.executable, "-I", "-S", client, str(server)]
    return subprocess.run(
        [*program, *map(str, arguments)],
        env=variables,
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
