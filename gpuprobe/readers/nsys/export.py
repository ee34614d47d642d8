"""Nsight Systems SQLite exports."""

import re
import sqlite3
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpuprobe.engines.known import SPAWN_SETTINGS
from gpuprobe.model.bandwidth import is_plausible
from gpuprobe.model.kernels.columns import collective_kinds
from gpuprobe.model.trace import CallKind, Configuration, Operations, Process, Ranges, Trace
from gpuprobe.model.wall_clock import adopt_wall_clock
from gpuprobe.model.weights import Peak
from gpuprobe.readers.common.api_calls import build_calls
from gpuprobe.readers.common.devices import add_process, cuda_version, name_gpus
from gpuprobe.readers.common.hook_ranges import adopt_hook_ranges
from gpuprobe.readers.common.message_sizes import Messages, Origins, sizes_of
from gpuprobe.readers.common.modules import BY_PATH, Scopes, marks_of
from gpuprobe.readers.nsys.command import ranks_started
from gpuprobe.readers.nsys.nccl_ranges import (
    ROLES,
    Combine,
    Nodes,
    Payloads,
    common_by,
    messages_of,
)
from gpuprobe.readers.nsys.sqlite_file import Database, TruncatedError, open_database
from gpuprobe.readers.nsys.tables import ID_BITS, Table, Tables
from gpuprobe.util.columns import UNKNOWN, Bools, Ints, at, find, sum_known_by
from gpuprobe.util.errors import ForeignFileError, InputError
from gpuprobe.util.files import Content
from gpuprobe.util.words import counted

SYNTHETIC_KEY = "GPUPROBE_SYNTHETIC"

_MAGIC = b"SQLite format 3\0"
_FOREIGN = "it is a SQLite file that nsys did not export"
_REEXPORT = "copy it again, or run `nsys export -t sqlite` on the report again"


def recognises(head: bytes) -> bool:
    return _MAGIC.startswith(head[: len(_MAGIC)])


def refuse_other_database(content: Content) -> None:
    """Before all of it is unpacked. nsys makes that table first."""
    if not content.may_hold(b"StringIds"):
        raise ForeignFileError(content.path, _FOREIGN)


def read(path: Path) -> Trace:
    try:
        with open_database(path) as database:
            if not database.columns("StringIds"):
                raise ForeignFileError(path, _FOREIGN)
            return _trace(database)
    except TruncatedError as error:
        raise InputError(path, "the SQLite file is truncated", _REEXPORT) from error
    except (sqlite3.Error, TypeError, ValueError, OverflowError) as error:
        raise InputError(path, f"the nsys export is damaged ({error})", _REEXPORT) from error


def _trace(database: Database) -> Trace:
    tables = Tables(database)
    ranges = tables.ranges()
    has_sizes = bool((ranges.columns["payload"] != UNKNOWN).any())
    is_module = np.array([name.startswith(BY_PATH) for name in tables.names], bool)
    needs_origins = has_sizes or bool(is_module.any())
    nodes = tables.nodes() if needs_origins else None
    calls = tables.calls(with_threads=needs_origins)
    operations = tables.operations(with_nodes=needs_origins)
    host = database.value("TARGET_INFO_SYSTEM_ENV", "value", "lower(name) = 'hostname'")
    is_synthetic = database.value("META_DATA_EXPORT", "value", f"name = '{SYNTHETIC_KEY}'")

    trace = Trace(synthetic=is_synthetic is not None, caveats=_losses(database))
    for owner in sorted({*calls.parts, *operations.parts, *ranges.parts}):
        called, ran, marked = calls.of(owner), operations.of(owner), ranges.of(owner)
        process = Process(
            pid=owner & (1 << ID_BITS) - 1,
            host=host,
            watched=owner in calls.parts,
            names=tables.names,
            calls=build_calls(
                **_only(called, "start end role correlation"), executed=ran["correlation"]
            ),
            operations=Operations.of(
                len(ran["start"]), **_only(ran, "start end kind stream correlation name")
            ),
            ranges=Ranges.of(len(marked["start"]), **_only(marked, "start end closed name")),
        )
        if nodes and process.watched:
            made = nodes.of(owner)
            if has_sizes:
                _adopt_payloads(process, tables.payloads, called, ran, marked, made)
            if len(scopes := _scopes(marked, is_module)):
                origins = _origins(called, ran, made, np.arange(len(ran["start"])))
                marks = marks_of(scopes, tables.names, origins.thread, origins.time)
                process.operations = replace(process.operations, **marks)
        facts = adopt_hook_ranges(process)
        trace.absorb(Trace([], facts.world_size, facts.engine, facts.synthetic))
        trace.configurations.append(facts.configuration)
        process.gpu_name = facts.gpu_name
        adopt_wall_clock(process)
        add_process(trace, process, ran["device"])
    _describe(trace, database)
    trace.ranks_started = ranks_started(database)
    trace.largest_communicator = tables.payloads.largest_communicator
    trace.silence.append(
        "nsys may have missed the workers (add --trace-fork-before-exec=true, and "
        f"{SPAWN_SETTINGS}), run without -t cuda, or captured while the "
        "server was idle."
    )
    return trace


