"""torch.profiler's Chrome traces: one process in each file."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from gpuprobe.model.kernels.columns import collective_kinds
from gpuprobe.model.trace import CallKind, Configuration, Operations, Process, Ranges, Trace
from gpuprobe.model.wall_clock import adopt_wall_clock
from gpuprobe.readers.common.api_calls import build_calls
from gpuprobe.readers.common.devices import add_process, cuda_version, name_gpus
from gpuprobe.readers.common.message_sizes import Messages, Origins, sizes_of
from gpuprobe.readers.common.modules import Scopes, marks_of
from gpuprobe.readers.nsys.export import SYNTHETIC_KEY
from gpuprobe.readers.torch.cut import all_calls_known_until, of_last_replay
from gpuprobe.readers.torch.events import Event, EventTables, Table
from gpuprobe.readers.torch.json_events import DamagedError, EventStream, NoEventsError
from gpuprobe.util.columns import UNKNOWN, Ints, at, find
from gpuprobe.util.errors import AbsentTraceError, ForeignFileError, InputError
from gpuprobe.util.files import Content

_MOST_RANKS = 1 << 20
_OTHER_PROFILER = "it is a Chrome trace that the torch profiler did not write"
_REEXPORT = "copy it again, or stop the profiler before the server so that it can finish writing"


class _Distributed(msgspec.Struct):
    rank: Annotated[int, msgspec.Meta(ge=-1, lt=_MOST_RANKS)] | None = None
    world_size: Annotated[int, msgspec.Meta(ge=-1, le=_MOST_RANKS)] | None = None
    nccl_version: Any = None


class _Device(msgspec.Struct):
    id: int
    name: str


class _Head(msgspec.Struct, rename="camel"):
    schema_version: Any = None
    base_time_nanoseconds: int | float | None = None
    distributed_info: _Distributed | None = None
    host_name: str | None = msgspec.field(default=None, name="host_name")
    # These only describe, so one in a strange form is passed over.
    device_properties: Any = None
    runtime: Any = msgspec.field(default=None, name="cuda_runtime_version")
    driver: Any = msgspec.field(default=None, name="cuda_driver_version")
    synthetic: bool = msgspec.field(default=False, name=SYNTHETIC_KEY)


def read(path: Path) -> Trace:
    content, tables = Content(path), EventTables()
    stream = EventStream(content.utf8(), Event)
    try:
        for events in stream:
            tables.add(events)
            if content.compression and tables.is_foreign and "schemaVersion" not in stream.fields:
                raise ForeignFileError(path, _OTHER_PROFILER)
        head = _head(stream.fields)
        trace = _convert(path, head, tables, stream.is_cut_off)
    except NoEventsError as error:
        if b'"schemaVersion"' in error.start and b'"deviceProperties"' in error.start:
            cause = "the JSON trace is truncated or damaged before its first event"
            raise InputError(path, cause, _REEXPORT) from error
        raise _not_a_trace(path, "the JSON is not a torch profiler trace") from error
    except (DamagedError, TypeError, ValueError, OverflowError) as error:
        if not stream.fields:
            raise _not_a_trace(path, f"it is not a torch profiler trace ({error})") from error
        raise InputError(path, f"the JSON trace is damaged ({error})", _REEXPORT) from error
    if head.schema_version is None and not any(p.used_gpu for p in trace.processes):
        raise ForeignFileError(path, _OTHER_PROFILER)
    if stream.is_cut_off:
        trace.caveats.insert(
            0,
            f"{path.name} is truncated, as when a server is killed while the profiler writes. "
            "Its complete events were read, and later launches are not known.",
        )
        trace.silence = ["The profiler writes GPU activity last."]
    elif content.is_cut_off:
        trace.caveats.append(f"{path.name} lacks its checksum, though the JSON in it is whole.")
    return trace


def _not_a_trace(path: Path, cause: str) -> InputError:
    """By its name it may be a rank's, which must not be passed over as any other file is."""
    is_a_ranks = ".trace.json" in path.name
    return AbsentTraceError(path, cause, _REEXPORT) if is_a_ranks else ForeignFileError(path, cause)


