"""Nsight Systems SQLite exports. Tables and columns vary by version, and exist only when used."""

import re
import sqlite3
from contextlib import closing
from itertools import chain
from pathlib import Path

import numpy as np

from gpuprobe.columns import UNKNOWN, Ints, at, find
from gpuprobe.errors import ForeignFileError, InputError
from gpuprobe.readers.api_calls import build_calls, roles_of
from gpuprobe.readers.devices import add_process
from gpuprobe.readers.hook_ranges import adopt_hook_ranges
from gpuprobe.trace import OperationKind, Operations, Process, Ranges, Trace
from gpuprobe.words import counted

SYNTHETIC_KEY = "GPUPROBE_SYNTHETIC"

_MAGIC = b"SQLite format 3\0"
_CALLS = "CUPTI_ACTIVITY_KIND_RUNTIME"
_OPERATION_TABLES = {
    "CUPTI_ACTIVITY_KIND_KERNEL": OperationKind.KERNEL,
    "CUPTI_ACTIVITY_KIND_MEMCPY": OperationKind.MEMORY,
    "CUPTI_ACTIVITY_KIND_MEMSET": OperationKind.MEMORY,
    "CUPTI_ACTIVITY_KIND_GRAPH_TRACE": OperationKind.OPAQUE_GRAPH,
}
_NVTX_RANGE_TYPES = "59, 60, 70, 71"  # push/pop and start/end, and their NVTXT twins
# A global id is machine << 48 | pid << 24 | thread.
_ID_BITS = 24
_REEXPORT = "copy it again, or run `nsys export -t sqlite` on the report again"


def recognises(head: bytes) -> bool:
    return _MAGIC.startswith(head[: len(_MAGIC)])


def read(path: Path) -> Trace:
    _check_length(path)
    # Immutable: SQLite takes no lock and leaves no file beside the input.
    uri = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            connection.text_factory = lambda raw: raw.decode(errors="replace")
            export = _Export(connection)
            if "StringIds" not in export.tables:
                raise ForeignFileError(path, "a SQLite file that nsys did not export")
            return export.trace()
    except (sqlite3.Error, TypeError, ValueError, OverflowError) as error:
        raise InputError(path, f"the nsys export is damaged ({error})", _REEXPORT) from error


def _check_length(path: Path) -> None:
    with path.open("rb") as file:
        header = file.read(100)
    page_bytes = int.from_bytes(header[16:18], "big")
    pages = int.from_bytes(header[28:32], "big")
    if path.stat().st_size < max(100, pages * (65536 if page_bytes == 1 else page_bytes)):
        raise InputError(path, "the SQLite file is truncated", _REEXPORT)


