"""What the recorder itself costs, against its targets. CUPTI's own cost is left out.

Run from a checkout that is installed with its `test` extra: python scripts/bench/recorder_cost.py
It needs no GPU. Each figure is set against a baseline that alternates with it in the same run.
With `--against CHECKOUT` first, it is set against the same figure of another version.
"""

import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
ROUNDS, TURNS = 101, 7
MIB = 1 << 20


class Figure(NamedTuple):
    what: str
    unit: str
    value: float
    target: float | None = None
    baseline: float | None = None


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def added(
    ours: Callable[[], object], plain: Callable[[], object], scale: float
) -> dict[str, float]:
    pairs = [(seconds(ours), seconds(plain)) for _ in range(ROUNDS)]
    return {
        "value": scale * statistics.median(a - b for a, b in pairs),
        "baseline": scale * statistics.median(b for _, b in pairs),
    }


def launches(count: int) -> dict[str, float]:
    from gpuprobe import step
    from tests.standin.bare import attach

    launch = partial(attach().bare_launch, count)
    with step("decode"):
        return added(partial(launch, False), partial(launch, True), 1e9 / count)


def launch_outside_windows() -> list[Figure]:
    return [Figure("Kernel launch, entry plus exit", "ns", target=40, **launches(500_000))]


def launch_inside_windows() -> list[Figure]:
    return [Figure("The same inside a window", "ns", **launches(20_000))]


def kernel_records() -> list[Figure]:
    from tests.standin.bare import attach

    deliver = attach().bare_deliver_buffer
    each = statistics.median(statistics.mean(deliver() for _ in range(10)) for _ in range(ROUNDS))
    return [Figure("One kernel record in a window", "ns", each, 100)]


def hooks() -> list[Figure]:
    from tests.standin.bare import attach
    from tests.support.programs.step_loops import ENGINES

    attach()
    steps = 1000

    def repeat(one_step: Callable[[], object]) -> Callable[[], object]:
        return lambda: [one_step() for _ in range(steps)]

    figures = []
    for engine, stepper in ENGINES.items():
        for requests, target in ((8, 15), (256, 60)):
            ours, plain = (repeat(stepper(requests, hooked)) for hooked in (True, False))
            what = f"{engine} hooks, a step of {requests} requests"
            figures.append(Figure(what, "µs", target=target, **added(ours, plain, 1e6 / steps)))
    return figures


def collective_calls() -> list[Figure]:
    import numpy as np

    from gpuprobe.engines.collective_marks import Collective, CollectiveMarks
    from gpuprobe.engines.native import recorder
    from tests.standin.bare import attach

    attach()
    native, tensor, calls = recorder(), np.zeros(8), 10_000
    assert native

    def repeat(call: Callable[[Any], object]) -> Callable[[], object]:
        return lambda: [call(tensor) for _ in range(calls)]

    marked = CollectiveMarks(native).marked(id, Collective("allreduce"), 0)
    cost = added(repeat(marked), repeat(id), 1e6 / calls)
    return [Figure("The mark on an eager collective call", "µs", target=2, **cost)]


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def a_million_steps() -> list[Figure]:
    from tests.standin.bare import attach

    before = resident_bytes()
    from gpuprobe import draft, step

    cupti = attach()
    sizes = []
    for number in range(1_000_000):
        with step("decode", requests=8):
            cupti.bare_launch(100, False)
            if cupti.bare_window_has_opened() or number < 20:
                cupti.bare_deliver_buffer()
            with draft():
                cupti.bare_launch(10, False)
        if number % 1000 == 999:
            sizes.append((resident_bytes() - before) / MIB)
    growth = max(sizes[-100:]) - max(sizes[:100])
    return [
        Figure("Memory added to a worker, at most", "MiB", max(sizes), 32),
        Figure("Its growth over a million steps", "MiB", growth, 1),
    ]


