"""The tables of an nsys export, split by process. They vary by version, and exist only if used."""

from dataclasses import dataclass

import numpy as np

from gpuprobe.model.trace import OperationKind
from gpuprobe.readers.common.api_calls import roles_of
from gpuprobe.readers.nsys.nccl_ranges import Payloads
from gpuprobe.readers.nsys.sqlite_file import Database
from gpuprobe.readers.nsys.sqlite_pages import Wanted
from gpuprobe.util.columns import (
    EARLIEST,
    UNKNOWN,
    Bools,
    Ints,
    at,
    distinct,
    find,
    group_rows,
    joined,
    order_by,
    pick,
)

# A global id is machine << 48 | pid << 24 | thread.
ID_BITS = 24

Table = dict[str, Ints]

_OPERATION_TABLES = {
    "CUPTI_ACTIVITY_KIND_KERNEL": OperationKind.KERNEL,
    "CUPTI_ACTIVITY_KIND_MEMCPY": OperationKind.MEMORY,
    "CUPTI_ACTIVITY_KIND_MEMSET": OperationKind.MEMORY,
    "CUPTI_ACTIVITY_KIND_GRAPH_TRACE": OperationKind.OPAQUE_GRAPH,
}
_COPIES = {
    UNKNOWN: "memset",
    1: "memcpy Host-to-Device",
    2: "memcpy Device-to-Host",
    8: "memcpy Device-to-Device",
    10: "memcpy Peer-to-Peer",
}
_NVTX_RANGE_TYPES = (59, 60, 70, 71)  # push/pop and start/end, and their NVTXT twins
_OR_ZERO, _OR_UNKNOWN, _TIME = Wanted(0), Wanted(UNKNOWN), Wanted(EARLIEST)


@dataclass(frozen=True)
class ByProcess:
    columns: Table
    parts: dict[int, slice]  # by the global id without its thread

    def of(self, owner: int) -> Table:
        part = self.parts.get(owner, slice(0))
        return {name: column[part] for name, column in self.columns.items()}


