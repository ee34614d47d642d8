"""The CSVs of `nsys stats`, all of one capture, as a Trace."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from gpuprobe.model.trace import CallKind, Calls, Counts, OperationKind, Operations, Process, Trace
from gpuprobe.readers.common.api_calls import build_calls, roles_of
from gpuprobe.readers.common.devices import add_process
from gpuprobe.readers.nsys_csv import counts as csv_counts
from gpuprobe.readers.nsys_csv.columns import CUT
from gpuprobe.readers.nsys_csv.headers import Kind
from gpuprobe.readers.nsys_csv.owners import Owners, find_owners
from gpuprobe.readers.nsys_csv.tables import Table
from gpuprobe.util.columns import UNKNOWN, Bools, Ints, sum_by
from gpuprobe.util.errors import InputError
from gpuprobe.util.words import counted, some_of

# Kernels take a few microseconds, so times that are any coarser say nothing of them.
COARSEST_TIMES_NS = 1000

_MEMORY_PREFIXES = ("[CUDA mem", "[CUDA Unified Memory")
_NOT_KERNELS = (*_MEMORY_PREFIXES, "cuda")
_DEVICE_NUMBER = re.compile(r"\(?(\d{1,6})\)?$")
_LONGEST_LEAST_DELAY_NS = 1_000_000
_GIVE_THE_REPORT = "give the report or its SQLite export instead"
_NO_GRAPH_ROWS = (
    "cuda_gpu_trace leaves out the graphs that nsys traced as a whole, as it does by default"
)


def convert(found: Sequence[Table]) -> Trace:
    tables = _one_of_each(found)
    gpu, api = tables.get(Kind.GPU_TRACE), tables.get(Kind.API_TRACE)
    used = [table for table in (gpu, api) if table]
    if not used:
        trace = csv_counts.from_summaries(tables)
    elif (rounding := max(table.rounding_ns for table in used)) > COARSEST_TIMES_NS:
        cause = f"The CSV's times are rounded to {rounding / 1000:,.0f} µs"
        calls = _calls_by_pid(api, gpu, by_time=False).values() if api else None
        trace = csv_counts.from_rows(calls, _kernel_counts(gpu) if gpu else {}, cause)
    else:
        trace = _from_rows(gpu, api)
        if rounding > 1:
            trace.caveats.append(f"The CSV's times are rounded to {rounding:,} ns.")
    for name in dict.fromkeys(t.path.name for t in used or tables.values() if t.is_cut_off):
        trace.caveats.insert(0, f"{name} is cut off, so only its complete rows count.")
    names = {name for table in used or tables.values() for name in table.texts["name"]}
    if cut := sum(name.endswith(CUT) and not name.startswith(_NOT_KERNELS) for name in names):
        trace.caveats.append(
            f"nsys cut {counted(cut, 'kernel name')} to fit the column, so a collective that only "
            "the rest of its name gives away is not counted. `--format csv` cuts nothing."
        )
    if used and (unused := {t.path.name for t in found} - {t.path.name for t in used}):
        trace.caveats.append(
            f"These files were skipped because they add nothing: {some_of(sorted(unused))}."
        )
    trace.silence.append("The CSV holds no launch and no kernel.")
    return trace


def may_repeat(table: Table, trace: Trace) -> bool:
    """Whether the table can have been made from the same capture as the trace."""
    kinds = (process.operations.kind for process in trace.processes)
    kernels = sum(int((kind == OperationKind.KERNEL).sum()) for kind in kinds)
    if table.kind == Kind.GPU_TRACE:
        return kernels == sum(_kernel_counts(table).values())
    if table.kind == Kind.API_TRACE:
        pids = {process.pid for process in trace.processes if len(process.calls)}
        return pids == set(_calls_by_pid(table, None))
    (summary,) = csv_counts.from_summaries({table.kind: table}).processes or [Process(None)]
    counts = summary.counts or Counts()
    calls = (process.calls for process in trace.processes)
    graphs = sum(int(own.count[own.kind == CallKind.GRAPH].sum()) for own in calls)
    return counts.graph_launches in (None, graphs) and (counts.kernels or kernels) == kernels


def _one_of_each(found: Sequence[Table]) -> dict[Kind, Table]:
    """One family may hold a report twice, with options such as :base."""
    tables: dict[Kind, Table] = {}
    has_rows = any(table.kind in (Kind.GPU_TRACE, Kind.API_TRACE) for table in found)
    for table in found:
        if has_rows and "start" not in table.columns:
            continue
        first = tables.setdefault(table.kind, table)
        if first is table:
            continue
        if first.family != table.family or _size(first) != _size(table):
            raise InputError(
                table.path,
                f"it is a second run, capture or copy of the table in {first.path}, and a CSV has "
                "no host or date by which to join them",
                "give the CSVs of one report at a time, or the reports themselves",
            )
        # cuda_api_gpu_sum holds all that cuda_gpu_sum does.
        tables[table.kind] = max(first, table, key=len)
    return tables


def _size(table: Table) -> int:
    return len(table) if "start" in table.columns else csv_counts.size_of(table)


def _is_memory(gpu: Table) -> Bools:
    of_name = np.array([name.startswith(_MEMORY_PREFIXES) for name in gpu.texts["name"]])
    return of_name[gpu.columns["name"]]


def _kernel_counts(gpu: Table) -> Counter[str]:
    names = gpu.texts["name"]
    counts: Counter[str] = Counter()
    rows = sum_by(gpu.columns["name"][~_is_memory(gpu)], len(names)).tolist()
    for name, count in zip(names, rows, strict=True):
        counts[csv_counts.kernel_name(name)] += count
    return +counts


def _ids(table: Table) -> Ints:
    return np.where(table.columns["corrid"] > 0, table.columns["corrid"], UNKNOWN)


def _api_rows(api: Table, by_time: bool = True) -> Iterator[tuple[int, Calls]]:
    """Each process's calls of interest, with their roles as `kind`."""
    columns, ids = api.columns, _ids(api)
    role = roles_of(api.texts["name"])[columns["name"]]
    wanted = (role != UNKNOWN) & (columns.get("result", 0) <= 0)
    # Ids rise in the order of the calls, which is all that finding the captured ones needs.
    start, duration = (columns["start"], columns["duration"]) if by_time else (ids, 0)
    rows = Calls.of(len(api), start=start, end=start + duration, kind=role, correlation=ids)
    for pid in np.unique(columns["pid"][wanted]).tolist():
        yield pid, rows.take(wanted & (columns["pid"] == pid))


