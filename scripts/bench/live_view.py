"""What a look at a run costs when it is short and when it is long: `status`, and a repeated poll.

Run from a checkout that is installed with its `test` extra:
    python scripts/bench/live_view.py [STEPS [RANKS]]
It needs no GPU. The real recorder records synthetic steps on the stand-in, in sampled mode.
"""

import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpuprobe.live.recording.run import RecordedRun

ROOT = Path(__file__).resolve().parents[2]
GPUPROBE = [sys.executable, "-m", "gpuprobe"]
SHORT_STEPS, ROUNDS = 10_000, 5
STEP_NS = 25_000_000  # No step takes longer on average, so the run lies in the past.


def record(folder: Path, program: Path, steps: int, ranks: int) -> None:
    start = time.time_ns() - steps * STEP_NS
    each = (
        f"{shlex.quote(str(program))} {rank} {ranks} {steps} {start} &" for rank in range(ranks)
    )
    command = [*GPUPROBE, "record", "-o", str(folder), "--", "sh", "-c", " ".join([*each, "wait"])]
    subprocess.run(command, check=True, capture_output=True)


def status_cost(folder: Path) -> tuple[float, float]:
    """CPU seconds and peak MiB."""
    process = subprocess.Popen([*GPUPROBE, "status", str(folder)], stdout=subprocess.DEVNULL)
    _, code, usage = os.wait4(process.pid, 0)
    assert code == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def poll_milliseconds(run: RecordedRun) -> float:
    start = time.process_time()
    run.poll()
    return (time.process_time() - start) * 1000


def main(steps: int = 1_000_000, ranks: int = 8) -> None:
    sys.path.append(str(ROOT))
    from tests.standin.build import build_long_run, build_standin

    print(f"{ranks} ranks of synthetic steps. Times are CPU time.")
    with tempfile.TemporaryDirectory() as scratch:
        program = build_long_run(build_standin(Path(scratch)), Path(scratch))
        for length in SHORT_STEPS, steps:
            record(folder := Path(scratch, str(length)), program, length, ranks)
            seconds, peak = min(status_cost(folder) for _ in range(ROUNDS))
            run = RecordedRun(folder)
            first = poll_milliseconds(run)
            later = statistics.median(poll_milliseconds(run) for _ in range(ROUNDS))
            assert [snapshot.steps_begun for snapshot in run.poll().ranks] == [length] * ranks
            print(
                f"{length:,} steps: status {seconds:.2f} s and {peak:.0f} MiB; "
                f"first poll {first:.0f} ms, a later one {later:.0f} ms"
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
