"""All the kept steps of a long choice, in parts that each take little memory."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from gpuprobe.model.selection import Choice
from gpuprobe.model.trace import Trace
from gpuprobe.model.wall_clock import began_in_time
from gpuprobe.readers.recording.sealed.filling import damage_caveats, emptied, readers_of
from gpuprobe.readers.recording.sealed.reader import Reader
from gpuprobe.readers.recording.sealed.side_files import with_neighbours
from gpuprobe.util.columns import LATEST, Bools, Ints, overlap
from gpuprobe.util.words import some_of

_STEPS_IN_A_PART = 16_384


class Parts:
    def __init__(self, outline: Trace, choice: Choice) -> None:
        self._outline, self._choice = outline, choice
        self._readers = {id(r.file): r for r in readers_of(outline, choice).values()}

    def gaps(self, sources: Sequence[object]) -> list[str]:
        readers = [self._readers[id(source)] for source in sources if source]
        gaps = {gap for reader in readers for gap in reader.kept.gaps(_still_kept(reader))}
        notes = list(damage_caveats(readers))
        if gaps:
            spans = [f"{gap.start}-{gap.stop - 1}" for gap in sorted(gaps, key=lambda g: g.start)]
            notes.append(
                f"On some ranks the files with steps {some_of(spans)} are gone or damaged, so few "
                "of those are listed. They are still counted."
            )
        return notes

    def of(self, source: object) -> Iterator[tuple[range, Trace]]:
        """Each with the other ranks' timed steps, against which its collectives are matched."""
        reader = self._readers[id(source)]
        group = [r for r in self._readers.values() if r.outline.group == reader.outline.group]
        kept, steps = _still_kept(reader), reader.steps
        # Before that there are few steps to a slice.
        borders = [f.first_step for f in reader.file.slices if f.first_step < kept.start]
        borders += range(kept.start, kept.stop, _STEPS_IN_A_PART)
        inner = sorted({border for border in borders if steps.start < border < steps.stop})
        for part in (range(*ends) for ends in pairwise([steps.start, *inner, steps.stop])):
            trace = emptied(self._outline)
            own = reader.read(part, trace)
            for peer in group if own else ():
                if peer is not reader:
                    windows = peer.kept.side.windows
                    first = sum(window.working_step < own[0].working_step for window in windows)
                    stop = sum(window.working_step <= own[-1].working_step for window in windows)
                    peer.read_windows(with_neighbours(windows, first, stop), trace)
            yield part, trace

    def are_chosen(self, source: object, rows: Mapping[str, Ints], steps: range) -> Bools:
        reader = self._readers[id(source)]
        chosen = (rows["index"] >= steps.start) & (rows["index"] < steps.stop)
        chosen &= began_in_time(reader.outline, rows["start"], self._choice, reader.end)
        return chosen & np.isin(rows["kind"], self._choice.step_kinds)


def _still_kept(reader: Reader) -> range:
    return overlap(reader.steps, range(reader.kept.first[0] if reader.kept.first else 0, LATEST))
