"""What nccl-tests prints, in its layouts from 2.0 on. A file may hold several runs."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuprobe.model.floor import bus_bandwidth
from gpuprobe.util.masking import mask_text

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# NCCL logs into the middle of rows, and its host's name then runs on from the last cell.
_NCCL_MESSAGE = re.compile(r"(?:\[-?\d{1,4}\] (?:\S{1,200} ){0,2})?NCCL (?:INFO|WARN|version) ")
_NCCL_PROCESS = re.compile(r":\d{1,9}:\d{1,9} $")
_NCCL_TIME = re.compile(r"\[\d[\d :.TZ+-]{7,40}\] (?=\S*$)")
_LAST_CELL = re.compile(r"\de[+-]\d\d|-?\d+(?![\d.-])|N/A|-?nan|inf|sum|none")
_TYPE = r"u?int\d+|half|float|double|bfloat16|f8e\dm\d"
# Searched for, since mpirun, srun and kubectl put their own words before each line.
_ROW = re.compile(rf"(?<![\w.,])(\d{{1,15}})\s+(\d{{1,15}})\s+({_TYPE})\s+(\S.*)")
# The rest of a row, on a later line: a time, two bandwidths and the check.
_HALF = re.compile(r"(?<!\S)(?:\d[\d.e+]{0,12}\s+){3}(?:\d[\d.e+-]{0,12}|N/A|-?nan|inf)(?!\S)")
# What is left of a row whose first cells are damaged: a time and two bandwidths.
_TIMINGS = re.compile(r"\d\s{1,20}\d{1,9}\.\d\d\s{1,20}\d{1,9}\.\d\d\s")
_RANK = re.compile(r"#\s+Rank\s+(\d{1,9})\s+(?:Group\s+(\d+)\s+)?Pid\s+\d+\s+on\s+(\S+)")
_HEADER = re.compile(r"(?<!\w)size\s+count\s+type\s+(.*busbw.*)")
_PROGRAM = re.compile(r"Collective test starting:\s*(\S+)")
_VERDICT = re.compile(r"Out of bounds values\s*:\s*(\d+)")
_AVERAGE = re.compile(r"Avg bus bandwidth\s*:\s*(\S+)\s*(FAILED)?")
_FAILURE = re.compile(r"Test (?:(?:NCCL |CUDA )?failure|timeout \(\d+s\)) \S+:\d+.*")
_SIGNS = ("nThread", "busbw", "Collective test", "Out of bounds v", "Avg bus", "Test ")
_SIGN_OF_A_ROW = re.compile(rf" (?:{_TYPE})\s+(?:sum|none)\s")
_NUMBER = re.compile(r"\d{1,15}(\.\d{1,9})?(e[+-]?\d{1,3})?")
# With two decimals it is a time or a bandwidth, which stray text has moved along.
_CHECK = re.compile(rf"(?!\d+\.\d\d$){_NUMBER.pattern}|-?nan|inf")
_HALF_COLUMNS = ["time", "algbw", "busbw", "check"]
_TYPE_BYTES = {"half": 2, "float": 4, "double": 8}
_HALF_A_DIGIT = 0.0051  # Bandwidths have two decimals.
# Old versions print the largest difference from the true sum, to one digit, and allow this much
# for each further rank.
_ROUNDING = {"half": 1e-2, "bfloat16": 1e-2, "float": 1e-5, "double": 1e-12}
_ONE_DIGIT, _BELOW_ONE = 1.5, 0.95
_MOST_RANKS, _LONGEST_LINE, _LONGEST_TEXT = 1024, 1000, 300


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
    rows: list[Row] = field(default_factory=list)  # of allreduces, out of place and in place alike
    damaged_rows: int = 0
    other_collective: bool = False
    last_bytes: int | None = None  # of the last row that has a result
    checked_rows: int = 0
    wrong_sums: bool = False
    wrong_bytes: list[int] = field(default_factory=list)  # the sizes, where the rows show them
    failures: list[str] = field(default_factory=list)  # in its own words
    has_ended: bool = False

    @property
    def has_rows(self) -> bool:
        return bool(self.rows or self.damaged_rows or self.other_collective)

    def option(self, name: str) -> int | None:
        found = re.search(rf"{name}: (\d{{1,9}})", self.options)
        return int(found[1]) if found else None

    def ranks(self) -> int | None:
        """A table pasted without its list of devices may still give them away."""
        if self.members:
            return len(self.members)
        fitting = [n for n in range(1, _MOST_RANKS) if all(row.fits(n) for row in self.rows)]
        return fitting[0] if len(fitting) == 1 else None


def list_runs(text: str) -> list[Run]:
    reader = RunReader()
    reader.feed(_COLOUR.sub("", text))
    return reader.finish()


class RunReader:
    """For one file, in blocks of whole lines."""

    def __init__(self) -> None:
        self._runs = [Run()]
        self._open: tuple[int, int, str, list[str]] | None = None  # a row that may go on
        self._hosts: set[str] = set()

    @property
    def has_found(self) -> bool:
        return self._open is not None or self._runs != [Run()]

    def feed(self, lines: str) -> None:
        if self.has_found or any(sign in lines for sign in _SIGNS) or _SIGN_OF_A_ROW.search(lines):
            for line in lines.splitlines():
                self._read(self._without_nccls_message(line[:_LONGEST_LINE]))

    def finish(self) -> list[Run]:
        self._close_row()
        return [run for run in self._runs if run != Run()]

    def _without_nccls_message(self, line: str) -> str:
        if "NCCL " not in line or not (message := _NCCL_MESSAGE.search(line)):
            return line
        before = line[: message.start()]
        if not (process := _NCCL_PROCESS.search(before)):
            return before
        before, gap, word = _NCCL_TIME.sub("", before[: process.start()]).rpartition(" ")
        if hosts := [host for host in self._hosts if word.endswith(host)]:
            return before + gap + word.removesuffix(max(hosts, key=len))
        if word and not gap:
            self._hosts.add(word)
        # Of a name that may begin with digits, only a zero can be told from the cell before it.
        cell = _LAST_CELL.match(word)
        kept = "0" if word[:1] == "0" and word[1:3] != "e+" else cell[0] if cell else ""
        return before + gap + kept if gap else ""

    def _read(self, line: str) -> None:
        program, has_options = _PROGRAM.search(line), "nThread" in line and "nGpus" in line
        rank, header = _RANK.search(line), _HEADER.search(line)
        verdict, average = _VERDICT.search(line), _AVERAGE.search(line)
        row, failure = _ROW.search(line), _FAILURE.search(line)
        begins = program or has_options or rank or header
        if begins or verdict or average or row:
            self._close_row()
        run = self._runs[-1]
        is_over = run.has_rows or run.has_ended or run.columns
        if program or (has_options and run.options) or (begins and is_over):
            self._runs.append(run := Run())
        if failure:
            run.failures.append(mask_text(failure[0].strip())[:_LONGEST_TEXT])
        elif program:
            run.program = program[1]
        elif has_options:
            run.options = line
        elif rank:
            self._hosts.add(rank[3])
            if not int(rank[2] or 0):
                run.members.add(rank[1])
                run.hosts.add(rank[3])
        elif header:
            run.columns = header[1].split()
        elif verdict:
            run.has_ended = True
            run.wrong_sums |= bool(verdict[1].strip("0"))
        elif average:
            run.has_ended = True
            if average[2]:
                run.failures.append(f"{average[1][:20]} GB/s is below NCCL_TESTS_MIN_BW")
        elif row and (run.columns or _SIGN_OF_A_ROW.search(line) or _HALF.search(row[4])):
            self._open = int(row[1]), int(row[2]), row[3], row[4].split()
        elif not self._continues_row(line) and run.columns and _TIMINGS.search(line):
            run.damaged_rows += 1

    def _continues_row(self, line: str) -> bool:
        if not self._open or not (half := _HALF.search(line)):
            return False
        cells, more = self._open[3], line[half.start() :].split()
        # The time of day, which -S adds, is two cells under one title.
        if len(cells + more) > len(_columns(self._runs[-1], cells)) + 1:
            return False
        cells += more
        return True

    def _close_row(self) -> None:
        if self._open:
            _add_row(self._runs[-1], *self._open)
        self._open = None


def _columns(run: Run, cells: list[str]) -> list[str]:
    if run.columns:
        return run.columns
    has_operation = cells[0].isalpha()
    has_root = "-1" in cells[:2] or (len(cells) - has_operation) % len(_HALF_COLUMNS) == 1
    return ["redop"] * has_operation + ["root"] * has_root + _HALF_COLUMNS * 2


def _add_row(run: Run, size: int, count: int, type_name: str, cells: list[str]) -> None:
    run.has_ended = False
    # A damaged space joins two cells, and a time would then be read as a count of wrong sums.
    if not "".join(cells).isprintable():
        run.damaged_rows += 1
        return
    columns = _columns(run, cells)
    starts = [at for at, name in enumerate(columns) if name in ("time", "cputime")]
    rows: list[Row | None] = []
    checks: list[bool] = []
    for start in (at for at in starts if at < len(cells)):
        check = "".join(cells[start + 3 : start + 4])
        if is_number := bool(_CHECK.fullmatch(check)):
            checks.append(float(check) <= _allowed(run, type_name))
        if is_whole := is_number or check == "N/A":
            run.last_bytes = size
        rows.append(_timed_row(size, cells[start : start + 3]) if is_whole else None)
    # Some versions print 0, and not N/A, where they have not looked.
    run.checked_rows += bool(checks and size and run.option("validation") != 0)
    if not all(checks):
        run.wrong_sums = True
        run.wrong_bytes.append(size)

    bits = re.search(r"\d+", type_name)
    element = int(bits[0][:3]) // 8 if bits else _TYPE_BYTES[type_name]
    named = dict(zip(columns, cells, strict=False))
    is_sum = named.get("redop") == "sum" and named.get("root", "-1") == "-1"  # A reduce has a root.
    if not is_sum or size != count * element:  # Gathers and scatters count one rank's part.
        run.other_collective = True
        run.damaged_rows += is_sum  # if the run proves to be an allreduce after all
    elif size:
        run.rows += filter(None, rows)
        run.damaged_rows += not (rows and all(rows))


def _allowed(run: Run, type_name: str) -> float:
    """The largest value of the check that is no fault. One wrong value is always above it."""
    if "#wrong" in run.columns:
        return 0
    others = (len(run.members) or _MOST_RANKS) - 1
    allowed = _ONE_DIGIT * _ROUNDING.get(type_name, 0) * others
    return allowed if run.members and run.columns else min(allowed, _BELOW_ONE)


def _timed_row(size: int, cells: list[str]) -> Row | None:
    if len(cells) < 3 or not all(map(_NUMBER.fullmatch, cells)) or not float(cells[0]):
        return None
    microseconds, algorithm, bus = map(float, cells)
    # A time that is too long for its column keeps two digits.
    if abs(size / (microseconds * 1e3) - algorithm) > _HALF_A_DIGIT + 0.05 * algorithm:
        return None
    return Row(size, microseconds * 1e3, algorithm, bus)
