"""torch.profiler's Chrome traces, plain or gzip: one process in each file."""

import codecs
import gzip
import re
import zlib
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from gpuprobe.columns import UNKNOWN, Ints
from gpuprobe.errors import ForeignFileError, InputError
from gpuprobe.readers.api_calls import build_calls, role_of
from gpuprobe.readers.devices import add_process
from gpuprobe.trace import OperationKind, Operations, Process, Ranges, Trace

_GZIP_MAGIC = b"\x1f\x8b"
# Windows PowerShell's `>` writes UTF-16.
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# Older releases use the capitalised names.
_CALL_CATEGORIES = {"cuda_runtime", "cuda_driver", "Runtime"}
_OPERATION_CATEGORIES = {
    "kernel": OperationKind.KERNEL,
    "Kernel": OperationKind.KERNEL,
    "gpu_memcpy": OperationKind.MEMORY,
    "Memcpy": OperationKind.MEMORY,
    "gpu_memset": OperationKind.MEMORY,
    "Memset": OperationKind.MEMORY,
}
_OPERATOR_CATEGORIES = {"cpu_op", "Operator"}
_NOT_FINITE = re.compile(rb'": *-?(?:inf|nan|Infinity|NaN)(?= *[,}])')
_REEXPORT = "copy it again, or stop the profiler before the server so that it can finish writing"


class _Arguments(msgspec.Struct, gc=False):
    # Events that are not read may use these names for anything.
    correlation: Any = None
    device: Any = None
    stream: Any = None


class _Event(msgspec.Struct, gc=False):
    ph: str | None = None
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    ts: int | float | None = None
    dur: int | float | None = None
    args: _Arguments | None = None


class _Distributed(msgspec.Struct):
    rank: int | None = None
    world_size: int | None = None


class _Document(msgspec.Struct, rename="camel"):
    trace_events: list[_Event] | None = None
    schema_version: Any = None
    base_time_nanoseconds: int | float | None = None
    distributed_info: _Distributed | None = None
    host_name: str | None = msgspec.field(default=None, name="host_name")


def recognises(head: bytes) -> bool:
    return head.startswith(_GZIP_MAGIC) or _begins_an_object(head)


def _begins_an_object(head: bytes) -> bool:
    encoding = "utf-16" if head.startswith(_UTF16_MARKS) else "utf-8-sig"
    return head[:4096].decode(encoding, errors="ignore").lstrip().startswith("{")


def read(path: Path) -> Trace:
    document = _decode(path, _load(path))
    if document.trace_events is None:
        raise ForeignFileError(path, "JSON that is not a torch profiler trace")
    try:
        trace = _convert(path, document, document.trace_events)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(path, f"an event is damaged ({error})", _REEXPORT) from error
    if document.schema_version is None and not any(p.used_gpu for p in trace.processes):
        raise ForeignFileError(path, "a Chrome trace that the torch profiler did not write")
    return trace


def _load(path: Path) -> bytes:
    data = path.read_bytes()
    if data.startswith(_GZIP_MAGIC):
        try:
            data = gzip.decompress(data)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(path, "the gzip file is truncated or damaged", _REEXPORT) from error
        if not _begins_an_object(data):
            raise ForeignFileError(path, "a gzip file that holds no torch profiler trace")
    if data.startswith(_UTF16_MARKS):
        return data.decode("utf-16", errors="replace").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def _decode(path: Path, data: bytes) -> _Document:
    decoder = msgspec.json.Decoder(_Document, strict=False)
    try:
        try:
            return decoder.decode(data)
        except (UnicodeDecodeError, msgspec.DecodeError):
            return decoder.decode(_repaired(data))
    except (msgspec.DecodeError, RecursionError) as error:
        if b'"traceEvents"' not in data and b'"schemaVersion"' not in data:
            raise ForeignFileError(path, "not a torch profiler trace") from error
        state = "truncated" if "truncated" in str(error) else f"damaged ({error})"
        raise InputError(path, f"the JSON trace is {state}", _REEXPORT) from error


def _repaired(data: bytes) -> str:
    """The profiler copies names byte for byte, and prints a rate over no time as inf or nan."""
    data = data.translate(bytes.maketrans(bytes(range(32)), b" " * 32))
    return _NOT_FINITE.sub(b'": null', data).decode(errors="replace")


def _nanoseconds(microseconds: float | None) -> int:
    """In two parts: multiplying the whole timestamp as a float would lose its last digits."""
    if microseconds is None:
        raise ValueError("it has no ts or dur")
    whole = int(microseconds)
    return whole * 1000 + round((microseconds - whole) * 1000)


def _columns(rows: list[tuple[Any, ...]], width: int) -> Ints:
    return np.array(rows, np.int64).reshape(-1, width).T


def _convert(path: Path, document: _Document, events: list[_Event]) -> Trace:
    base = int(document.base_time_nanoseconds or 0)
    names: dict[str, int] = {}
    roles: dict[str, int] = {}
    calls: list[tuple[Any, ...]] = []
    operations: list[tuple[Any, ...]] = []
    ranges: list[tuple[Any, ...]] = []
    pids = set()
    no_arguments = _Arguments()

    def span(event: _Event) -> tuple[int, int]:
        start = base + _nanoseconds(event.ts)
        return start, start + _nanoseconds(event.dur)

    for event in events:
        if event.ph != "X":
            continue
        category, name, arguments = event.cat or "", event.name or "", event.args or no_arguments
        correlation = arguments.correlation or UNKNOWN
        if category in _OPERATION_CATEGORIES:
            kind, name_id = _OPERATION_CATEGORIES[category], names.setdefault(name, len(names))
            stream, device = arguments.stream or 0, arguments.device or 0
            operations.append((*span(event), kind, stream, correlation, name_id, device))
        elif category in _CALL_CATEGORIES:
            if name not in roles:
                roles[name] = role_of(name)
            if roles[name] != UNKNOWN:
                calls.append((*span(event), roles[name], correlation))
                pids.add(event.pid)
        elif category == "user_annotation" or (
            category in _OPERATOR_CATEGORIES and name.startswith("ProfilerStep#")
        ):
            ranges.append((*span(event), 1, names.setdefault(name, len(names))))

    if len(pids) > 1:
        raise InputError(
            path,
            "it merges several processes, whose kernels cannot be told apart",
            "give the per-rank files instead",
        )
    *operation_columns, devices = _columns(operations, 7)
    ran = Operations(*[*operation_columns, np.full(len(devices), UNKNOWN)])
    finished = (ran.end >= ran.start) & (ran.start != base)
    ran = ran.take(finished)
    start, end, role, ids = _columns(calls, 4)
    spans = dict(zip(("start", "end", "closed", "name"), _columns(ranges, 4), strict=True))
    distributed = document.distributed_info or _Distributed()
    pid = next(iter(pids), None)
    process = Process(
        pid=pid if isinstance(pid, int) else None,
        host=document.host_name,
        rank=distributed.rank,
        watched=bool(calls),
        names=list(names),
        calls=build_calls(start, end, role, ids, ran.correlation),
        operations=ran,
        ranges=Ranges.of(len(spans["name"]), **spans),
    )
    trace = Trace(world_size=distributed.world_size)
    trace.silence.append(
        "This may be the API server's trace (give the workers' files, which lie beside it), or "
        "the profiler ran without CUDA activities, or while the server was idle."
    )
    add_process(trace, process, devices[finished])
    return trace
