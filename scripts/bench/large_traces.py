"""Large synthetic traces, laid out as the real profilers lay theirs out."""

import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from typing import Literal

from gpuprobe.readers.nsys.export import SYNTHETIC_KEY
from gpuprobe.record.nsys import nsys_command
from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from tests.support.torch_writer import write_torch

# Values as wide as those of real kernels, since a reader has to step over them.
_OTHER_COLUMNS = {
    "greenContextId": "0",
    "mangledName": "demangledName",
    "launchType": "1",
    "cacheConfig": "1",
    "registersPerThread": "168",
    "gridX": "132",
    "blockX": "384",
    **dict.fromkeys(("gridY", "gridZ", "blockY", "blockZ"), "1"),
    "dynamicSharedMemory": "200000",
    "localMemoryTotal": "250871808",
    "gridId": "correlationId",
    "sharedMemoryExecuted": "233472",
    "graphNodeId": "nullif(graphNodeId, 0)",
}


def _empty_export(folder: Path) -> Path:
    """With every table of the real schema, which other tools need."""
    report, export = folder / "empty.nsys-rep", folder / "empty.sqlite"
    profile = ["profile", "--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none"]
    for arguments in (
        [*profile, "--force-overwrite=true", f"--output={report}", "true"],
        ["export", "--type=sqlite", "--lazy=false", "-f", "true", f"--output={export}", report],
    ):
        subprocess.run([nsys_command(), *map(str, arguments)], check=True, capture_output=True)
    return export


def write_export(
    file: Path, kernels: int, path: Literal["full", "eager"], ranks: int, markers: bool
) -> None:
    """A few steps, repeated until there are about `kernels`."""
    scenario = Scenario(path=path, ranks=ranks, steps=89 // ranks)
    schedule, block = build_schedule(scenario), file.with_suffix(".block")
    write_nsys(schedule, block, markers=markers)
    shifts = {
        **dict.fromkeys(("start", "end"), int(schedule.end.max())),
        "correlationId": int(schedule.first_of_launch.sum()) * scenario.steps,
    }
    repeats = round(kernels / schedule.start.size)
    _empty_export(file.parent).replace(file)
    with closing(sqlite3.connect(file)) as db, db:
        db.execute("PRAGMA journal_mode = OFF")
        db.execute("ATTACH ? AS block", (str(block),))
        db.execute("INSERT OR REPLACE INTO StringIds SELECT * FROM block.StringIds")
        db.execute("INSERT INTO META_DATA_EXPORT VALUES (?, 'true')", (SYNTHETIC_KEY,))
        tables = "SELECT name FROM block.sqlite_master WHERE name LIKE 'CUPTI%' OR name LIKE 'NV%'"
        for (table,) in db.execute(tables).fetchall():
            given = {row[1] for row in db.execute(f"PRAGMA block.table_info({table})")}
            values = [
                f"{name} + :repeat * {shifts[name]}"
                if name in shifts
                else _OTHER_COLUMNS.get(name, name if name in given else "0" if needed else "NULL")
                for _, name, _, needed, *_ in db.execute(f"PRAGMA main.table_info({table})")
            ]
            # In order of time, so that the processes' rows are mixed.
            rows = f"SELECT {', '.join(values)} FROM block.{table} ORDER BY start"
            db.executemany(
                f"INSERT INTO main.{table} {rows}", ({"repeat": n} for n in range(repeats))
            )
    block.unlink()


def write_json(file: Path, size: int, path: Literal["full", "eager"], frames: int) -> None:
    """One rank's trace of about `size` bytes, with `frames` Python frames for each launch."""
    schedule = build_schedule(Scenario(path=path, steps=2))
    write_torch(schedule, 0, file, frames=frames)
    write_torch(schedule, 0, file, frames=frames, repeats=round(size / file.stat().st_size))
