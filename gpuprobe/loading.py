"""From paths to an analysis, for the command line and the Python API alike."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gpuprobe.analysis.parallelism import parallelism_of
from gpuprobe.analysis.setup import describe_setup, gpu_name
from gpuprobe.analysis.steps import Analysis, EarlierStart, Rank, analyse
from gpuprobe.analysis.steps.choosing import NothingChosenError, choose, explain_empty_choice
from gpuprobe.model.bandwidth import given_peak, peak_of
from gpuprobe.model.selection import Choice, Indexes, compile_step
from gpuprobe.model.step_fields import StepKind, StepPath
from gpuprobe.model.trace import Trace
from gpuprobe.model.wall_clock import trace_end
from gpuprobe.model.weights import Peak, Weights
from gpuprobe.readers import open_inputs
from gpuprobe.readers.recording.sealed.filling import Depth, fill
from gpuprobe.readers.recording.sealed.streaming import Parts
from gpuprobe.util.columns import constant
from gpuprobe.util.errors import GpuprobeError, InputError
from gpuprobe.util.progress import stage
from gpuprobe.util.short_names import input_names, model_name, path_text

if TYPE_CHECKING:  # Few commands are given a model, and the others need not load its readers.
    from gpuprobe.readers.checkpoint import Checkpoint

_MOST_RANKS = 4096


def decode_paths(trace: Trace) -> set[StepPath]:
    """Those that the trace shows with no log's help."""
    paths: set[int] = set()
    for rank in analyse(trace).ranks:
        paths.update(rank.steps["path"][rank.steps["kind"] == StepKind.DECODE].tolist())
    return set(map(StepPath, paths)) - {StepPath.UNKNOWN, StepPath.EMPTY}


class Given(NamedTuple):
    """What the user adds to the inputs, for the roofline."""

    model: "Checkpoint | None" = None
    peak: Peak | None = None
    tp: int | None = None
    pp: int | None = None

    @property
    def model_name(self) -> str | None:
        """A file's name says which model it is only if the file is the whole model."""
        if self.model is None:
            return None
        path = self.model.path
        if path.suffix in (".json", ".safetensors") and not path.is_dir():
            return self.model.config.architecture
        return model_name(path_text(os.path.abspath(path)))

    @classmethod
    def read(
        cls, model: Path | None, bandwidth: str | float | None, tp: int | None, pp: int | None
    ) -> "Given":
        for flag, size in (("--tp", tp), ("--pp", pp)):
            if size is not None and model is None:
                raise GpuprobeError(f"{flag} says how a model was divided; give --model as well")
            if size is not None and not (isinstance(size, int) and 1 <= size <= _MOST_RANKS):
                raise GpuprobeError(
                    f"{flag} {size!r}: give a number of ranks, 1 to {_MOST_RANKS:,}"
                )
        peak = given_peak(bandwidth)
        if model is None:
            return cls(peak=peak)
        from gpuprobe.readers.checkpoint import read_checkpoint

        with stage("Reading the model"):
            return cls(read_checkpoint(model), peak, tp, pp)


def add_weights_and_peaks(analysis: Analysis, given: Given) -> Analysis:
    """To each rank's process. Recorded weights are kept, and the model must agree with them."""
    for rank in analysis.all_ranks:
        process = rank.process
        process.peak = given.peak or peak_of(gpu_name(process, analysis.trace), process.peak)
    if given.model is None or not analysis.all_ranks:
        return analysis
    from gpuprobe.readers.checkpoint.agreement import mismatch
    from gpuprobe.readers.checkpoint.serving import Serving
    from gpuprobe.readers.checkpoint.shares import Shares

    engine, setup = analysis.trace.engine, describe_setup(analysis)
    tensor, stages, note = parallelism_of(analysis, given.tp, given.pp)
    sizes = tensor, engine.data_parallel or 1, engine.attention_groups or 1
    serving = Serving(
        engine.traits.sharding(*sizes, setup.arguments or {}),
        stages,
        engine.traits,
        setup.settings or {},
        setup.environment or {},
        (note,) if note else (),
    )
    shares = Shares(given.model, serving)
    by_stage: dict[int, Weights] = {}
    for rank in analysis.all_ranks:
        own, recorded = rank.number // tensor % stages, rank.process.weights
        weights = by_stage[own] = by_stage.get(own) or shares.of_stage(own)
        if recorded is None or recorded.source != "recorded":
            rank.process.weights = weights
        elif difference := mismatch(recorded, weights, given.model.config.hidden_size):
            cause = f"it is not the model that was recorded: {difference}"
            raise InputError(
                given.model.path, cause, "leave out --model, which a recording does not need"
            )
    return analysis