class _Export:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self.db = connection
        self.tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}

    def trace(self) -> Trace:
        strings = self.db.execute("SELECT id, coalesce(value, '') FROM StringIds").fetchall()
        string_ids = np.array([row[0] for row in strings], np.int64)
        names = [str(row[1]) for row in strings]
        # Files of one host share a clock once each is set against its session's start.
        epoch = int(self.value("TARGET_INFO_SESSION_START_TIME", "utcEpochNs") or 0)

        call_owner, start, end, role, correlation = self.calls(string_ids, names)
        operation_owner, devices, operations = self.operations(string_ids, epoch)
        range_owner, ranges = self.ranges(string_ids, names, epoch)
        host = self.value("TARGET_INFO_SYSTEM_ENV", "value", "lower(name) = 'hostname'")

        trace = Trace(synthetic=self.is_synthetic(), caveats=self.losses())
        for owner in np.unique(np.concatenate((call_owner, operation_owner, range_owner))):
            calls, ran = call_owner == owner, operation_owner == owner
            own = operations.take(ran)
            process = Process(
                pid=int(owner) & (1 << _ID_BITS) - 1,
                host=host,
                watched=bool(calls.any()),
                names=names,
                calls=build_calls(
                    start[calls] + epoch,
                    end[calls] + epoch,
                    role[calls],
                    correlation[calls],
                    own.correlation,
                ),
                operations=own,
                ranges=ranges.take(range_owner == owner),
            )
            facts = adopt_hook_ranges(process)
            trace.absorb(Trace([], facts.world_size, facts.engine, facts.synthetic))
            add_process(trace, process, devices[ran])
        trace.silence.append(
            "nsys may have missed the workers (add --trace-fork-before-exec=true, and for vLLM "
            "VLLM_WORKER_MULTIPROC_METHOD=spawn), run without -t cuda, or captured while the "
            "server was idle."
        )
        return trace

    def value(self, table: str, column: str, where: str = "1") -> str | None:
        if column not in self.columns(table):
            return None
        row = self.db.execute(f"SELECT {column} FROM {table} WHERE {where}").fetchone()
        return None if row is None or row[0] is None else str(row[0])

    def columns(self, table: str) -> set[str]:
        return {row[1] for row in self.db.execute(f"PRAGMA table_info({table})")}

    def integers(self, table: str, expressions: list[str], where: str = "1") -> Ints:
        """One row of the result for each expression."""
        query = f"SELECT {', '.join(expressions)} FROM {table} WHERE {where}"
        rows = self.db.execute(query) if table in self.tables else ()
        return np.fromiter(chain.from_iterable(rows), np.int64).reshape(-1, len(expressions)).T

    def calls(self, string_ids: Ints, names: list[str]) -> tuple[Ints, Ints, Ints, Ints, Ints]:
        roles = roles_of(names)
        wanted = ",".join(map(str, string_ids[roles != UNKNOWN]))
        where = f"nameId IN ({wanted})"
        if "returnValue" in self.columns(_CALLS):
            where += " AND coalesce(returnValue, 0) = 0"
        owner, start, end, name, correlation = self.integers(
            _CALLS, [_owner("globalTid"), "start", "end", "nameId", _CORRELATION], where
        )
        return owner, start, end, at(roles, find(string_ids, name)), correlation

    def operations(self, string_ids: Ints, epoch: int) -> tuple[Ints, Ints, Operations]:
        parts = []
        for table, kind in _OPERATION_TABLES.items():
            present = self.columns(table)
            names = [name for name in ("demangledName", "shortName") if name in present]
            name = f"coalesce({', '.join([*names, 'NULL', str(UNKNOWN)])})"
            columns = ["deviceId", "start", "end", str(int(kind)), "streamId", _CORRELATION, name]
            # A record whose end was never read is as good as missing.
            parts.append(self.integers(table, [_owner("globalPid"), *columns], "end >= start"))
        owner, device, start, end, kinds, stream, correlation, name_id = np.hstack(parts)
        operations = Operations(
            start + epoch,
            end + epoch,
            kinds,
            stream,
            correlation,
            find(string_ids, name_id),
            np.full(len(start), UNKNOWN),
        )
        return owner, device, operations

    def ranges(self, string_ids: Ints, names: list[str], epoch: int) -> tuple[Ints, Ranges]:
        """Adds to `names` those that a range holds as text of its own."""
        present = self.columns("NVTX_EVENTS")
        if not present:
            return np.empty(0, np.int64), Ranges.of()
        text_id = f"coalesce(textId, {UNKNOWN})" if "textId" in present else str(UNKNOWN)
        rows = self.db.execute(
            f"SELECT text, {_owner('globalTid')}, start, coalesce(end, start), end IS NOT NULL, "
            f"{text_id} FROM NVTX_EVENTS WHERE eventType IN ({_NVTX_RANGE_TYPES})"
        )
        texts: dict[str, int] = {}
        numbers = (
            (UNKNOWN if text is None else texts.setdefault(text, len(names) + len(texts)), *rest)
            for text, *rest in rows
        )
        own_name, owner, start, end, closed, shared_name = (
            np.fromiter(chain.from_iterable(numbers), np.int64).reshape(-1, 6).T
        )
        names += map(str, texts)
        name = np.where(own_name == UNKNOWN, find(string_ids, shared_name), own_name)
        named = name != UNKNOWN
        ranges = Ranges.of(
            len(name), start=start + epoch, end=end + epoch, closed=closed, name=name
        )
        return owner[named], ranges.take(named)

    def is_synthetic(self) -> bool:
        return self.value("META_DATA_EXPORT", "value", f"name = '{SYNTHETIC_KEY}'") is not None

    def losses(self) -> list[str]:
        if "text" not in self.columns("DIAGNOSTIC_EVENT"):
            return []
        texts = self.db.execute("SELECT text FROM DIAGNOSTIC_EVENT")
        found = (re.search(r"CUPTI events dropped:\s*(\d+)", str(text)) for (text,) in texts)
        dropped = sum(int(match[1]) for match in found if match)
        return [f"nsys says that it dropped {counted(dropped, 'GPU record')}."] if dropped else []


_CORRELATION = f"coalesce(nullif(correlationId, 0), {UNKNOWN})"


def _owner(column: str) -> str:
    return f"coalesce({column}, 0) >> {_ID_BITS}"
