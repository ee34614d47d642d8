"""Ranks that died or stopped while their peers went on. Their share of good steps stays high."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuprobe.analysis.steps import Analysis, Rank
from gpuprobe.analysis.steps.choosing import choose
from gpuprobe.model.phases import DEFAULT_STALL_SECONDS
from gpuprobe.model.step_fields import StepKind
from gpuprobe.model.trace import Process
from gpuprobe.model.wall_clock import process_end, unix_times
from gpuprobe.util.columns import UNKNOWN
from gpuprobe.util.time_of_day import SECOND, clock_text, iso_time
from gpuprobe.util.words import counted, ranks_text

# A host may be so many steps ahead of the collective in which its GPU waits for a dead peer.
_STEPS_AHEAD = 3
# Files are read, and captures ended, one after another. Beyond either of these, that is no excuse.
_LONG_NS, _LARGE_SHARE = 2 * SECOND, 0.1
_FEWEST_WHILE_RUNNING = 50
_IDLE_NS = SECOND // 4
# Ranks that one signal ends do not all end at once.
_SHARE_AT_A_STOP = 0.02


class Dropout(NamedTuple):
    rank: int
    deed: str  # what follows "rank 3"


def find_dropouts(analysis: Analysis) -> list[Dropout]:
    peers = analysis.ranks
    if len(analysis.all_ranks) < 2:
        return []
    if analysis.ranks_were_chosen:
        peers = choose(analysis, analysis.choice._replace(ranks=())).ranks
    chosen, peers = {rank.number for rank in analysis.ranks}, _furthest(peers)
    found = []
    for rank in analysis.all_ranks:
        if rank.number in chosen and not rank.process.ends_early:
            own = _Ending(rank, analysis)
            deeds = (own.against(peer) for peer in peers)
            found += [Dropout(rank.number, deed)] if (deed := next(filter(None, deeds), "")) else []
    return found


def _furthest(ranks: Sequence[Rank]) -> list[Rank]:
    """Of each host and group, those that ran most steps and that ran last. They speak for all."""
    alike = defaultdict(list)
    for rank in ranks:
        if rank.step_count:
            process = rank.process
            alike[process.host, process.group, not process.was_restarted_at].append(rank.counted)
    return [
        own[np.argmax([rank.steps[name].max() for rank in own])]
        for own in alike.values()
        for name in ("last_index", "start")
    ]


def dropouts_text(analysis: Analysis) -> str:
    if not (found := find_dropouts(analysis)):
        return ""
    others = [dropout.rank for dropout in found[1:]]
    more = f", and {ranks_text(others)} dropped out too" if others else ""
    return f"rank {found[0].rank} {found[0].deed}{more}"


class _Ending:
    def __init__(self, rank: Rank, analysis: Analysis) -> None:
        self.rank, self.process = rank, rank.process
        self.is_numbered = rank.process.rank is not None and not analysis.ranks_were_renumbered
        recording = rank.process.recording
        self.steps = max(recording.steps if recording else 0, int(rank.finished.sum()))
        self.last_work = process_end(rank.process) or 0
        self.last_life = max(self.last_work, rank.process.alive_at or 0)
        # A process that hangs within a step still gives signs of life.
        self.hangs = False
        if len(rank.markers) and not rank.finished[-1]:
            # A prefill may take long, and a live process may yet finish a step that compiles.
            is_final = rank.process.run_has_ended and rank.markers.kind[-1] == StepKind.DECODE
            patience = _LONG_NS if is_final else DEFAULT_STALL_SECONDS * SECOND
            self.hangs = bool(self.last_life - rank.markers.start[-1] > patience)
        if self.hangs:
            self.last_life = self.last_work

    def against(self, peer: Rank) -> str:
        process, other = self.process, peer.process
        if (process.host, process.pid) == (other.host, other.pid) or not self.steps:
            return ""
        restarted = process.was_restarted_at
        went_on = process.host == other.host and not other.was_restarted_at
        if restarted and went_on and peer.steps["start"].min() < restarted:
            return f"was restarted{_at(process, restarted)}, while the other ranks kept running"
        if not self._was_left_behind(peer):
            return ""
        how = "died or stopped" if process.recording else "ends"
        more = int(peer.steps["last_index"].max()) + 1 - self.steps
        is_in_step = process.group == other.group and more > 0
        return (
            f"{how} after {counted(self.steps, 'step')}{_at(process, self.last_work)}, while rank "
            f"{peer.number} kept running{f' for {more:,} more' if is_in_step else ''}"
        )

    def _was_left_behind(self, peer: Rank) -> bool:
        process, other = self.process, peer.process
        peers_steps = int(peer.steps["last_index"].max()) + 1
        behind = peers_steps - self.steps
        is_running = process.recording is not None and not process.run_has_ended
        many = max(
            _LARGE_SHARE * peers_steps, _FEWEST_WHILE_RUNNING if is_running else _STEPS_AHEAD
        )

        def went_on(since: int, or_for_many: bool) -> bool:
            """Times are compared only within a host."""
            starts = peer.steps["start"]
            later = peer.count(starts > since) if process.host == other.host else 0
            is_long = later > _STEPS_AHEAD and starts.max() - since > _LONG_NS
            return bool(is_long or (or_for_many and later > many))

        was_killed_alone = other.exited and not process.exited
        if process.group is not None and process.group == other.group:
            if process.was_restarted_at or other.was_restarted_at:
                return went_on(self.last_work, True)
            if not process.recording:
                return behind > _STEPS_AHEAD and went_on(self.last_work, True)
            # They run the same steps, so no clock is needed.
            at_a_stop = min(_SHARE_AT_A_STOP * peers_steps, _FEWEST_WHILE_RUNNING)
            is_far = behind > (many if is_running else at_a_stop)
            return behind > _STEPS_AHEAD and (
                is_far or was_killed_alone or went_on(self.last_work, False)
            )
        in_one_job = self.is_numbered or bool((self.rank.work.collectives > 0).any())
        keeps_pace = process.group is None and in_one_job
        was_cut_short = was_killed_alone and process.run_has_ended and behind > many
        if (
            keeps_pace
            and behind > _STEPS_AHEAD
            and (was_cut_short or went_on(self.last_work, True))
        ):
            return True
        # A replica may be idle, and a program may run one process after another.
        overlaps = in_one_job or _first_start(other) < self.last_life
        is_outlived = bool(process.alive_at and process.alive_at < (other.alive_at or 0))
        if not (self.hangs or (overlaps and is_outlived)):
            return False
        if process.exited and behind <= _STEPS_AHEAD:
            did_alike = other.exited and behind >= -_STEPS_AHEAD
            if process.group is None or did_alike:
                return False
        # An exception ends a process as the end of its work does.
        may_have_died = not process.exited or (in_one_job and behind > many)
        at_work = self.last_life - self.last_work < _IDLE_NS
        return went_on(self.last_life, may_have_died and at_work)


def _first_start(process: Process) -> int:
    starts = (table.start for table in (process.hook_steps, process.ranges) if len(table))
    return min((int(column.min()) for column in starts), default=0)


def _at(process: Process, time: int) -> str:
    (unix,) = unix_times(process, np.array([time])).tolist()
    return "" if unix == UNKNOWN else f" at {clock_text(iso_time(unix), dated=True)}"
