"""Reads each capture once, from the richest of its forms that can be read."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gpuprobe.model.trace import Trace
from gpuprobe.readers import log_matching
from gpuprobe.readers.common import cache
from gpuprobe.readers.common.merging import merge
from gpuprobe.readers.common.workers import event_times
from gpuprobe.readers.forms import Form
from gpuprobe.readers.listing import Entry, identity, is_outdated
from gpuprobe.readers.logs import server_log
from gpuprobe.readers.nsys import export as nsys_export
from gpuprobe.readers.recording import process as recording
from gpuprobe.readers.recording import run_folder
from gpuprobe.readers.torch import convert as torch_trace
from gpuprobe.util.errors import (
    AbsentTraceError,
    ForeignFileError,
    InputError,
    ResultFileError,
    SecondRunError,
)
from gpuprobe.util.files import Content, decompress
from gpuprobe.util.words import some_of

if TYPE_CHECKING:
    from gpuprobe.model.log_state import LogState
    from gpuprobe.readers.nsys_csv.tables import Table


def read_file(path: Path, form: Form) -> Trace:
    """Of any form but logs and CSV, whose files make a trace only together."""
    if form == Form.RUN_FOLDER:
        return run_folder.read(path)
    if form == Form.TORCH_JSON:
        return torch_trace.read(path)
    if form == Form.NSYS_REPORT:
        from gpuprobe.readers.nsys import report

        return report.read(path)
    read = recording.read if form == Form.RECORDING else nsys_export.read
    content = Content(path)
    if not content.compression:
        return read(path)
    if form == Form.NSYS_EXPORT:
        nsys_export.refuse_other_database(content)
    with cache.scratch() as folder:
        decompress(content, folder / path.name)
        try:
            return read(folder / path.name)
        except InputError as error:
            error.path = path
            raise


class Sources:
    def __init__(self) -> None:
        self._traces: dict[Path, Trace] = {}
        self._reports: list[Path] = []
        self._tables: list[Table] = []
        self._logs: dict[Path, LogState] = {}
        self._named_logs: list[LogState] = []
        self._unread: dict[tuple[int, int], InputError] = {}
        self._repeats: list[Path] = []
        self._caveats: list[str] = []

    def read_family(self, family: Sequence[Entry]) -> None:
        read: list[Entry] = []
        failures: dict[Entry, InputError] = {}
        for entry in family:
            if read and read[0].form != Form.NSYS_CSV and entry.form != Form.SERVER_LOG:
                self._pass_over(entry, read[0])
                continue
            try:
                self._read(entry, family[0].path)
                read.append(entry)
            except InputError as error:
                # Each CSV holds a part of the capture, so none stands in for another.
                if entry.form == Form.NSYS_CSV and not isinstance(error, ForeignFileError):
                    raise
                failures[entry] = error
        for entry, failure in failures.items():
            if read and not isinstance(failure, ForeignFileError):
                self._caveats.append(
                    f"{read[0].path.name} was read instead of {entry.path.name}: {failure.cause}."
                )
            elif isinstance(failure, (ForeignFileError, AbsentTraceError)) and (
                read or not entry.is_named
            ):
                self._unread[identity(entry.path)] = failure
            else:
                raise failure
        if read and is_outdated(read[0], family):
            self._caveats.append(
                f"{read[0].path.name} is older than the report beside it, so it may be of an "
                "earlier run."
            )

    def _pass_over(self, entry: Entry, read: Entry) -> None:
        """In a folder a shared name is trusted. Two files that the user named are compared."""
        if entry.is_named and isinstance(entry.form, Form) and entry.form != Form.NSYS_CSV:
            try:
                other = read_file(entry.path, entry.form)
            except InputError as error:
                self._caveats.append(f"{entry.path.name} was not read: {error.cause}.")
                return
            if _fingerprint(other) != _fingerprint(self._traces[read.path]):
                raise SecondRunError(
                    entry.path, read.path, "they have the same name but different events"
                )
            if entry.form == Form.NSYS_REPORT:  # Its export has NCCL's sizes too.
                self._traces[read.path] = other
        self._repeats.append(entry.path)

    def _read(self, entry: Entry, family: Path) -> None:
        if isinstance(entry.form, InputError):
            raise entry.form
        if entry.form == Form.NSYS_CSV:
            from gpuprobe.readers.nsys_csv.tables import read_tables

            self._tables += read_tables(entry.path, family)
            return
        if entry.form == Form.SERVER_LOG:
            # A copy, compressed or not, is no second log.
            if (state := server_log.read(entry.path)) in self._logs.values():
                self._repeats.append(entry.path)
            else:
                self._logs[entry.path] = state
            self._named_logs += [state] * entry.is_named
            return
        self._traces[entry.path] = read_file(entry.path, entry.form)
        if entry.form == Form.NSYS_REPORT:
            self._reports.append(entry.path)

    def require_a_trace(self, given: Path, files: Sequence[Path]) -> None:
        errors = [self._unread[key] for key in map(identity, files) if key in self._unread]
        if len(errors) < len(files) or not given.is_dir():
            return
        for kind in AbsentTraceError, ResultFileError:
            for error in errors:
                if isinstance(error, kind):
                    raise error
        held = f"only {some_of([error.path.name for error in errors])}" if errors else "nothing"
        raise ForeignFileError(given, f"the folder holds no trace, {held}")

    def merged(self, decode_paths: log_matching.DecodePaths) -> Trace:
        self._drop_reports_of_exports()
        self._adopt_tables()
        absent = [error for error in self._unread.values() if isinstance(error, AbsentTraceError)]
        if self._traces or not self._logs:
            merged = merge(self._traces)
            found = [path for path, log in self._logs.items() if log not in self._named_logs]
            log_matching.adopt(merged, self._logs, found, decode_paths)
        elif absent:
            raise absent[0]
        else:
            merged = server_log.trace_of(self._logs)
        foreign = [error.path.name for error in self._unread.values() if error not in absent]
        if absent:
            merged.lacks_processes = True
            names = some_of([error.path.name for error in absent])
            merged.caveats.insert(
                0,
                f"Ranks may be missing, since no trace could be read from {names}. "
                f"{absent[0].path.name}: {absent[0].cause}; {absent[0].remedy}.",
            )
        merged.caveats += self._caveats
        if self._repeats:
            names = some_of([path.name for path in self._repeats])
            merged.caveats.append(
                f"These files were skipped because they repeat a trace that was read: {names}."
            )
        if foreign:
            merged.caveats.append(
                f"These files were skipped because they are not traces: {some_of(foreign)}."
            )
        return merged

    def _drop_reports_of_exports(self) -> None:
        """Those whose names did not give them away."""
        exports = [trace for path, trace in self._traces.items() if path not in self._reports]
        known = [_fingerprint(trace) for trace in exports] if self._reports else []
        for path in self._reports:
            if known and _fingerprint(self._traces[path]) in known:
                del self._traces[path]
                self._repeats.append(path)

    def _adopt_tables(self) -> None:
        if not self._tables:
            return
        from gpuprobe.readers.nsys_csv import convert

        richer = {p: t for p, t in self._traces.items() if any(q.used_gpu for q in t.processes)}
        if not richer:
            self._traces[self._tables[0].path] = convert.convert(self._tables)
            return
        for table in self._tables:
            if not any(convert.may_repeat(table, trace) for trace in richer.values()):
                raise InputError(
                    table.path,
                    f"it does not match {next(iter(richer))}, and a CSV has no host or date to "
                    "show whether it is a second run or another part of the same one",
                    "give it alone, or give the report that it was made from",
                )
        self._repeats += dict.fromkeys(table.path for table in self._tables)


def _fingerprint(trace: Trace) -> list[tuple[object, ...]]:
    return [(p.host, p.pid, p.device, event_times(p)) for p in trace.processes]