class Input:
    """A long recording is read only as far as each of these needs it."""

    def __init__(
        self, paths: Sequence[Path], step: str | None, choice: Choice, given: Given | None = None
    ) -> None:
        self.paths, self._given = paths, given or Given()
        self._step, self._pattern, self.choice = step, compile_step(step), choice
        with stage("Reading"):
            self._outline = open_inputs(paths, decode_paths)
        self.places = {path.resolve() for path in paths}  # The working folder may change.
        self._past_starts = self._outline.past_starts
        self._reported: int | None = None  # when it began, if it is one of those
        if step and {manifest.step for manifest in self._outline.manifests} == {step}:
            self._pattern = None  # The recorder has counted by this very pattern.

    def narrowed(self, step: str | None, choice: Choice) -> "Input":
        """What was read, with the filters of `choice` as well as its own."""
        if step not in (None, self._step):
            raise GpuprobeError("its steps were marked when it was loaded; give `step` to `load`")
        merged = {name: value for name, value in choice._asdict().items() if value}
        if any(getattr(self.choice, name) not in (None, (), v) for name, v in merged.items()):
            raise GpuprobeError(
                f"it was loaded with only {self.choice}; give each filter to `load` or here, "
                "not to both"
            )
        if (both := self.choice._replace(**merged)) == self.choice:
            return self
        other = copy(self)
        other.choice = both
        for name, member in vars(Input).items():
            if isinstance(member, cached_property):
                vars(other).pop(name, None)
        return other

    def _analyse(self, outline: Trace, choice: Choice, depth: Depth) -> Analysis:
        with stage("Reading"):
            trace = fill(outline, choice, Depth.RANGES if self._pattern else depth)
        with stage("Analysing steps"):
            analysis = analyse(trace, self._pattern)
        try:
            return choose(analysis, choice)
        except NothingChosenError:
            if any(process.all_launches for process in trace.processes):
                analysis = analyse(fill(outline, Choice(), Depth.SUMMARY))
            raise explain_empty_choice(analysis, choice) from None

    @cached_property
    def summary(self) -> Analysis:
        """It counts every chosen step of the latest start that has any."""
        try:
            analysis = self._analyse(self._outline, self.choice, Depth.SUMMARY)
        except NothingChosenError:
            if self.choice.until is None or not self._go_back():
                raise
            analysis = self._analyse(self._outline, self.choice, Depth.SUMMARY)
        analysis = add_weights_and_peaks(analysis, self._given)
        return replace(
            analysis,
            earlier_starts=self._earlier_starts,
            inputs=tuple(input_names(self.paths)),
            given_model=self._given.model_name,
            read_step=self._read_step,
        )

    def _read_step(self, index: int) -> Analysis | None:
        choice = Choice(ranks=self.choice.ranks, indexes=Indexes(index, index))
        with suppress(GpuprobeError):  # A live run may have dropped it since.
            return self._analyse(self._outline, choice, Depth.SINGLES)
        return None

    def _go_back(self) -> bool:
        """To the newest of the earlier starts that the chosen time lies in."""
        for past, _, outline, _ in self._earlier_starts():
            if outline:
                number = f", start {past.number}" if past.number else ""
                caveat = (
                    f"The chosen time falls in an earlier start{number}, so the figures are from "
                    "that start."
                )
                self._outline = replace(outline, caveats=[caveat, *outline.caveats])
                self._past_starts = [
                    replace(other, reported_command=past.command) for other in self._past_starts
                ]
                self._reported = past.began_ns
                return True
        return False

    def _earlier_starts(self) -> Iterator[EarlierStart]:
        """Newest first, and only those that had chosen steps."""
        choice = self.choice
        if choice.indexes or choice.by_process:  # Each start counts its steps from 0.
            return
        since = choice.window(trace_end(self._outline) if choice.last else None).since
        choice = choice._replace(last=None, since=since, slowest=None)
        waiting = sorted(self._past_starts, key=lambda start: start.began_ns)
        while waiting:
            past = waiting.pop()
            if past.has_another_command and not choice.narrows_time:
                yield EarlierStart(past)
                continue
            try:
                outline = past.read()
            except InputError as error:
                if past.began_ns >= (since or 0):
                    yield EarlierStart(past, problem=error.cause)
                continue
            waiting += (
                replace(past, began_ns=s.began_ns, read=s.read) for s in outline.past_starts
            )
            # An engine that ran no step was warming up, which may look like steps.
            has_steps = any(p.recording and p.recording.steps for p in outline.processes)
            if (has_steps or outline.engine.name is None) and past.began_ns != self._reported:
                # Its other ranks may be on other hosts, or have been dropped to make room.
                alone = replace(outline, world_size=None)
                with suppress(GpuprobeError):  # It has no such step.
                    analysis = self._analyse(alone, choice, Depth.SUMMARY)
                    yield EarlierStart(past, replace(analysis, why_ranks_are_absent=None), outline)

    @property
    def _is_sample(self) -> bool:
        folded = (rank.process.folded for rank in self.summary.ranks)
        return not self.choice.slowest and any(one and one.is_sample for one in folded)

    @cached_property
    def singles(self) -> Analysis:
        """It holds every chosen step that is still kept."""
        if not self._is_sample:
            return self.summary
        analysis = self._analyse(self._outline, self.choice, Depth.SINGLES)
        return add_weights_and_peaks(analysis, self._given)

    @cached_property
    def _parts(self) -> Parts:
        return Parts(self._outline, self.choice)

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
