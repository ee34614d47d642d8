"""Runs the analysis: a table of steps for each rank."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuprobe.analysis.steps.absent_ranks import why_ranks_are_absent
from gpuprobe.analysis.steps.budget import BUDGET_COLUMNS, Bounds, analyse_budget, step_bounds
from gpuprobe.analysis.steps.collectives import RankCollectives, split_collectives
from gpuprobe.analysis.steps.durations import duration_columns
from gpuprobe.analysis.steps.folded import Rows, counting_columns, folded_rows, interleave
from gpuprobe.analysis.steps.inference import infer_markers
from gpuprobe.analysis.steps.inference.outside import Outside, work_outside
from gpuprobe.analysis.steps.launches import Work, join
from gpuprobe.analysis.steps.markers import choose_markers, indexes_of
from gpuprobe.analysis.steps.peers import pace_groups
from gpuprobe.analysis.steps.replay import Replay, analyse_replay
from gpuprobe.analysis.steps.unrecognised import has_peers, maybe_communication
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.selection import Choice
from gpuprobe.model.step_fields import INFERRED, Evidence, StepKind, StepPath, WindowCause
from gpuprobe.model.trace import Markers, PastStart, Process, Trace
from gpuprobe.model.wall_clock import unix_times
from gpuprobe.util.columns import LATEST, UNKNOWN, Bools, Ints, at, blocks, constant, distinct, find
from gpuprobe.util.errors import GpuprobeError
from gpuprobe.util.time_of_day import iso_time
from gpuprobe.util.words import ranks_text

# The fields of a row, in order. Scripts depend on them: add at the end.
ROW_FIELDS = (
    *("rank", "index", "kind", "requests", "tokens", "padded_tokens"),
    *("path", "draft_path", "declared_path", "reason", "evidence"),
    *("graph_launches", "kernel_launches", "collectives", "collectives_in_graph"),
    *("allreduces", "allreduce_bytes", "allreduce_ns", "period_ns", "edge", "wall_ns"),
    *BUDGET_COLUMNS,
    *("captured_launches", "allreduce_transfer_ns", "allreduce_wait_ns", "allreduces_last"),
    "synthetic",
    *("target_graph_launches", "target_kernel_launches"),
    *("draft_graph_launches", "draft_kernel_launches", "traced"),
    *("collectives_matched", "collectives_last"),
    *("time", "duration_ns", "traced_for"),
    "context_tokens",
    "maybe_comm_ns",
)


@dataclass(frozen=True)
class Rank:
    number: int
    process: Process
    work: Work
    steps: dict[str, Ints]  # a column for each of ROW_FIELDS, and some more
    places: Ints  # for each row of `steps`, its step as `work` numbers them
    has_draft_model: bool  # by the engine's word
    # These have an entry for each step as `work` numbers them, whether or not it has a row.
    markers: Markers
    bounds: Bounds
    identified: Bools  # all its kernels were
    has_peers: bool | None  # with which its steps should exchange data
    met: set[frozenset[int]]  # the sets of ranks with which its collectives were matched
    pace_group: int  # shared by the ranks that wait for each other, directly or through others
    split: tuple[Ints, Ints]  # the operations that were matched across ranks, and their transfer
    folded: Rows | None = None  # the chosen steps that have no row of their own

    @cached_property
    def counted(self) -> "Rank":
        """With the folded rows among its own, so that by `count` it holds every chosen step."""
        if self.folded is None:
            return self
        steps, places = interleave(self.steps, self.places, self.folded)
        return replace(self, steps=steps, places=places, folded=None)

    def count(self, rows: Bools) -> int:
        """Of the steps that these rows stand for."""
        return int(self.steps["count"].sum(where=rows))

    @property
    def step_count(self) -> int:
        return len(self.places) + (0 if self.folded is None else int(self.folded["count"].sum()))

    @property
    def is_single(self) -> Bools:
        return self.places != UNKNOWN

    @property
    def stretch(self) -> Ints:
        """A number that single steps share unless steps that were not read lie between them."""
        gaps = self.process.resumed_at if self.process.folded else []
        return np.searchsorted(gaps, self.steps["start"], "right")

    @property
    def finished(self) -> Bools:
        """For each step as `work` numbers them: whether it closed, and is not other work."""
        return self.markers.closed == 1

    @property
    def not_empty(self) -> Bools:
        return _not_empty(self.steps["kind"], self.steps["path"])

    @property
    def silent(self) -> Bools:
        """Steps whose kind says that they had work, and in which no launch was seen."""
        has_work = np.isin(self.steps["kind"], (StepKind.DECODE, StepKind.PREFILL, StepKind.MIXED))
        return has_work & (self.steps["path"] == StepPath.EMPTY)

    @cached_property
    def outside_steps(self) -> Outside:
        """Only where steps were inferred."""
        return work_outside(self.work, self.finished)

    @cached_property
    def allreduce_ranks(self) -> int | None:
        """Among how many ranks its allreduces run, if the input records that alike for them all."""
        used = distinct(self.work.operations.group[self.work.collective == Collective.ALLREDUCE])
        sizes = {0 if i == UNKNOWN else len(self.process.groups[i].ranks) for i in used.tolist()}
        return sizes.pop() or None if len(sizes) == 1 else None

    def target_launches(self, kind: str) -> Ints:
        """Of `graph` or `kernel`: the whole step's, unless a draft model's were told apart."""
        own = self.steps[f"target_{kind}_launches"]
        return np.where(own == UNKNOWN, self.steps[f"{kind}_launches"], own)

    def transfer_of(self, operations: Ints) -> Ints:
        """UNKNOWN where it was not told from waiting."""
        rows, transfer = self.split
        return at(transfer, find(rows, operations))

    def take(self, rows: Bools) -> "Rank":
        """Only these, and no folded rows."""
        steps = {name: column[rows] for name, column in self.steps.items()}
        return replace(self, steps=steps, places=self.places[rows], folded=None)

    def words(self) -> dict[str, dict[Any, Any]]:
        """What the numbers mean, in the fields that are not counts. Any other is not known."""
        paths = {path: path.label for path in StepPath}
        reasons = np.unique(self.steps["reason"]).tolist()
        return {
            "kind": {kind: kind.label for kind in StepKind},
            "path": paths,
            "draft_path": paths,
            "declared_path": paths | {StepPath.UNKNOWN: None},
            "reason": {i: self.process.names[i] for i in reasons if i != UNKNOWN},
            "traced_for": {cause: cause.label for cause in WindowCause},
            "evidence": {evidence: evidence.label for evidence in Evidence if evidence},
            **{name: {0: False, 1: True} for name in ("edge", "synthetic", "traced")},
        }

    def rows(self) -> Iterator[dict[str, Any]]:
        words = self.words()

        def values(name: str, rows: slice) -> Iterator[Any]:
            numbers = self.steps[name][rows].tolist()
            if name == "time":
                return (None if number == UNKNOWN else iso_time(number) for number in numbers)
            if name in words:
                return map(words[name].get, numbers)
            return (None if number == UNKNOWN else number for number in numbers)

        for rows in blocks(len(self.places)):
            for row in zip(*(values(name, rows) for name in ROW_FIELDS), strict=True):
                yield dict(zip(ROW_FIELDS, row, strict=True))


class EarlierStart(NamedTuple):
    past: PastStart
    analysis: "Analysis | None" = None  # of its chosen steps
    outline: Trace | None = None
    problem: str | None = None  # why it cannot be read


@dataclass(frozen=True)
class Analysis:
    trace: Trace
    step_source: str | None
    ranks: list[Rank]  # those that were asked for, with the steps that were
    all_ranks: list[Rank]  # with all their steps
    missing_ranks: list[int]
    why_ranks_are_absent: str | None  # where there is no world size to say which
    choice: Choice
    ranks_were_renumbered: bool
    groups_were_guessed: bool
    bystanders: list[Process]  # they used a GPU, and are not among the engine's workers
    # Those within the choice, read one at a time.
    earlier_starts: Callable[[], Iterable[EarlierStart]] = tuple
    # Of a long recording: reads the step of one index, with its timing window if that is kept.
    read_step: Callable[[int], "Analysis | None"] | None = None
    # What the user named, without folders.
    inputs: tuple[str, ...] = ()
    given_model: str | None = None

    @property
    def ranks_were_chosen(self) -> bool:
        return bool(self.choice.ranks)

    @property
    def lacks_ranks(self) -> bool:
        return bool(self.missing_ranks or self.why_ranks_are_absent)

    @property
    def lacks_processes(self) -> bool:
        """A recording that ends early may have lost all that would have made it a rank."""
        ranks = {id(rank.process) for rank in self.all_ranks}
        cut_short = (p for p in self.trace.processes if p.ends_early and id(p) not in ranks)
        return self.trace.lacks_processes or any(cut_short)

    def only(self, numbers: Collection[int]) -> "Analysis":
        present = [rank.number for rank in self.all_ranks]
        if absent := set(numbers) - set(present):
            held = ranks_text(present) if present else "no rank"
            raise GpuprobeError(f"--rank: the input has no {ranks_text(absent)}; it has {held}")
        chosen = [rank for rank in self.all_ranks if rank.number in numbers]
        return replace(self, ranks=chosen, choice=Choice(ranks=tuple(numbers)))

    def match_collectives(self) -> dict[int, RankCollectives]:
        """By rank. It is worked out again, since few uses need it and it is large to keep."""
        found = {
            rank.number: RankCollectives(
                rank.number, rank.process, rank.markers, rank.work, rank.identified
            )
            for rank in self.all_ranks
        }
        split_collectives(list(found.values()), self.lacks_ranks, self.trace)
        return found


def analyse(trace: Trace, step_pattern: re.Pattern[str] | None = None) -> Analysis:
    source, all_markers = choose_markers(trace.processes, step_pattern)
    members, bystanders = _workers(list(zip(trace.processes, all_markers, strict=True)))
    numbers, renumbered = rank_numbers([process for process, _ in members])
    members = [members[index] for index in np.argsort(numbers)]
    numbers.sort()
    missing = sorted(set(range(trace.world_size or 0)) - set(numbers))

    processes = [process for process, _ in members]
    works = [join(process, imply_calls=source is None) for process in processes]
    if source is None and any(map(len, inferred := infer_markers(processes, works))):
        source, members = INFERRED, list(zip(processes, inferred, strict=True))
    members = [(process, _within_captures(process, markers)) for process, markers in members]
    works = [work.in_steps(markers) for work, (_, markers) in zip(works, members, strict=True)]
    replays = [analyse_replay(*member, work) for member, work in zip(members, works, strict=True)]
    collectives = [
        RankCollectives(
            number, *member, work, replay.timed & (replay.columns["collectives"] != UNKNOWN)
        )
        for number, member, work, replay in zip(numbers, members, works, replays, strict=True)
    ]
    absent = why_ranks_are_absent(trace, works)
    guessed = split_collectives(collectives, bool(missing or absent), trace)
    met = (ranks for found in collectives for ranks in found.met)
    paces = pace_groups(dict(zip(numbers, processes, strict=True)), met)
    ranks = [
        _finish_rank(
            numbers[i],
            trace,
            *member,
            works[i],
            replays[i],
            collectives[i],
            paces[numbers[i]],
            has_peers(trace, len(members), processes[i]),
        )
        for i, member in enumerate(members)
    ]
    return Analysis(
        trace=trace,
        step_source=source,
        ranks=ranks,
        all_ranks=ranks,
        missing_ranks=missing,
        why_ranks_are_absent=absent,
        choice=Choice(),
        ranks_were_renumbered=renumbered,
        groups_were_guessed=guessed,
        bystanders=bystanders,
    )


def _capture_of(process: Process, markers: Markers) -> Ints:
    return np.searchsorted(process.resumed_at, markers.start, side="right")


def _within_captures(process: Process, markers: Markers) -> Markers:
    """A capture's last label must not own the first calls of the next."""
    next_capture = np.array([*process.resumed_at, LATEST])[_capture_of(process, markers)]
    return replace(markers, end=np.minimum(markers.end, next_capture))


