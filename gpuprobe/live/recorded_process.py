"""Follows one process's recording."""

from pathlib import Path

import numpy as np

from gpuprobe.analysis.steps import analyse
from gpuprobe.columns import LATEST, Ints, distinct
from gpuprobe.live.pulse import Pulse
from gpuprobe.live.recorded_steps import PATIENCE_NS, StepTally
from gpuprobe.readers.facts import Facts, merge_facts
from gpuprobe.readers.recording import loss_caveats
from gpuprobe.readers.recording_file import Records
from gpuprobe.readers.recording_stretch import MOST_RECORDS, Stretch
from gpuprobe.readers.recording_tail import RecordingTail, TextTail
from gpuprobe.readers.workers import creation_time
from gpuprobe.record import format as layout
from gpuprobe.trace import CallKind, Calls, Markers, OperationKind, Process, Recording, Trace

_CAPTURES_AT_ONCE = 1 << 16
_LAUNCHED = "launched GPU work"


class RecordedProcess:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.header: np.void | None = None
        self.facts = Facts()
        self.lost: str | None = None  # why it can be read no further
        self._tail = RecordingTail(path)
        self._texts = TextTail(self._tail)
        self._documents = 0
        self._facts_are_whole = True
        self._damaged = self._stuck = False
        self._cursors = dict.fromkeys(MOST_RECORDS, 0)
        self._tally = StepTally()
        self._steps_begun = 0
        self._open_since: int | None = None
        # By CallKind: of the records that are done with, and of all.
        self._calls_done = np.zeros(len(CallKind), np.int64)
        self._calls = np.zeros_like(self._calls_done)
        self._capture_slot = self._captures = 0
        self._devices: set[int] = set()
        self._moved_at: dict[str, int] = {}
        self._first_step_ns = LATEST
        self._seen_launching_at = 0

    def catch_up(self, now: int) -> None:
        calls_before, moves_before = self._calls.sum(), dict(self._moved_at)
        is_first_look = self.header is None
        with self._tail.opened():
            self.header = self._tail.header()
            self._read_captures()
            self._read_steps(now)
            self._read_facts()
        # Launches are counted in place, with no time of their own.
        only_launched = self._calls.sum() > calls_before and self._moved_at == moves_before
        if only_launched and not is_first_look:
            self._seen_launching_at = now

    def _moved(self, what: str, time: int) -> None:
        if time > max(1, self._moved_at.get(what, 0)):
            self._moved_at[what] = time

    def _read_facts(self) -> None:
        self._texts.catch_up()
        documents = self._texts.texts[layout.TEXT_FACTS]
        if len(documents) == self._documents:
            return
        self._documents = len(documents)
        self.facts, self._facts_are_whole = merge_facts(documents.values())
        for phase in self.facts.phases:
            self._moved(f"began {phase.name}", phase.start_ns)
            if phase.duration_ns is not None:
                self._moved(f"finished {phase.name}", phase.start_ns + phase.duration_ns)
        for span in self.facts.captures:
            if span.tokens is not None:
                self._moved("captured a graph", span.start_ns + span.duration_ns)

    def _read_captures(self) -> None:
        while (part := self._tail.read("capture", self._capture_slot, _CAPTURES_AT_ONCE)).firm:
            captures = part.records[: part.firm]
            succeeded = captures["end"][captures["succeeded"] != 0]
            self._capture_slot = part.slot_after(part.firm)
            self._captures += len(succeeded)
            self._moved("captured a graph", int(succeeded.max(initial=0)))

    def _read_steps(self, now: int) -> None:
        scale = 1
        while not self._stuck:
            stretch = Stretch(self._tail, self._cursors, scale)
            self.header, self._damaged = stretch.header, stretch.tables.damaged
            done = stretch.finished_with(self._count_steps(stretch, now))
            self._note_activity(stretch, done)
            self._cursors = stretch.cursors_after(done)
            if not stretch.has_sequel:
                return
            # One step may hold more records than a stretch. No length gets past damage.
            scale = 1 if any(done.values()) else 2 * scale
            self._stuck = self._damaged and scale > 4

    def _count_steps(self, stretch: Stretch, now: int) -> int:
        """Returns how many of them can no longer change."""
        if not len(stretch.steps):
            return 0
        begun = stretch.tables.steps
        # A window's records are all in before the first step after it begins.
        closed = begun["start"].max(initial=0, where=begun["traced"] == layout.TRACED_NO)
        complete_until = max(int(closed), int(begun["start"][-1]) - PATIENCE_NS)
        analysis = analyse(Trace([stretch.process(self._texts)]))
        if analysis.step_source not in ("hooks", "step_option"):
            return len(stretch.steps)  # Ranges whose names were lost.
        (rank,), steps = analysis.ranks, stretch.steps
        ended = steps["end"][np.searchsorted(steps["start"], rank.markers.start[rank.places])]
        # While there is more to read, no step has waited long enough.
        again_from = self._tally.add(rank, ended, complete_until, 0 if stretch.has_sequel else now)
        return int(np.searchsorted(stretch.steps["start"], again_from))

    def _note_activity(self, stretch: Stretch, done: dict[str, int]) -> None:
        tables = stretch.tables
        counts, drafts, calls = tables.counts, tables.draft_counts, tables.calls
        self._calls = np.maximum(self._calls, self._calls_done + _calls_in(counts, drafts, calls))
        self._calls_done += _calls_in(
            counts[: done["counts"]], drafts[: done["draft_counts"]], calls[: done["call"]]
        )
        kernels = tables.operations["kind"] == OperationKind.KERNEL
        self._devices.update(distinct(tables.operations["device"][kernels]).tolist())
        if len(tables.steps):
            last = tables.steps[-1]
            self._steps_begun = max(self._steps_begun, int(last["number"]) + 1)
            self._first_step_ns = min(self._first_step_ns, int(tables.steps["start"][0]))
            self._open_since = None if last["end"] else int(last["start"])
            self._moved("began a step", int(last["start"]))
            self._moved("finished a step", int(tables.steps["end"].max()))
        # Outside steps, new counts begin within a second of any launch.
        if len(counts) and counts["start"][-1] > self._moved_at.get("finished a step", 0):
            self._moved(_LAUNCHED, int(counts["start"][-1]))
        self._moved(_LAUNCHED, int(calls["end"].max(initial=0)))

    @property
    def ends_early(self) -> bool:
        is_full = self.header is not None and self.header["losses"][0] > 0
        return bool(is_full or self.lost or self._is_damaged)

    @property
    def _is_damaged(self) -> bool:
        return self._damaged or self._texts.damaged or not self._facts_are_whole

    def outline(self) -> Trace:
        """Enough for the reader's rules to tell workers, front ends and starts apart."""
        assert self.header is not None
        facts, last = self.facts, max(self._moved_at.values(), default=0)
        first = min(self._first_step_ns, last)
        process = Process(
            pid=int(self.header["pid"]),
            host=self.header["host"].decode(errors="replace"),
            rank=facts.rank,
            group=facts.group,
            ends_early=self.ends_early,
            calls=Calls.of(int(self._calls.any()), start=last, end=last),
            hook_steps=Markers.of(int(self._steps_begun > 0), start=first, end=last),
            phases=facts.phases,
            recording=Recording("", None, None, None, None, None, {}, []),
        )
        caveats = [*self._texts.texts[layout.TEXT_PROBLEM].values(), *loss_caveats(self.header)]
        if self.lost or self._is_damaged:
            why = self.lost or "is damaged or truncated"
            caveats.append(f"The recording {self.path.name} {why}. Its counts may stop there.")
        if len(self._devices) > 1:
            caveats.append(f"Process {process.pid} uses several GPUs, and is shown as one rank.")
        return Trace([process], facts.world_size, facts.engine, facts.synthetic, caveats=caveats)

    def pulse(self, process: Process, now: int) -> Pulse:
        assert self.header is not None
        facts, tally = self.facts, self._tally
        attached = bool(self.header["watch"] == layout.WATCH_ATTACHED)
        is_engine = facts.engine.name is not None
        counts_steps = attached and (is_engine or self._steps_begun > 0)
        knows_rate = (is_engine or self._steps_begun > 0) and not process.ends_early
        # An engine's turn may capture many graphs, or be a trial: only its hooks can count them.
        captured = self._captures if attached and not is_engine else facts.graphs_captured
        phase_moves = sum(1 + (phase.duration_ns is not None) for phase in facts.phases)
        step_moves = 2 * self._steps_begun - (self._open_since is not None)
        capture_moves = self._captures + len(facts.captures)
        moved_at = dict(self._moved_at)
        if self._seen_launching_at > moved_at.get(_LAUNCHED, 0):
            moved_at[_LAUNCHED] = self._seen_launching_at
        last_move = max(
            moved_at, key=lambda what: (moved_at[what], what != _LAUNCHED), default=None
        )
        return Pulse(
            rank=facts.rank,
            pid=int(self.header["pid"]),
            host=process.host,
            group=facts.group,
            created_ns=creation_time(self.path) or min(self._moved_at.values(), default=now),
            phases=facts.phases,
            graphs_captured=captured,
            graphs_planned=facts.graphs_planned,
            moves=step_moves + int(self._calls.sum()) + capture_moves + phase_moves,
            last_move=last_move,
            last_move_ns=moved_at[last_move] if last_move else None,
            steps_begun=self._steps_begun,
            step_open_since_ns=self._open_since,
            last_step_ns=tally.last_step_ns,
            last_step_requests=tally.last_requests,
            steps=tally.steps(),
            declared_steps=tally.declared_steps(),
            graph_launches=tally.graph_launches if counts_steps else None,
            kernel_launches=tally.kernel_launches if counts_steps else None,
            steps_per_second=tally.steps_per_second(now) if knows_rate else None,
            replayed_share=tally.replayed_share(),
            allreduce_ns_per_step=tally.allreduce_ns_per_step(),
            ends_early=process.ends_early,
            watched=attached and not self.header["watched_until"] and not self.ends_early,
            all_graph_launches=int(self._calls[CallKind.GRAPH]) if attached else None,
            all_kernel_launches=int(self._calls[CallKind.KERNEL]) if attached else None,
            allreduce_timed_ns=tally.allreduce_timed_ns(),
            polled_ns=now,
        )


def _calls_in(counts: Records, drafts: Records, calls: Records) -> Ints:
    total = np.bincount(calls["kind"], minlength=len(CallKind))
    for table in counts, drafts:
        total[CallKind.KERNEL] += int(table["loose"]["kernels"].sum())
        total[CallKind.GRAPH] += int(table["graph_launches"].sum())
        total[CallKind.CAPTURED] += int(table["captured_launches"].sum())
    return total
