"""From paths to an analysis, for the command line and the Python API alike."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from gpuprobe.analysis.choosing import NothingChosenError, choose, explain_empty_choice
from gpuprobe.analysis.steps import Analysis, Rank, analyse
from gpuprobe.columns import constant
from gpuprobe.options import Choice, compile_step
from gpuprobe.progress import stage
from gpuprobe.readers import open_inputs
from gpuprobe.readers.sealed.filling import Depth, fill
from gpuprobe.readers.sealed.streaming import Parts


class Input:
    """A long recording is read only as far as each of these needs it."""

    def __init__(self, paths: Sequence[Path], step: str | None, choice: Choice) -> None:
        self._pattern, self._choice = compile_step(step), choice
        with stage("Reading"):
            self._outline = open_inputs(paths)
        if step and {manifest.step for manifest in self._outline.manifests} == {step}:
            self._pattern = None  # The recorder has counted by this very pattern.

    def _analyse(self, choice: Choice, depth: Depth) -> Analysis:
        with stage("Reading"):
            trace = fill(self._outline, choice, Depth.RANGES if self._pattern else depth)
        with stage("Analysing steps"):
            analysis = analyse(trace, self._pattern)
        try:
            return choose(analysis, choice)
        except NothingChosenError:
            if any(process.all_launches for process in trace.processes):
                analysis = analyse(fill(self._outline, Choice(), Depth.SUMMARY))
            raise explain_empty_choice(analysis, choice) from None

    @cached_property
    def summary(self) -> Analysis:
        """It counts every chosen step."""
        return self._analyse(self._choice, Depth.SUMMARY)

    @property
    def _is_sample(self) -> bool:
        folded = (rank.process.folded for rank in self.summary.ranks)
        return not self._choice.slowest and any(one and one.is_sample for one in folded)

    @cached_property
    def singles(self) -> Analysis:
        """It holds every chosen step that is still kept."""
        return self._analyse(self._choice, Depth.SINGLES) if self._is_sample else self.summary

    @cached_property
    def _parts(self) -> Parts:
        return Parts(self._outline, self._choice)

    def gaps(self) -> list[str]:
        """What `ranks_in_parts` will lack, beyond the caveats of `summary`."""
        sources = [rank.process.source for rank in self.summary.ranks]
        return self._parts.gaps(sources) if self._is_sample else []

    def ranks_in_parts(self) -> Iterator[Rank]:
        """The steps of `singles`, a few at a time."""
        for rank in self.summary.ranks:
            source = rank.process.source
            if not (self._is_sample and source):
                yield rank
                continue
            alike = [r for r in self.summary.all_ranks if r.process.source is source]
            for steps, trace in self._parts.of(source):
                for part in analyse(trace).ranks:
                    if part.process.source is source and _is_rank(part, rank, alike):
                        chosen = self._parts.are_chosen(source, part.steps, steps)
                        number = constant(rank.number, len(part.places))
                        yield replace(part, steps=part.steps | {"rank": number}).take(chosen)


def _is_rank(part: Rank, rank: Rank, of_its_process: Sequence[Rank]) -> bool:
    """A process on several GPUs is several ranks, and what shows no GPU goes to the first."""
    on_its_gpu = [r for r in of_its_process if r.process.device == part.process.device]
    return (on_its_gpu or of_its_process)[0].number == rank.number


def load_analysis(inputs: Sequence[Path], step: str | None, choice: Choice) -> Analysis:
    return Input(inputs, step, choice).summary