def _workers(
    candidates: list[tuple[Process, Markers]],
) -> tuple[list[tuple[Process, Markers]], list[Process]]:
    # An engine names its workers. Its front end may use a GPU too, to prepare images.
    engine_knows = any(process.group is not None for process, _ in candidates)
    workers, bystanders = [], []
    for process, markers in candidates:
        did_work = process.used_gpu or len(markers) > 0
        is_worker = process.group is not None if engine_knows else did_work
        if is_worker:
            workers.append((process, markers))
        elif process.used_gpu:
            bystanders.append(process)
    return workers, bystanders


def rank_numbers(processes: list[Process]) -> tuple[list[int], bool]:
    """Also whether the source's own numbers had to be set aside."""
    given = [process.rank for process in processes if process.rank is not None]
    clash = len(set(given)) < len(given)
    numbers = [None if clash else process.rank for process in processes]
    free = (number for number in range(2 * len(processes)) if clash or number not in given)
    places = [(p.host or "", p.pid or 0, p.device or 0) for p in processes]
    for index in sorted(range(len(processes)), key=places.__getitem__):
        if numbers[index] is None:
            numbers[index] = next(free)
    return [number or 0 for number in numbers], clash


def _not_empty(kind: Ints, path: Ints) -> Bools:
    # An empty step may still launch a kernel, to tidy up after finished requests.
    return (kind != StepKind.EMPTY) & (path != StepPath.EMPTY)