def _describe(trace: Trace, database: Database) -> None:
    # A kernel's device is CUDA's number, which need not be nsys's, so only GPUs alike are named.
    names = {name for (name,) in database.rows("TARGET_INFO_GPU", "name")}
    if len(names) == 1 and isinstance(name := names.pop(), str):
        name_gpus(trace, {0: name})
    rates = {rate for (rate,) in database.rows("TARGET_INFO_GPU", "memoryBandwidth")}
    if len(rates) == 1 and isinstance(rate := rates.pop(), int) and is_plausible(rate):
        for process in trace.processes:
            process.peak = process.peak or Peak(float(rate), "nsys")
    driver, cuda = (
        database.value("TARGET_INFO_SYSTEM_ENV", "value", f"name = '{name}DriverVersion'") or ""
        for name in ("Nv", "Cuda")
    )
    # Old releases write the driver's version without its dots, which cannot be put back.
    versions = {"driver": driver if "." in driver else None, "cuda_driver": cuda_version(cuda)}
    trace.configurations.append(Configuration(versions={k: v for k, v in versions.items() if v}))


def _only(table: Table, names: str) -> Table:
    return {name: table[name] for name in names.split()}


def _adopt_payloads(
    process: Process, payloads: Payloads, called: Table, ran: Table, marked: Table, made: Table
) -> None:
    role = np.array([ROLES.get(name, UNKNOWN) for name in process.names])[marked["name"]]
    ranges = Messages(marked["globalTid"], marked["start"], marked["end"], role, marked["payload"])
    ranges = ranges.take(role != UNKNOWN)
    kind = collective_kinds(process.operations, process.names)
    rows = np.flatnonzero(kind > 0)
    origins = replace(_origins(called, ran, made, rows), kind=kind[rows])

    def of_kernels(values: Ints, combine: Combine) -> Ints:
        column = np.full(len(kind), UNKNOWN)
        column[rows] = sizes_of(origins, messages_of(replace(ranges, size=values), combine))
        return column

    columns = {"message_bytes": of_kernels(payloads.sizes(ranges.size), sum_known_by)}
    process.groups, indexes = payloads.groups(ranges.size)
    if process.groups:
        columns["group"] = of_kernels(indexes, common_by).astype(np.int16)
    process.operations = replace(process.operations, **columns)


def _scopes(marked: Table, is_module: Bools) -> Scopes:
    columns = _only(marked, "start end name") | {"thread": marked["globalTid"]}
    return Scopes.of(len(marked["name"]), **columns).take(is_module[marked["name"]])


def _origins(called: Table, ran: Table, made: Table, rows: Ints) -> Origins:
    call = find(called["correlation"], ran["correlation"][rows])
    is_loose = at(called["role"], call) == CallKind.KERNEL
    nodes = Nodes(
        *(made[name] for name in ("globalTid", "start", "graphNodeId", "originalGraphNodeId"))
    )
    node = nodes.first_made(ran["graphNodeId"][rows])
    return Origins.of(
        len(rows),
        thread=np.where(is_loose, at(called["globalTid"], call), at(nodes.thread, node)),
        time=np.where(is_loose, at(called["start"], call), at(nodes.time, node)),
    )


def _losses(database: Database) -> list[str]:
    texts = database.rows("DIAGNOSTIC_EVENT", "text")
    found = (re.search(r"CUPTI events dropped:\s*(\d{1,18})", str(text)) for (text,) in texts)
    dropped = sum(int(match[1]) for match in found if match)
    return [f"nsys says that it dropped {counted(dropped, 'GPU record')}."] if dropped else []
