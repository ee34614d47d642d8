"""Each rank's steps, calls, layers, operations and collectives, laid out along time."""

from collections.abc import Iterator

import numpy as np

from gpuprobe._version import __version__
from gpuprobe.analysis.caveats import SYNTHETIC, list_caveats
from gpuprobe.analysis.layers import label_kernels
from gpuprobe.analysis.steps import Analysis, Rank
from gpuprobe.analysis.tracks.collectives import collectives
from gpuprobe.analysis.tracks.layers import layers
from gpuprobe.analysis.tracks.steps import batches, gpu_steps, host_steps, phases
from gpuprobe.analysis.tracks.track import Counter, Details, Track, Words
from gpuprobe.analysis.tracks.work import WorkTracks
from gpuprobe.model.step_fields import INFERRED
from gpuprobe.util.columns import Ints
from gpuprobe.util.errors import GpuprobeError


class Timeline:
    """Tracks are made when asked for, so that only one is held at a time."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._matched = analysis.match_collectives()
        self.ranks = analysis.ranks
        self._labels = {rank.number: label_kernels(rank) for rank in self.ranks}
        self.events = 0
        times: list[int] = []
        for rank in self.ranks:
            for track in self.tracks(rank):
                self.events += len(track.start)
                times += int(track.start.min()), int(track.start.max())
                times += [int(track.end.max())] if isinstance(track, Track) else []
        if not times:
            raise GpuprobeError(f"there is no timeline to draw: {_why_nothing(analysis)}")
        self.origin, self._end = min(times), max(times)
        if self._end - self.origin > np.iinfo(np.int64).max:
            raise GpuprobeError(
                "there is no timeline to draw: the input's times lie centuries apart, so it is "
                "damaged; choose some steps with --index, or capture again"
            )

    def title(self, rank: Rank) -> str:
        hosts = {rank.process.host for rank in self.ranks}
        title = f"{'SYNTHETIC rank' if self._analysis.trace.synthetic else 'Rank'} {rank.number}"
        if len(hosts) > 1:
            title += f" (own clock of {rank.process.host or 'an unnamed host'}: not aligned)"
        return title

    def description(self, rank: Rank) -> str:
        process = rank.process
        facts = {"host": process.host, "pid": process.pid, "CUDA device": process.device}
        return ", ".join(f"{name} {value}" for name, value in facts.items() if value is not None)

    def tracks(self, rank: Rank) -> Iterator[Track | Counter]:
        """From the top down. A call comes before the operation that its arrow leads to."""
        return (track for track in self._possible_tracks(rank) if len(track.start))

    def _possible_tracks(self, rank: Rank) -> Iterator[Track | Counter]:
        narrowed = self._analysis.choice.narrows_steps
        inferred = self._analysis.step_source == INFERRED
        work = WorkTracks(rank, narrowed, self._labels[rank.number])
        if not narrowed:
            yield from phases(rank)
        yield from batches(rank)
        yield from host_steps(rank, inferred)
        yield from work.calls()
        yield from gpu_steps(rank, inferred)
        yield from layers(rank, work)
        yield from work.streams()
        yield from collectives(rank, work, self._matched)

    def about(self) -> Track:
        """One slice as long as the timeline, which holds the caveats."""
        analysis = self._analysis
        facts = {
            "gpuprobe": __version__,
            "origin_ns": str(self.origin),
            "step_source": analysis.step_source,
            "chosen": f"{analysis.choice}" if any(analysis.choice) else None,
            **{f"caveat_{i:02}": text for i, text in enumerate(list_caveats(analysis), 1)},
        }
        name = SYNTHETIC if analysis.trace.synthetic else "Select this for the input's caveats"

        def details(rows: Ints) -> Details:
            arguments = {key: Words(rows, {0: text}.get) for key, text in facts.items()}
            return Details(Words(rows, {0: name}.get), "about", arguments)

        row, start, end = (np.array([value], np.int64) for value in (0, self.origin, self._end))
        return Track(
            "About", "Time 0 is origin_ns in the input.", "slices", row, start, end, details
        )


def _why_nothing(analysis: Analysis) -> str:
    if any(rank.process.counts for rank in analysis.ranks):
        return "the input has totals and no times; give the .nsys-rep or its SQLite export"
    return "the input has no step, launch or GPU record; `gpuprobe report` as text says why"