class Tables:
    """Large tables are reworked a column at a time, so that no second copy of one ever exists."""

    def __init__(self, database: Database) -> None:
        self._database = database
        strings = database.rows("StringIds", "id", "value")
        self._string_ids = np.array([row[0] for row in strings], np.int64)
        self.names = [str(row[1] or "").strip() for row in strings]
        self.payloads = Payloads()
        # Files of one host share a clock once each is set against its session's start.
        self._epoch = int(database.value("TARGET_INFO_SESSION_START_TIME", "utcEpochNs") or 0)

    def calls(self, with_threads: bool) -> ByProcess:
        rows = self._database.read(
            "CUPTI_ACTIVITY_KIND_RUNTIME",
            "start end globalTid correlationId nameId",
            **dict.fromkeys(("start", "end"), _TIME),
            **dict.fromkeys(("globalTid", "correlationId", "returnValue"), _OR_ZERO),
            nameId=_OR_UNKNOWN,
        )
        rows["role"] = at(roles_of(self.names), self._names(rows.pop("nameId")))
        rows["correlation"] = _correlation(rows.pop("correlationId"))
        keep = (rows["role"] != UNKNOWN) & (rows.pop("returnValue") == 0)
        rows["owner"] = rows["globalTid"] if with_threads else rows.pop("globalTid")
        return self._by_process(rows, keep & (rows["end"] != EARLIEST))

    def operations(self, with_nodes: bool) -> ByProcess:
        tables = [self._operations(*table, with_nodes) for table in _OPERATION_TABLES.items()]
        rows = {name: joined([table.pop(name) for table in tables]) for name in list(tables[0])}
        # A record whose end was never read is as good as missing.
        return self._by_process(rows, rows["end"] >= rows["start"])

    def _operations(self, table: str, kind: OperationKind, with_nodes: bool) -> Table:
        rows = self._database.read(
            table,
            "start end deviceId streamId correlationId globalPid",
            **dict.fromkeys(("start", "end"), _TIME),
            **dict.fromkeys(("deviceId", "streamId", "correlationId", "globalPid"), _OR_ZERO),
            **({"graphNodeId": _OR_ZERO} if with_nodes else {}),
            **dict.fromkeys(("demangledName", "copyKind"), _OR_UNKNOWN),
        )
        name, direction = self._names(rows.pop("demangledName")), rows.pop("copyKind")
        if kind == OperationKind.MEMORY:
            name = self._name_copies(direction)
        elif kind == OperationKind.KERNEL and (name == UNKNOWN).any():
            short = self._database.read(table, start=_TIME, shortName=_OR_UNKNOWN)["shortName"]
            name = np.where(name == UNKNOWN, self._names(short), name)
        return {
            "owner": rows.pop("globalPid"),
            "device": _narrow(rows.pop("deviceId")),
            "stream": _narrow(rows.pop("streamId")),
            "correlation": _correlation(rows.pop("correlationId")),
            "kind": np.broadcast_to(np.int8(kind), len(name)),
            "name": name,
            **rows,
        }

    def _name_copies(self, directions: Ints) -> Ints:
        """As `nsys stats` does. A set has no direction."""
        found = distinct(directions)
        first = len(self.names)
        self.names += (f"[CUDA {_COPIES.get(value, 'memcpy')}]" for value in found.tolist())
        return (first + np.searchsorted(found, directions)).astype(np.int32)

    def ranges(self) -> ByProcess:
        """Adds to `names` those that a range holds as text of its own."""
        own_names: dict[bytes, int] = {}
        shared = len(self.names)
        rows = self._database.read(
            "NVTX_EVENTS",
            "start end eventType globalTid",
            **dict.fromkeys(("start", "end"), _TIME),
            **dict.fromkeys(("eventType", "globalTid"), _OR_ZERO),
            **dict.fromkeys(("textId", "jsonTextId"), _OR_UNKNOWN),
            text=Wanted(UNKNOWN, lambda text: own_names.setdefault(text, shared + len(own_names))),
            jsonText=Wanted(UNKNOWN, self.payloads.of_json),
            binaryData=Wanted(UNKNOWN, self.payloads.of_blob),
        )
        self.names += (text.decode(errors="replace").strip() for text in own_names)
        own_name, closed = rows.pop("text"), rows["end"] != EARLIEST
        rows["name"] = np.where(own_name == UNKNOWN, self._names(rows.pop("textId")), own_name)
        payload = np.maximum(rows.pop("jsonText"), rows.pop("binaryData"))
        rows["payload"] = np.maximum(payload, self._payloads_in_strings(rows.pop("jsonTextId")))
        rows["closed"] = closed.astype(np.int8)
        rows["end"] = np.where(closed, rows["end"], rows["start"])
        rows["owner"] = rows["globalTid"]
        is_range = np.isin(rows.pop("eventType"), _NVTX_RANGE_TYPES)
        return self._by_process(rows, is_range & (rows["name"] != UNKNOWN))

    def nodes(self) -> ByProcess:
        rows = self._database.read(
            "CUDA_GRAPH_NODE_EVENTS",
            "",
            start=_TIME,
            globalTid=_OR_ZERO,
            **dict.fromkeys(("graphNodeId", "originalGraphNodeId"), _OR_UNKNOWN),
        )
        rows["owner"] = rows["globalTid"]
        return self._by_process(rows, rows["graphNodeId"] != UNKNOWN)

    def _names(self, string_ids: Ints) -> Ints:
        return find(self._string_ids, string_ids).astype(np.int32, copy=False)

    def _payloads_in_strings(self, string_ids: Ints) -> Ints:
        ids = distinct(string_ids)
        texts = ("" if name == UNKNOWN else self.names[name] for name in self._names(ids))
        numbers = np.array([self.payloads.of_json(text.encode()) for text in texts], np.int64)
        return at(numbers, find(ids, string_ids))

    def _by_process(self, rows: Table, keep: Bools) -> ByProcess:
        """Each process's rows come in order of their start, which spares the analysis a copy."""
        keep &= rows["start"] != EARLIEST
        if not keep.all():
            _reorder(rows, np.flatnonzero(keep))
        order, parts = group_rows(rows.pop("owner") >> ID_BITS)
        for part in parts.values():
            own = part if order is None else order[part]
            if (by_time := order_by(rows["start"][own])) is not None:
                order = np.arange(len(rows["start"])) if order is None else order
                order[part] = order[part][by_time]
        if order is not None:
            _reorder(rows, order)
        for name in {"start", "end"} & set(rows):
            rows[name] = rows[name] + self._epoch
        return ByProcess(rows, parts)


def _reorder(rows: Table, order: Ints) -> None:
    for name in rows:
        rows[name] = pick(rows[name], order)


def _correlation(ids: Ints) -> Ints:
    return _narrow(np.where(ids == 0, UNKNOWN, ids))


def _narrow(column: Ints) -> Ints:
    lowest, highest = column.min(initial=0), column.max(initial=0)
    return column.astype(np.int32) if lowest >= -(2**31) and highest < 2**31 else column