def start_up() -> list[Figure]:
    # As on a read-only install, where the hooks are compiled at every start.
    recorded = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    plain = recorded | {"PYTHONPATH": str(ROOT)}
    with tempfile.TemporaryDirectory() as folder:
        stub = Path(folder, "torch/autograd/profiler.py")
        stub.parent.mkdir(parents=True)
        # The real one has loaded these two by then.
        stub.write_text("import functools, importlib.util\ndef _prepare_profiler(): pass")
        for package in stub.parents[:2]:
            (package / "__init__.py").touch()

        def start(source: str, variables: dict[str, str]) -> Callable[[], object]:
            return partial(
                subprocess.run,
                [sys.executable, "-c", source],
                env=variables,
                cwd=folder,
                check=True,
            )

        sources = {
            "Start-up of a Python that is no worker": "pass",
            "The same if it imports torch (a stub)": "import torch.autograd.profiler",
        }
        return [
            Figure(what, "ms", target=5, **added(start(code, recorded), start(code, plain), 1e3))
            for what, code in sources.items()
        ]


# Each runs in a process of its own, with this timing mode.
MEASUREMENTS = {
    launch_outside_windows: "off",
    launch_inside_windows: "full",
    hooks: "sampled",
    collective_calls: "sampled",
    kernel_records: "full",
    a_million_steps: "sampled",
    start_up: "sampled",
}


def measure_all(folder: Path, chosen: list[str]) -> list[Figure]:
    from gpuprobe.record.environment import Options, recording_environment
    from tests.standin import bare

    inherited = os.environ | bare.build(folder) | {"PYTHONPATH": str(ROOT)}
    figures: list[Any] = []
    for measure, timing in MEASUREMENTS.items():
        if chosen and measure.__name__ not in chosen:
            continue
        run = folder / measure.__name__
        (run / "processes").mkdir(parents=True)
        variables = recording_environment(inherited, run, Options(timing, None, 16 << 30))
        command = [sys.executable, __file__, "--one", measure.__name__]
        figures += json.loads(subprocess.check_output(command, env=variables))
        _check_nothing_was_skipped(run)
    return [Figure(*figure) for figure in figures]


def _check_nothing_was_skipped(run: Path) -> None:
    """A recorder that has given up is fast."""
    from gpuprobe.model.recording_format import WATCH_ATTACHED
    from gpuprobe.readers.recording.sealed.process_file import ProcessFile

    for file in map(ProcessFile, run.glob("processes/*.gprec")):
        header = file.header
        if file.problems or file.ends_early or header["watch"] != WATCH_ATTACHED:
            raise SystemExit(f"{run.name}: the recorder did not do all its work: {file.problems}")
    shutil.rmtree(run)


def against(checkout: Path, chosen: list[str]) -> int:
    """Takes turns with another checkout, which has its own .venv."""
    commands = [
        [sys.executable, __file__],
        [checkout / ".venv/bin/python", checkout / "scripts/bench/recorder_cost.py"],
    ]
    found: dict[str, list[list[float]]] = defaultdict(lambda: [[], []])
    for _ in range(TURNS):
        for side, command in enumerate(commands):
            table = subprocess.run([*command, *chosen], capture_output=True, text=True).stdout
            for row in table.splitlines()[1:]:
                found[row[:46]][side].append(float(row[46:].split()[0]))
    print(f"{'':46}{'ours':>8}{'theirs':>8}{'ratio':>7}")
    for what, sides in found.items():
        if all(sides):
            ours, theirs = map(statistics.median, sides)
            print(f"{what}{ours:8.1f}{theirs:8.1f}{ours / theirs if theirs else math.nan:7.2f}")
    return 0


def main() -> int:
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(globals()[sys.argv[2]]()))
        return 0
    if sys.argv[1:2] == ["--against"]:
        return against(Path(sys.argv[2]), sys.argv[3:])
    sys.path.insert(0, str(ROOT))
    with tempfile.TemporaryDirectory() as folder:
        figures = measure_all(Path(folder), sys.argv[1:])
    print(f"{'':46}{'ours':>8}{'':6}{'baseline':>9}{'target':>8}")
    for what, unit, value, target, baseline in figures:
        plain = "" if baseline is None else f"{baseline:.1f}"
        verdict = "" if target is None else f"{target:>8}  {'met' if value <= target else 'MISSED'}"
        print(f"{what:46}{value:8.1f} {unit:5}{plain:>9}{verdict}")
    return any(f.target is not None and f.value > f.target for f in figures)


if __name__ == "__main__":
    sys.exit(main())
