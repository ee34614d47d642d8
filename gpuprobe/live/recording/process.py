"""Follows one process's recording."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from gpuprobe.analysis.steps.labels import any_label
from gpuprobe.live.recording.counts import LifeCounts
from gpuprobe.live.recording.last_window import LastWindow
from gpuprobe.live.recording.old_recording import OldRecording
from gpuprobe.live.recording.snapshot import RankSnapshot
from gpuprobe.live.recording.steps import RecentSteps, had_work
from gpuprobe.live.sources.clocks import offset_of
from gpuprobe.model import recording_format as layout
from gpuprobe.model.step_fields import StepPath
from gpuprobe.model.trace import Process, Trace
from gpuprobe.readers.common.workers import creation_time
from gpuprobe.readers.recording.process import version_of
from gpuprobe.readers.recording.sealed.kept_steps import KeptSteps, within
from gpuprobe.readers.recording.sealed.outline import outline
from gpuprobe.readers.recording.sealed.process_file import ProcessFile
from gpuprobe.readers.recording.sealed.side_files import SideFiles
from gpuprobe.util.errors import InputError

_LAUNCHED = "launched GPU work"
# The last of an engine's labels goes on gaining launches, since the sampler runs after it closes.
_SAMPLER_NS = 1_000_000_000
# The recorder closes a span between steps once it is a second old and holds a launch.
_CLOSED_IN_TIME_NS = 1_300_000_000


class RecordedProcess:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lost: str | None = None  # why it can be read no further
        self._is_followed = False  # Only then is its file held in memory.
        self._file: ProcessFile | OldRecording | None = None
        self._outline: Trace | None = None
        self._counts, self._recent, self._window = LifeCounts(), RecentSteps(), LastWindow()
        self._offset = 0
        self._moves: tuple[int, int] | None = None  # launches, and all others
        self._seen_launching_at = 0

    def read(self) -> None:
        """If the file has become worse, what it last said stands."""
        try:
            file = ProcessFile(self.path) if version_of(self.path) > 2 else OldRecording(self.path)
        except PermissionError:
            raise
        except FileNotFoundError:
            self.lost = "was deleted or moved"
            return
        except (InputError, OSError) as error:
            cause = error.cause if isinstance(error, InputError) else error.strerror
            self.lost = f"cannot be read ({cause})"
            return
        old = self._file
        if old and (file.spans, not file.ends_early) < (old.spans, not old.ends_early):
            self.lost = "is damaged or truncated"
            return
        self.lost, self._file = None, file if self._is_followed else None
        trace = file.trace if isinstance(file, OldRecording) else outline(file, with_graphs=False)
        self._outline = replace(trace, processes=[replace(trace.processes[0], source=None)])

    def follow(self) -> bool:
        """Whether it can give a snapshot."""
        if not self._is_followed:
            self._is_followed = True
            self.read()
        return self._file is not None

    def let_go(self) -> None:
        self._is_followed, self._file, self._recent = False, None, RecentSteps()

    def outline(self) -> Trace | None:
        """Enough for the reader's rules to tell workers, front ends and starts apart."""
        if not (trace := self._outline):
            return None
        (process,), caveats = trace.processes, list(trace.caveats)
        if self.lost:
            caveats.append(
                f"The recording {self.path.name} {self.lost}. Its counts may stop there."
            )
        process = replace(process, ends_early=process.ends_early or bool(self.lost))
        return replace(trace, processes=[process], caveats=caveats)

    def snapshot(self, process: Process, side: SideFiles, now: int) -> RankSnapshot:
        file, counts, recent, window = self._file, self._counts, self._recent, self._window
        assert file
        offset = self._offset = offset_of(file.header, file.wall_clock[-1][1])
        self._catch_up(process, side, now - offset)

        def on_our_clock(time: int | None) -> int | None:
            return None if time is None else time + offset

        facts, sums, breakdown = file.facts, counts.sums, window.breakdown
        attached = bool(file.header["watch"] == layout.WATCH_ATTACHED)
        is_engine = facts.engine.name is not None
        has_steps = is_engine or file.steps_begun > 0
        steps = file.ring[file.ring["is_step"] == 1][-2:]
        finished = steps[steps["end"] != 0][-1:]
        open_since = int(steps["start"][-1]) if len(steps) and not steps["end"][-1] else None
        requests = int(finished["requests"][0] * had_work(finished)[0]) if len(finished) else -1
        captures = (process.recording and process.recording.captures) or 0
        phase_moves = sum(1 + (phase.duration_ns is not None) for phase in facts.phases)
        step_moves = 2 * file.steps_begun - (open_since is not None)
        # With no room for its steps, a process still counts them in its header.
        unstored = process.recording.discarded.get("file_full", 0) if process.recording else 0
        if isinstance(file, ProcessFile):
            unstored += max(int(file.header["spans"]) - file.spans, 0)
        moves = (
            counts.launches,
            step_moves + captures + len(facts.captures) + phase_moves + unstored,
        )
        # Launches are counted in place, with no time of their own.
        if self._moves and moves[0] > self._moves[0] and moves[1] == self._moves[1]:
            self._seen_launching_at = now - offset
        self._moves = moves
        moved_at, last_move = max(
            (move for move in self._moments() if move[0] > 1),
            key=lambda move: (move[0], move[1] != _LAUNCHED),
            default=(None, None),
        )
        return RankSnapshot(
            rank=facts.rank,
            pid=int(file.header["pid"]),
            host=process.host,
            group=facts.group,
            created_ns=on_our_clock(creation_time(self.path) or moved_at) or now,
            phases=[msgspec.structs.replace(p, start_ns=p.start_ns + offset) for p in facts.phases],
            # An engine's turn may capture many graphs, or be a trial: only its hooks can count.
            graphs_captured=captures if attached and not is_engine else facts.graphs_captured,
            graphs_planned=facts.graphs_planned,
            moves=sum(moves),
            last_move=last_move,
            last_move_ns=on_our_clock(moved_at),
            steps_begun=file.steps_begun,
            step_open_since_ns=on_our_clock(open_since),
            last_step_ns=on_our_clock(recent.last_end),
            last_step_requests=None if requests < 0 else requests,
            steps=counts.steps("path", StepPath.UNKNOWN),
            declared_steps=counts.steps("declared_path", StepPath.FULL),
            graph_launches=sums["graph_launches_in_steps"] if attached and has_steps else None,
            kernel_launches=sums["kernel_launches_in_steps"] if attached and has_steps else None,
            steps_per_second=(
                recent.per_second(now - offset) if has_steps and not process.ends_early else None
            ),
            replayed_share=recent.replayed_share(),
            allreduce_ns_per_step=window.allreduce_ns,
            ends_early=process.ends_early,
            watched=attached and not file.header["watched_until"] and not process.ends_early,
            all_graph_launches=sums["graph_launches"] if attached else None,
            all_kernel_launches=sums["kernel_launches"] if attached else None,
            allreduce_timed_ns=on_our_clock(window.allreduce_timed_ns),
            polled_ns=now,
            recent_decode=recent.decode(now - offset),
            breakdown=breakdown
            and msgspec.structs.replace(breakdown, timed_ns=breakdown.timed_ns + offset),
            step_times=counts.step_times(),
        )

    def _catch_up(self, process: Process, side: SideFiles, now: int) -> None:
        file = self._file
        assert file
        steps_until = file.spans
        for last in file.unsealed[file.unsealed["is_step"] == 1][-1:]:
            name = file.names.get(last["range_name"], "") if isinstance(file, ProcessFile) else ""
            may_grow = any_label(name).owns_until_next and now < last["end"] + _SAMPLER_NS
            steps_until = int(last["serial"]) if may_grow or not last["end"] else steps_until
        self._counts.update(file.slices, file.unsealed, steps_until)
        if isinstance(file, OldRecording):
            self._recent.update(
                lambda some: within(file.ring, some), self._counts.last_working_step
            )
            if file.steps_begun:
                self._window.take_from(file.trace)
        else:
            kept = KeptSteps(file, side)
            self._recent.update(kept.read, self._counts.last_working_step)
            if file.steps:
                self._window.update(process, kept, file.facts)

    def _moments(self) -> Iterator[tuple[int, str]]:
        """When it last did each thing, on its time line."""
        file = self._file
        assert file
        for phase in file.facts.phases:
            yield phase.start_ns, f"began {phase.name}"
            if phase.duration_ns is not None:
                yield phase.start_ns + phase.duration_ns, f"finished {phase.name}"
        ends = [c.start_ns + c.duration_ns for c in file.facts.captures if c.tokens is not None]
        captured = file.captures["end"].max(initial=0, where=file.captures["succeeded"] != 0)
        yield max([int(captured), *ends]), "captured a graph"
        steps = file.ring[file.ring["is_step"] == 1][-2:]
        yield int(steps["start"].max(initial=0)), "began a step"
        yield int(steps["end"].max(initial=0)), "finished a step"
        yield self._seen_launching_at, _LAUNCHED
        for span in file.ring[-2:]:
            if not span["is_step"]:
                waited = span["end"] - span["start"] > _CLOSED_IN_TIME_NS
                yield int(span["end" if waited else "start"]), _LAUNCHED
        if file.slices and not len(file.ring):
            yield file.slices[-1].end, _LAUNCHED

    def caveats(self) -> Iterator[str]:
        assert self._file
        pid = int(self._file.header["pid"])
        if self._window.uses_several_gpus:
            yield f"Process {pid} uses several GPUs, and is shown as one rank."
        counted = sum(
            sum(n.values()) for n in self._counts.steps("path", StepPath.UNKNOWN).values()
        )
        # The last may be open.
        if self._file.steps_begun - counted > 1 and not self._file.ends_early:
            yield f"Some steps of process {pid} were lost, and are missing from its counts."

    def clock_settings(self) -> Iterator[tuple[float, float]]:
        """That it has known, as Stamps takes them."""
        assert self._file
        steps = self._file.wall_clock
        for (_, offset), (end, _) in zip(steps, [*steps[1:], (math.inf, 0)], strict=True):
            yield (self._offset - offset) / 1e9, (end + self._offset) / 1e9
