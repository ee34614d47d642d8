"""Times `gpuprobe report` on synthetic nsys exports, against reading their rows with sqlite3."""

import argparse
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Literal

from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule

QUERIES = (
    "SELECT start, end, deviceId, streamId, correlationId, globalPid, demangledName "
    "FROM CUPTI_ACTIVITY_KIND_KERNEL",
    "SELECT start, end, globalTid, correlationId, nameId FROM CUPTI_ACTIVITY_KIND_RUNTIME",
)


def generate(path: Literal["full", "eager"], kernels: int, file: Path) -> int:
    per_step = build_schedule(Scenario(steps=1)).start.size
    schedule = build_schedule(Scenario(path=path, steps=max(2, kernels // per_step)))
    write_nsys(schedule, file)
    return schedule.start.size


def seconds_to_fetch(file: Path) -> float:
    start = time.perf_counter()
    with closing(sqlite3.connect(file)) as db:
        for query in QUERIES:
            rows = db.execute(query)
            while rows.fetchmany(10_000):
                pass
    return time.perf_counter() - start


def seconds_and_mebibytes_to_report(file: Path) -> tuple[float, float]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "gpuprobe", "report", str(file)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit("gpuprobe report failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, default=2_000_000)
    wanted = parser.parse_args().kernels
    print("Synthetic TP=8 decode traces")
    for path in ("full", "eager"):
        # In another process, so that its memory is not counted as the report's.
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as pool:
            file = Path(folder, "trace.sqlite")
            kernels = pool.submit(generate, path, wanted, file).result()
            baseline = seconds_to_fetch(file)
            seconds, memory = seconds_and_mebibytes_to_report(file)
        print(
            f"{path:5} {kernels:,} kernels: report {seconds:.1f} s and {memory:.0f} MiB, "
            f"fetching the rows {baseline:.1f} s, ratio {seconds / baseline:.1f}"
        )


if __name__ == "__main__":
    main()