def _built(rows: Calls, executed: Ints) -> Calls:
    return build_calls(rows.start, rows.end, rows.kind, rows.correlation, executed)


def _calls_by_pid(api: Table, gpu: Table | None, by_time: bool = True) -> dict[int, Calls]:
    rows = dict(_api_rows(api, by_time))
    # With several processes, a GPU row's id may be another's.
    executed = _ids(gpu) if gpu and len(rows) == 1 else np.empty(0, np.int64)
    return {pid: calls for pid, own in rows.items() if len(calls := _built(own, executed))}


def _operations(gpu: Table) -> tuple[Operations, Ints, Ints]:
    """Also each one's device, and a number for its device and context."""
    columns = gpu.columns
    numbers = [_DEVICE_NUMBER.search(text) for text in gpu.texts["device"]]
    devices = np.array([int(n[1]) if n else UNKNOWN for n in numbers])[columns["device"]]
    if (devices == UNKNOWN).any():
        text = gpu.texts["device"][columns["device"][devices.argmin()]]
        cause = f'"{text[:40]}" under Device does not end in the GPU\'s number'
        raise InputError(gpu.path, cause, _GIVE_THE_REPORT)
    operations = Operations.of(
        len(gpu),
        start=columns["start"],
        end=columns["start"] + columns["duration"],
        kind=np.where(_is_memory(gpu), OperationKind.MEMORY, OperationKind.KERNEL),
        stream=columns["strm"].clip(min=0),
        correlation=_ids(gpu),
        name=columns["name"],
    )
    contexts = devices << 32 | columns.get("ctx", 0) & 0xFFFFFFFF
    # A record whose end was never read is as good as missing.
    finished = columns["duration"] >= 0
    return operations.take(finished), devices[finished], contexts[finished]


