"""A recording of format 1 or 2, read whole, as if it were a ring that held all its steps."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from gpuprobe.analysis.steps import analyse
from gpuprobe.model.recording_format import SPAN, Records
from gpuprobe.model.step_fields import INFERRED
from gpuprobe.model.trace import CallKind, Trace
from gpuprobe.readers.common.facts import merge_facts
from gpuprobe.readers.recording.blocks import layout, process
from gpuprobe.readers.recording.blocks.file import RecordingFile
from gpuprobe.readers.recording.sealed.frames import Frame

_COPIED = ("start", "kind", "path", "declared_path", "requests", "tokens", "padded_tokens")


class OldRecording:
    """It has what the live view uses of a ProcessFile."""

    def __init__(self, path: Path) -> None:
        self.trace = process.read(path)
        file, first = RecordingFile(path), self.trace.processes[0]
        self.header, self.captures = file.header(), file.records("capture")
        self.facts = merge_facts(file.texts()[layout.TEXT_FACTS].values())[0]
        self.wall_clock = [(0, 0)]
        self.ends_early = first.ends_early
        self.slices: list[Frame] = []
        self.ring = self.unsealed = _spans(replace(self.trace, processes=[first]))
        self.spans, self.steps_begun = len(self.ring), int(self.ring["is_step"].sum())


def _spans(trace: Trace) -> Records:
    """Its steps, and then one span with all that was launched outside them."""
    analysis, (own,) = analyse(trace), trace.processes
    marked = own.ranges if len(own.ranges) else own.hook_steps
    spans = np.zeros(len(marked) + 1, SPAN)
    spans["serial"] = spans["number"] = np.arange(len(spans))
    steps, outside = spans[:-1], spans[-1:]
    steps["is_step"], steps["start"], steps["end"] = 1, marked.start, marked.end * marked.closed
    launches = {
        CallKind.GRAPH: spans["target"]["graph_launches"],
        CallKind.KERNEL: spans["target"]["loose"]["kernels"],
    }
    for rank in analysis.ranks if analysis.step_source != INFERRED else ():
        rows = np.searchsorted(steps["start"], rank.steps["start"])
        for name in _COPIED:
            spans[name][rows] = rank.steps[name]
        spans["period"][rows] = rank.steps["duration_ns"]
        spans["follows_on"][rows] = rank.steps["duration_ns"] > 0
        for kind, column in launches.items():
            column[rows] = rank.steps[f"{kind.name.lower()}_launches"].clip(min=0)
    for kind, column in launches.items():
        column[-1] = max(int(own.calls.count.sum(where=own.calls.kind == kind) - column.sum()), 0)
    outside["start"] = own.calls.end.max(initial=1)
    return spans
