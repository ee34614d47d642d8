"""Times a first `gpuprobe report` on large synthetic traces, side by side with other readers.

It needs nsys, a C compiler with libsqlite3, and for one comparison nsys-ai. It exits 1 if a
target is missed or could not be measured.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from gpuprobe.record.nsys import nsys_command

HERE = Path(__file__).parent
GPUPROBE = Path(sys.executable).with_name("gpuprobe")
KERNELS, JSON_BYTES, GROWTH = 2_000_000, 200_000_000, 10

Command = Sequence[str | Path]


class Cost(NamedTuple):
    seconds: float
    mebibytes: float


class Bench:
    def __init__(self, folder: Path, rounds: int) -> None:
        self.folder, self.rounds, self.all_met = folder, rounds, True

    def race(self, commands: Mapping[str, Command]) -> dict[str, Cost]:
        """Each round runs them all in turn, so that a change in the machine's speed hits all."""
        rounds = [{name: self._run(c) for name, c in commands.items()} for _ in range(self.rounds)]
        costs = {}
        for name in commands:
            seconds, memory = zip(*(one[name] for one in rounds), strict=True)
            costs[name] = Cost(statistics.median(seconds), max(memory))
            spread = f"({min(seconds):.2f}-{max(seconds):.2f})"
            print(f"  {name:44}{costs[name].seconds:7.2f} s {spread:14}{max(memory):7,.0f} MiB")
        return costs

    def _run(self, command: Command) -> Cost:
        before, start = set(self.folder.iterdir()), time.perf_counter()
        with tempfile.TemporaryFile() as errors:
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
            _, process.returncode, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
            if process.returncode:
                errors.seek(0)
                raise SystemExit(f"{command} failed: {errors.read().decode()[-2000:]}")
        # Every run is a first run: nsys-ai leaves a cache beside its input.
        for left in set(self.folder.iterdir()) - before:
            shutil.rmtree(left) if left.is_dir() else left.unlink()
        return Cost(seconds, usage.ru_maxrss / 1024)

    def check(self, what: str, value: float | None, most: float) -> None:
        met = value is not None and value <= most
        shown = "not measured" if value is None else f"{value:,.2f}"
        print(f"  {'met   ' if met else 'MISSED'} {what}: {shown}, at most {most:g}", flush=True)
        self.all_met &= met

    def write(self, name: str, *arguments: object) -> Path:
        """In another process, since a child's peak memory starts from its parent's."""
        with ProcessPoolExecutor(1) as pool:
            pool.submit(_write, self.folder / name, *arguments).result()
        os.sync()
        return self.folder / name


def _write(file: Path, *arguments: object) -> None:
    sys.path.append(str(Path(__file__).parents[2]))  # It writes JSON with tests/support.
    import large_traces

    writer: Callable[..., None]
    writer = large_traces.write_json if file.suffix == ".json" else large_traces.write_export
    writer(file, *arguments)


def report(file: Path) -> Command:
    return [GPUPROBE, "report", file]


def bench_exports(bench: Bench, ranks: int, markers: bool, tools: Mapping[str, Command]) -> None:
    print(
        f"nsys SQLite, {'marked' if markers else 'unmarked'}: eager at TP={ranks}, replayed at TP=8"
    )
    eager = bench.write("eager.sqlite", KERNELS, "eager", ranks, markers)
    replayed = bench.write("replayed.sqlite", KERNELS, "full", 8, markers)
    costs = bench.race(
        {"report, eager": report(eager), "report, replayed": report(replayed)}
        | {name: [*tool, replayed if name == "C loop" else eager] for name, tool in tools.items()}
    )
    ours, replay = costs["report, eager"], costs["report, replayed"]

    def against(name: str, cost: Cost) -> float | None:
        return cost.seconds / costs[name].seconds if name in costs else None

    bench.check("eager over nsys stats", against("nsys stats", ours), 0.5)
    bench.check("eager over nsys-ai", against("nsys-ai", ours), 0.25)
    bench.check("eager, MiB", ours.mebibytes, 500)
    bench.check("replayed over eager", against("report, eager", replay), 1)
    bench.check("replayed over the C loop", against("C loop", replay), 2.5)


def bench_json(bench: Bench, path: str, frames: int) -> None:
    print(f"torch profiler JSON, {path}, {frames} Python frames a launch")
    file = bench.write("trace.json", JSON_BYTES, path, frames)
    decode = [sys.executable, HERE / "bare_decode.py", file]
    ours, bare = bench.race({"report": report(file), "msgspec": decode}).values()
    bench.check("over msgspec", ours.seconds / bare.seconds, 2)
    bench.check("MiB", ours.mebibytes, 400)


def bench_growth(bench: Bench, name: str, size: int, *shape: object) -> None:
    print(f"Growth: {name}")
    small, large = (
        bench.write(name, size, *shape),
        bench.write(f"large-{name}", GROWTH * size, *shape),
    )
    once, tenfold = bench.race({"once": report(small), "ten times": report(large)}).values()
    large.unlink()
    bench.check("time", tenfold.seconds / once.seconds, 11)
    bench.check("memory", tenfold.mebibytes / once.mebibytes, 11)


def bench_help(bench: Bench) -> None:
    print("Start-up")
    costs = bench.race({"--help": [GPUPROBE, "--help"], "python": [sys.executable, "-c", ""]})
    bench.check("--help, seconds", costs["--help"].seconds, 0.2)


def other_tools(folder: Path, nsys_ai: str) -> Iterator[tuple[str, Command]]:
    loop = folder / "kernel_loop"
    subprocess.run(["cc", "-O2", HERE / "kernel_loop.c", "-lsqlite3", "-o", loop], check=True)
    yield "C loop", [loop]
    yield "nsys stats", [nsys_command(), "stats", "-r", "cuda_kern_exec_sum"]
    if shutil.which(nsys_ai):
        yield "nsys-ai", [nsys_ai, "skill", "run", "overlap_breakdown"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nsys-ai", default="nsys-ai", help="its command")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-growth", action="store_true", help="skip the files of 2 to 3 GB")
    options = parser.parse_args()
    if not shutil.which(nsys_command()):
        raise SystemExit("nsys was not found; put it on PATH, or set GPUPROBE_NSYS")
    print(f"SYNTHETIC traces. Median wall time (range) of {options.rounds} runs, and peak memory.")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options.rounds)
        tools = dict(other_tools(bench.folder, options.nsys_ai))
        bench_help(bench)
        bench_exports(bench, 8, True, tools)
        bench_exports(bench, 1, False, tools)
        bench_json(bench, "eager", 8)
        bench_json(bench, "full", 0)
        if not options.no_growth:
            bench_growth(bench, "eager.sqlite", KERNELS, "eager", 1, False)
            bench_growth(bench, "replayed.sqlite", KERNELS, "full", 8, True)
            bench_growth(bench, "trace.json", JSON_BYTES, "eager", 8)
    sys.exit(not bench.all_met)


if __name__ == "__main__":
    main()