def _from_rows(gpu: Table | None, api: Table | None) -> Trace:
    trace, none = Trace(), np.empty(0, np.int64)
    operations, devices, contexts = _operations(gpu) if gpu else (Operations.of(), none, none)
    names = [csv_counts.kernel_name(name) for name in gpu.texts["name"]] if gpu else []
    rows = dict(_api_rows(api)) if api else {}
    owners = find_owners(operations, contexts, rows)
    if gpu and api:
        trace.caveats += _check_join(gpu, api, owners)
    for pid, own in rows.items():
        ran = operations.take(owners.pids == pid)
        process = Process(pid, names=names, calls=_built(own, ran.correlation), operations=ran)
        add_process(trace, process, devices[owners.pids == pid])

    unowned = owners.pids == UNKNOWN
    computing = devices[unowned & (operations.kind == OperationKind.KERNEL)]
    gpus = np.unique(computing if len(computing) or rows else devices).tolist()
    for device in gpus:
        ran = operations.take(unowned & (devices == device))
        process = Process(None, watched=False, names=names, operations=ran)
        process.may_hide_graphs = not _shared_ids(process)
        add_process(trace, process, np.full(len(ran), device))
    if not np.isin(devices[unowned], gpus).all():
        trace.caveats.append("Copies that belong to no rank's process are left out.")
    trace.caveats += _what_is_missing(trace, gpu, api)
    return trace


def _check_join(gpu: Table, api: Table, owners: Owners) -> Iterator[str]:
    # A GPU with no owner at all does not count: its process may have been filtered out.
    owned = int((owners.pids != UNKNOWN).sum()) or len(owners.pids)
    if 2 * owners.explained < owned and not api.is_cut_off:
        raise InputError(
            api.path,
            f"it is from a second run, since its calls did not launch the GPU rows of {gpu.path}",
            "give the CSVs of one report at a time",
        )
    if owners.are_mixed:
        cause = "several processes shared a GPU, and the CSV does not say whose each kernel is"
        raise InputError(gpu.path, cause, _GIVE_THE_REPORT)
    if owners.were_guessed:
        yield (
            "The CSV does not say which process used which GPU, and several fit alike. Pids and "
            f"launch times may be those of another rank: {_GIVE_THE_REPORT}."
        )
    if gpu.family != api.family and owners.least_delay_ns > _LONGEST_LEAST_DELAY_NS:
        yield (
            f"Nothing in {gpu.path.name} ran within 1 ms of its call in {api.path.name}, so they "
            "may be of two runs."
        )


def _what_is_missing(trace: Trace, gpu: Table | None, api: Table | None) -> Iterator[str]:
    if gpu is None:
        yield "The CSV has calls and no GPU rows. For times, give cuda_gpu_trace too."
    elif api is None:
        replays = sum(map(_shared_ids, trace.processes))
        yield (
            "The CSV has GPU rows and no calls, so it cannot prove replay, and each GPU is taken "
            "for a rank. Give cuda_api_trace too."
        )
        yield (
            f"Several kernels share each of {counted(replays, 'correlation id')}, which suggests "
            "graph replay."
            if replays
            else f"{_NO_GRAPH_ROWS}: there may be kernels and allreduces in what looks idle."
        )
    elif any(map(_has_only_unseen_replays, trace.processes)):
        yield f"{_NO_GRAPH_ROWS}. For their times, {_GIVE_THE_REPORT}."


def _shared_ids(process: Process) -> int:
    ran = process.operations
    ids = ran.correlation[(ran.kind == OperationKind.KERNEL) & (ran.correlation != UNKNOWN)]
    return int((np.unique(ids, return_counts=True)[1] > 1).sum())


def _has_only_unseen_replays(process: Process) -> bool:
    replays = process.calls.correlation[process.calls.kind == CallKind.GRAPH]
    return len(replays) > 0 and not np.isin(replays, process.operations.correlation).any()
