"""The table that nccl-tests prints, in its layouts from 2.0 on. A file may hold several runs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gpuprobe.errors import InputError
from gpuprobe.floor import Floor, Point, bus_bandwidth
from gpuprobe.words import counted

ACCEPTED = "give the JSON of `gpuprobe allreduce -o FILE`, or the output of `all_reduce_perf`"

# NCCL logs into the middle of rows. Taking out the message and its line break mends them.
_NCCL_LOG = re.compile(
    r"[A-Za-z][\w.-]{0,80}:\d{1,9}:\d{1,9} \[\d{1,4}\] (?:\S{1,200} )?NCCL (?:INFO|WARN).*\n"
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Searched for, since mpirun, srun and kubectl put their own words before each line.
_ROW = re.compile(
    r"(?<![\w.,])(\d{1,15})\s+(\d{1,15})\s+(u?int\d+|half|float|double|bfloat16|f8e\dm\d)\s+(\S.*)"
)
# What is left of a row whose first cells are damaged: a time and two bandwidths.
_TIMINGS = re.compile(r"\d\s{1,20}\d{1,9}\.\d\d\s{1,20}\d{1,9}\.\d\d\s")
_RANK = re.compile(r"#\s+Rank\s+(\d{1,9})\s+(?:Group\s+(\d+)\s+)?Pid\s+\d+\s+on\s+(\S+)")
_HEADER = re.compile(r"#\s+size\s+count\s+type\s+(.*)")
_PROGRAM = re.compile(r"Collective test starting:\s*(\S+)")
_FAILED = re.compile(r"Out of bounds values\s*:\s*[1-9]")
_NUMBER = re.compile(r"\d{1,15}(\.\d{1,9})?(e[+-]?\d{1,2})?")
_TYPE_BYTES = {"half": 2, "float": 4, "double": 8}
_HALF_A_DIGIT = 0.0051  # Bandwidths have two decimals.
# Old versions print the largest difference from the true sum, which rounding keeps below this.
_LARGEST_ROUNDING = 0.5
_MOST_RANKS = 1024


class Row(NamedTuple):
    bytes: int
    ns: float
    algorithm_gb_per_s: float
    bus_gb_per_s: float

    def fits(self, ranks: int) -> bool:
        """Whether its bus bandwidth is that of an allreduce of so many ranks."""
        factor = bus_bandwidth(1, 1, ranks)
        slack = _HALF_A_DIGIT * (1 + factor) + 2e-4 * self.bus_gb_per_s
        return abs(self.algorithm_gb_per_s * factor - self.bus_gb_per_s) <= slack


@dataclass
class Run:
    program: str | None = None
    options: str = ""
    members: set[str] = field(default_factory=set)  # the ranks of the first group
    hosts: set[str] = field(default_factory=set)
    columns: list[str] = field(default_factory=list)  # those after `type`
    rows: list[Row] = field(default_factory=list)  # out of place and in place alike
    damaged_rows: int = 0
    other_collective: bool = False
    wrong_sums: bool = False
    unchecked: bool = False

    def option(self, name: str) -> int:
        found = re.search(rf"{name}: (\d{{1,9}})", self.options)
        return int(found[1]) if found else 0

    def ranks(self) -> int | None:
        """A table pasted without its list of devices may still give them away."""
        if self.members:
            return len(self.members)
        fitting = [n for n in range(2, _MOST_RANKS) if all(row.fits(n) for row in self.rows)]
        return fitting[0] if len(fitting) == 1 else None

    def objection(self) -> tuple[str, str] | None:
        """Why it is no floor, and the remedy."""
        allreduce = "run `all_reduce_perf`"
        if self.program and "all_reduce" not in self.program:
            return f"it is the output of {self.program}, another collective", allreduce
        if self.wrong_sums:
            return "its sums were wrong, so its times mean nothing", "see `gpuprobe doctor`"
        if self.other_collective and not self.rows:
            return "its rows are not those of an allreduce that sums", allreduce
        if "cputime" in self.columns or self.option("agg iters") > 1:
            return "it times the host or groups of calls", "run it without -C and -m"
        if not self.rows:
            return "its rows are cut short or do not add up", "save the output again, unchanged"
        if (ranks := self.ranks()) is None:
            return "it does not say how many ranks ran", "give the whole output, with its # lines"
        if ranks == 1:
            return "it lists one rank, which exchanges nothing", "run it with -g for each GPU"
        if not all(row.fits(ranks) for row in self.rows):
            return f"its bus bandwidth is not that of an allreduce of {ranks} ranks", allreduce
        return None


def read_nccl_tests(path: Path, text: str) -> Floor:
    runs = [run for run in list_runs(text) if run.rows or run.damaged_rows or run.other_collective]
    if not runs:
        raise InputError(path, "it holds no table of timings", ACCEPTED)
    judged = [(run, run.objection()) for run in runs]
    objections = [objection for _, objection in judged if objection]
    if not (good := [run for run, objection in judged if not objection]):
        raise InputError(path, *objections[0])
    notes = [
        f"Left out, {counted(objections.count(objection), 'run')} of {len(runs)}: {objection[0]}."
        for objection in dict.fromkeys(objections)
    ]
    if damaged := sum(run.damaged_rows for run in good):
        notes.append(f"Left out as damaged: {counted(damaged, 'row')}.")
    if any(run.unchecked for run in good):
        notes.append("The benchmark did not check its sums.")
    if any(run.ranks() == 2 and not run.program for run in good):
        notes.append("It names no program, and with two ranks `sendrecv_perf` looks the same.")
    points = [
        Point(ranks, row.bytes, "graph" if run.option("graph") else "eager", row.ns)
        for run in good
        if (ranks := run.ranks())
        for row in run.rows
    ]
    return Floor("nccl-tests", points, sorted({h for run in good for h in run.hosts}), notes)


def list_runs(text: str) -> Iterator[Run]:
    run = Run()
    for line in _NCCL_LOG.sub("", _COLOUR.sub("", text)).splitlines():
        program, has_options = _PROGRAM.search(line), "nThread" in line and "nGpus" in line
        has_rows = run.rows or run.damaged_rows or run.other_collective
        rank, header = _RANK.search(line), _HEADER.search(line)
        if (
            program
            or (has_options and run.options)
            or (has_rows and (has_options or rank or header))
        ):
            yield run
            run = Run()
        if program:
            run.program = program[1]
        elif has_options:
            run.options = line
        elif rank and not int(rank[2] or 0):
            run.members.add(rank[1])
            run.hosts.add(rank[3])
        elif header:
            run.columns = header[1].split()
        elif _FAILED.search(line):
            run.wrong_sums = True
        elif row := _ROW.search(line):
            _add_row(run, int(row[1]), int(row[2]), row[3], row[4].split())
        elif run.columns and _TIMINGS.search(line):
            run.damaged_rows += 1
    yield run


def _add_row(run: Run, size: int, count: int, type_name: str, cells: list[str]) -> None:
    # A damaged space joins two cells, and a time would then be read as a count of wrong sums.
    if not "".join(cells).isprintable():
        run.damaged_rows += 1
        return
    bits = re.search(r"\d+", type_name)
    element = int(bits[0][:3]) // 8 if bits else _TYPE_BYTES[type_name]
    columns = run.columns or [
        "redop",
        *(["root"] if "-1" in cells[1:2] else []),
        *("time", "algbw", "busbw", "error") * 2,  # One wrong value is above the limit too.
    ]
    named = dict(zip(columns, cells, strict=False))
    is_sum = named.get("redop") == "sum" and named.get("root", "-1") == "-1"  # A reduce has a root.
    if not is_sum or size != count * element:  # Gathers and scatters count one rank's part.
        run.other_collective = True
        run.damaged_rows += is_sum  # if the run proves to be an allreduce after all
        return
    starts = [at for at, name in enumerate(columns) if name in ("time", "cputime")]
    rows: list[Row | None] = []
    for start in (at for at in starts if at < len(cells)):
        part = dict(zip(columns[start : start + 4], cells[start:], strict=False))
        check = part.get("#wrong") or part.get("error") or ""
        limit = 0 if "#wrong" in part else _LARGEST_ROUNDING
        run.unchecked |= check == "N/A"
        is_number = bool(_NUMBER.fullmatch(check)) or check in ("nan", "-nan", "inf")
        run.wrong_sums |= is_number and not float(check) <= limit
        is_whole = is_number or check == "N/A"
        rows.append(_timed_row(size, cells[start : start + 3]) if is_whole else None)
    if size:
        run.rows += filter(None, rows)
        run.damaged_rows += not (rows and all(rows))


def _timed_row(size: int, cells: list[str]) -> Row | None:
    if len(cells) < 3 or not all(map(_NUMBER.fullmatch, cells)) or not float(cells[0]):
        return None
    microseconds, algorithm, bus = map(float, cells)
    # A time that is too long for its column keeps two digits.
    if abs(size / (microseconds * 1e3) - algorithm) > _HALF_A_DIGIT + 0.05 * algorithm:
        return None
    return Row(size, microseconds * 1e3, algorithm, bus)
