"""Writes a Schedule in the schema of an nsys SQLite export, labelled as synthetic."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from gpuprobe.readers.nsys.export import SYNTHETIC_KEY
from gpuprobe.synthetic.schedule import KERNEL_NAMES, Schedule
from gpuprobe.util.errors import InputError

_FIRST_PID = 1000
_GPU_NAME = "Synthetic PCIe GPU"
_PUSH_POP_RANGE = 59


def write_nsys(
    schedule: Schedule, path: Path, graph_level: bool = False, markers: bool = True
) -> None:
    """With `graph_level`, a replay is one row, as in nsys's default mode."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path)) as db, db:
            _write_tables(db, schedule, graph_level)
            if not markers:
                db.execute("DROP TABLE NVTX_EVENTS")
    except (OSError, sqlite3.OperationalError) as error:
        raise InputError(path, f"cannot write ({error})", "choose another folder") from error


def _insert(db: sqlite3.Connection, table: str, keep: ArrayLike, **columns: ArrayLike) -> None:
    """The columns are broadcast against each other. As in nsys, an empty table is left out."""
    mask, *arrays = np.broadcast_arrays(keep, *columns.values())
    if not mask.any():
        return
    db.execute(f"CREATE TABLE {table} ({', '.join(f'{name} INTEGER' for name in columns)})")
    rows = zip(*(array[mask].tolist() for array in arrays), strict=True)
    db.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})", rows)


def _write_tables(db: sqlite3.Connection, schedule: Schedule, graph_level: bool) -> None:
    strings = [*KERNEL_NAMES, "cudaLaunchKernel_v7000", "cudaGraphLaunch_v10000", schedule.label]
    db.execute("CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT NOT NULL)")
    db.executemany("INSERT INTO StringIds VALUES (?, ?)", enumerate(strings))
    db.execute("CREATE TABLE META_DATA_EXPORT (name TEXT NOT NULL, value TEXT)")
    db.execute("INSERT INTO META_DATA_EXPORT VALUES (?, 'true')", (SYNTHETIC_KEY,))

    steps, ranks, _ = schedule.start.shape
    db.execute("CREATE TABLE TARGET_INFO_GPU (id INTEGER, name TEXT, memoryBandwidth INTEGER)")
    gpus = [(n, _GPU_NAME, round(schedule.scenario.peak_bytes_per_s)) for n in range(ranks)]
    db.executemany("INSERT INTO TARGET_INFO_GPU VALUES (?, ?, ?)", gpus)
    first, in_graph = schedule.first_of_launch, schedule.in_graph
    device = np.arange(ranks)[:, None]
    process = 1 << 48 | (_FIRST_PID + device) << 24
    thread = process | (_FIRST_PID + device)
    # As in real traces, every process uses the same ids.
    correlation = np.arange(steps)[:, None, None] * first.sum() + np.cumsum(first)
    on_gpu = {
        "deviceId": device,
        "contextId": 1,
        "streamId": 7,
        "correlationId": correlation,
        "globalPid": process,
    }
    _insert(
        db,
        "CUPTI_ACTIVITY_KIND_RUNTIME",
        first,
        start=schedule.call_start,
        end=schedule.call_end,
        eventClass=0,
        globalTid=thread,
        correlationId=correlation,
        nameId=len(KERNEL_NAMES) + in_graph,
        returnValue=0,
    )
    _insert(
        db,
        "CUPTI_ACTIVITY_KIND_KERNEL",
        ~(in_graph & graph_level),
        start=schedule.start,
        end=schedule.end,
        **on_gpu,
        demangledName=schedule.kernel,
        shortName=schedule.kernel,
        graphNodeId=np.where(in_graph, 1 << 32 | np.arange(len(first)), 0),
    )
    last_of_launch = np.append(np.flatnonzero(first)[1:], len(first))[np.cumsum(first) - 1] - 1
    _insert(
        db,
        "CUPTI_ACTIVITY_KIND_GRAPH_TRACE",
        first & in_graph & graph_level,
        start=schedule.start,
        end=schedule.end[..., last_of_launch],
        **on_gpu,
        graphId=np.cumsum(first),
    )
    _insert(
        db,
        "NVTX_EVENTS",
        True,
        start=schedule.marker_start,
        end=schedule.marker_end,
        eventType=_PUSH_POP_RANGE,
        globalTid=thread[:, 0],
        textId=len(strings) - 1,
    )
    db.execute("ALTER TABLE NVTX_EVENTS ADD COLUMN text TEXT")
