"""What a long run costs to keep and to read, against a short one. The runs are synthetic.

Run from a checkout that is installed with its `test` extra:
    python scripts/bench/long_runs.py [STEPS [FOLDER]]
It needs no GPU, and 1.5 GB in FOLDER for the default of 8 ranks of 10 million steps. Runs that are
already in FOLDER are only read.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
RANKS, SHORT_STEPS, ROUNDS = 8, 10_000, 5
MIB = 1 << 20
MOST_BYTES_A_STEP, MOST_GROWTH_MIB, MOST_RATIO, MOST_MIB = 32, 1, 3, 350
# With whether the ratio has a target: a choice costs what it holds.
COMMANDS = {
    "verify": True,
    "report": True,
    "report --format html": True,
    "status": True,
    "report --last 30s": True,
    "steps --slowest 5": True,
    "steps --index 5000-5100": True,
    "report --last 24h": False,
}


def record(program: Path, folder: Path, steps: int) -> list[float]:
    """One rank after another, as its keeper needs a core. Returns the last one's memory, in MiB."""
    from gpuprobe.record.environment import Options, recording_environment
    from gpuprobe.record.open_folder import create_or_join

    options = Options("sampled", None, 16 << 30)
    create_or_join(folder, options)
    variables, start = recording_environment(os.environ, folder, options), time.time_ns()
    for rank in range(RANKS):
        arguments = [rank, RANKS, steps, start, steps * 9 // 10, steps * 6 // 10]
        worker, sizes = psutil.Popen([program, *map(str, arguments)], env=variables), []
        while worker.poll() is None:
            sizes += filter(None, [worker.memory_info().rss / MIB])
            time.sleep(0.05)
        if worker.returncode:
            raise SystemExit(f"{program} exited with {worker.returncode}")
    return sizes


def run(command: str, folder: Path) -> tuple[float, float]:
    """Seconds, and peak MiB."""
    name, *options = command.split()
    began = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-m", "gpuprobe", name, folder, *options],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        raise SystemExit(f"`gpuprobe {command}` failed on {folder}")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def main(steps: int, parent: Path) -> int:
    from tests.standin.build import build_long_run, build_standin

    short, long, met = parent / "short", parent / f"long-{steps}", []
    if not long.exists():
        (parent / "standin").mkdir(parents=True, exist_ok=True)
        program = build_long_run(build_standin(parent / "standin"), parent / "standin")
        if not short.exists():
            record(program, short, SHORT_STEPS)
        sizes = record(program, long, steps)
        quarter = len(sizes) // 4
        early, late = max(sizes[: quarter + 1]), max(sizes[quarter:])
        met.append(late - early <= MOST_GROWTH_MIB)
        print(f"A worker's memory: {early:.1f} MiB in the first quarter, and at most {late:.1f}")
        print(f"  after it (target +{MOST_GROWTH_MIB}): {verdict(met[-1])}")
    each = sum(file.stat().st_size for file in long.glob("processes/*")) / (RANKS * steps)
    met.append(each <= MOST_BYTES_A_STEP)
    day = each * RANKS * 50 * 86_400 / 1e9
    print(f"On disk: {each:.1f} bytes a step and rank, or {day:.2f} GB a day at 50 steps/s")
    print(f"  (target {MOST_BYTES_A_STEP}): {verdict(met[-1])}")

    print(f"{'':26}{SHORT_STEPS:>9,}{steps:>12,}{'ratio':>7}{'MiB':>6}")
    for command, has_target in COMMANDS.items():
        rounds = [(run(command, short), run(command, long)) for _ in range(ROUNDS)]
        few, many = (statistics.median(one[side][0] for one in rounds) for side in (0, 1))
        peak = max(one[1][1] for one in rounds)
        met.append(peak <= MOST_MIB and (many <= MOST_RATIO * few or not has_target))
        times = f"{few:7.2f} s{many:10.2f} s{many / few:7.2f}"
        print(f"{command:26}{times}{peak:6.0f}  {verdict(met[-1])}")
    seconds, peak = run("steps --format csv --rank 0 --index 0-999999", long)
    met.append(peak <= MOST_MIB)
    print(f"{'steps, a million rows':35}{seconds:10.2f} s{peak:13.0f}  {verdict(met[-1])}")
    return not all(met)


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    with tempfile.TemporaryDirectory() as scratch:
        count = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000_000
        sys.exit(main(count, Path(sys.argv[2] if len(sys.argv) > 2 else scratch)))
