"""A recording's graphs and captures, joined by time to what the hooks saw being captured."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuprobe.model.recording_format import Records
from gpuprobe.model.trace import Graph, Pause
from gpuprobe.readers.common.facts import CaptureSpan
from gpuprobe.readers.recording.calls import known_contents
from gpuprobe.util.columns import UNKNOWN


def read_graphs(records: Records, spans: Sequence[CaptureSpan], last_step_ns: int) -> list[Graph]:
    captured = records["capture_start"]
    columns = known_contents(records["contents"], records["sized"] != 0) | {
        "id": records["id"],
        "nodes": np.where(records["nodes"] > 0, records["nodes"].astype(np.int64), UNKNOWN),
        "capture_ns": np.where(captured != 0, records["capture_end"] - captured, UNKNOWN),
        "replays": records["replays"],
        "instantiated_ns": records["instantiated"],
        # A server that stops in good order destroys the graphs that it served with, too.
        "discarded": (records["destroyed"] != 0) & (records["destroyed"] <= last_step_ns),
    }
    graphs = []
    for row in zip(*(column.tolist() for column in columns.values()), strict=True):
        values: list[Any] = [None if value == UNKNOWN else value for value in row]
        graphs.append(Graph(**dict(zip(columns, values, strict=True))))

    # The middle of a capture, so that a slight difference between the clocks does not matter.
    middle = captured // 2 + records["capture_end"] // 2
    for span in sorted(spans, key=lambda span: -span.duration_ns):
        inside = (middle >= span.start_ns) & (middle < span.start_ns + span.duration_ns)
        for index in np.flatnonzero(inside & (captured != 0)).tolist():
            for name in "tokens", "draft", "piecewise", "discarded":
                if getattr(span, name) is not None:
                    setattr(graphs[index], name, getattr(span, name))
    return graphs


def capture_pauses(captures: Records) -> list[Pause]:
    times = zip(captures["start"].tolist(), captures["end"].tolist(), strict=True)
    return [Pause("capture", start, end - start) for start, end in times if 0 < start <= end]