def _in_first_window(process: Process, index: Ints, traced: Ints) -> Ints:
    """A sampled recording's first window holds the server's coldest steps."""
    if not (process.recording and process.recording.timing == "sampled"):
        return constant(0, len(index))
    unbroken = (traced == 1) & (np.diff(index, prepend=-1) == 1)
    return np.logical_and.accumulate(unbroken).astype(np.int8)


def _finish_rank(
    number: int,
    trace: Trace,
    process: Process,
    markers: Markers,
    work: Work,
    replay: Replay,
    collectives: RankCollectives,
    pace_group: int,
    peers: bool | None,
) -> Rank:
    # A step that the source ended in lacks launches, and would look eager and short.
    closed = markers.closed == 1
    empty = ~_not_empty(markers.kind, replay.columns["path"])
    transfer = collectives.transfer_of_operations()
    resumes = np.diff(_capture_of(process, markers), prepend=0) > 0
    periods = np.append(np.where(resumes[1:], UNKNOWN, np.diff(markers.start)), UNKNOWN)
    bounds = step_bounds(markers, work, replay.timed & closed, empty, resumes)
    copied = (
        *("kind", "requests", "tokens", "padded_tokens", "context_tokens"),
        *("declared_path", "reason"),
        *("traced", "traced_for", "number", "start", "request_waiting"),
    )
    columns = {
        **{name: getattr(markers, name) for name in copied},
        **replay.columns,
        **collectives.columns(replay.columns["allreduces"]),
        **analyse_budget(markers, work, bounds, transfer),
        "period_ns": np.where(markers.period == UNKNOWN, periods[: len(markers)], markers.period),
        "time": unix_times(process, markers.start),
    }
    columns["maybe_comm_ns"] = maybe_communication(work, process, peers, columns)
    columns |= duration_columns(
        markers, work, bounds.timed, resumes, columns["wall_ns"], columns["period_ns"]
    )
    count = int(closed.sum())
    steps = {name: values[closed] for name, values in columns.items()} | {
        "rank": constant(number, count),
        "index": indexes_of(markers.index[closed]),
        "synthetic": constant(trace.synthetic, count),
    }
    steps |= counting_columns(steps)
    steps["cold"] = _in_first_window(process, steps["index"], steps["traced"])
    return Rank(
        number=number,
        process=process,
        work=work,
        steps=steps,
        places=np.flatnonzero(closed),
        has_draft_model=trace.has_draft_model,
        markers=markers,
        bounds=bounds,
        identified=collectives.identified,
        has_peers=peers,
        met=collectives.met,
        pace_group=pace_group,
        split=(split := np.flatnonzero(transfer != UNKNOWN), transfer[split]),
        folded=folded_rows(process),
    )