def _head(fields: dict[str, msgspec.Raw]) -> _Head:
    wanted = {key: fields[key] for key in _Head.__struct_encode_fields__ if key in fields}
    return msgspec.json.decode(msgspec.json.encode(wanted), type=_Head, strict=False)


def _convert(path: Path, head: _Head, tables: EventTables, is_cut_off: bool) -> Trace:
    if len(tables.pids) > 1:
        raise InputError(
            path,
            "it merges several processes, whose kernels cannot be told apart",
            "give the per-rank files instead",
        )
    ran, called, marked, sent = map(tables.table, ("operations", "calls", "ranges", "messages"))
    finished = (ran["end"] >= ran["start"]) & (ran["start"] != 0)
    if is_cut_off:
        finished &= ~of_last_replay(ran, called)
    base = int(head.base_time_nanoseconds or 0)
    if not 0 <= base < 2**61:
        raise ValueError("baseTimeNanoseconds is out of range")
    scopes = tables.table("scopes")
    for table in (ran, called, marked, sent, scopes):
        table["start"], table["end"] = table["start"] + base, table["end"] + base

    devices = ran.pop("device")[finished]
    if len(scopes["name"]):
        call = find(called["correlation"], ran["correlation"])
        call[at(called["role"], call) != CallKind.KERNEL] = UNKNOWN
        launch = at(called["thread"], call), at(called["start"], call)
        ran |= marks_of(Scopes(**scopes), list(tables.scope_names), *launch)
    operations = Operations.of(len(finished), **ran).take(finished)
    distributed = head.distributed_info or _Distributed()
    pid = next(iter(tables.pids), None)
    process = Process(
        pid=pid if isinstance(pid, int) else None,
        host=head.host_name,
        rank=None if distributed.rank == UNKNOWN else distributed.rank,
        groups=tables.groups.found,
        watched=len(called["start"]) > 0,
        names=list(tables.names),
        calls=build_calls(
            called["start"],
            called["end"],
            called["role"],
            called["correlation"],
            operations.correlation,
        ),
        operations=operations,
        ranges=Ranges.of(len(marked["name"]), closed=1, **marked),
        ends_early=is_cut_off,
    )
    if is_cut_off and process.watched:
        operators = tables.table("operators")
        operators["start"] = operators["start"] + base
        process.watched_until = all_calls_known_until(called, operators)
    if len(sent["size"]):
        sizes = _message_sizes(process, called, Messages(**sent))
        process.operations = replace(operations, message_bytes=sizes)
    trace = Trace(world_size=max(distributed.world_size or 0, 0) or None, synthetic=head.synthetic)
    trace.silence.append(
        "This may be the API server's trace (give the workers' files, which lie beside it), or "
        "the profiler ran without CUDA activities, or while the server was idle."
    )
    adopt_wall_clock(process)
    add_process(trace, process, devices)
    _describe(trace, head, distributed)
    return trace


def _describe(trace: Trace, head: _Head, distributed: _Distributed) -> None:
    with suppress(msgspec.ValidationError):
        devices = msgspec.convert(head.device_properties, list[_Device])
        name_gpus(trace, {device.id: device.name for device in devices})
    versions = {
        "cuda": cuda_version(head.runtime),
        "cuda_driver": cuda_version(head.driver),
        "nccl": distributed.nccl_version,
    }
    known = {name: text for name, text in versions.items() if isinstance(text, str) and text}
    trace.configurations.append(Configuration(distributed.rank, known))


def _message_sizes(process: Process, called: Table, messages: Messages) -> Ints:
    """A kernel's own arguments come first, and then the operator that launched it."""
    operations = process.operations
    kind = collective_kinds(operations, process.names)
    rows = np.flatnonzero((kind > 0) & (operations.message_bytes == UNKNOWN))
    call = find(called["correlation"], operations.correlation[rows])
    call[at(called["role"], call) != CallKind.KERNEL] = UNKNOWN
    origins = Origins(at(called["thread"], call), at(called["start"], call), kind[rows])
    sizes = operations.message_bytes.copy()
    sizes[rows] = sizes_of(origins, messages)
    return sizes
