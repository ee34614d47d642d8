"""A recording's counters and call records, as the Calls of a Trace."""

import numpy as np

from gpuprobe.columns import UNKNOWN, Bools, Ints, at, find
from gpuprobe.kernel_names import Collective
from gpuprobe.readers.recording_file import Records
from gpuprobe.record import format as layout
from gpuprobe.trace import CallKind, Calls


def correlation_keys(records: Records) -> Ints:
    return records["window"].astype(np.int64) << 32 | records["correlation"]


def known_contents(contents: Records, sized: Bools) -> dict[str, Ints]:
    """Each figure is known only if every kernel that could add to it was identified."""
    named = sized & (contents["named_kernels"] == contents["kernels"])
    told_apart = named & (contents["ambiguous_collectives"] == 0)
    measured = told_apart & (contents["sized_allreduces"] == contents["allreduces"])
    known = {
        "kernels": sized,
        "collectives": named,
        "allreduces": told_apart,
        "allreduce_bytes": measured,
    }
    return {
        name: np.where(mask, contents[name].astype(np.int64), UNKNOWN)
        for name, mask in known.items()
    }


def calls_from_counts(counts: Records, draft: bool) -> Calls:
    length, start = len(counts), counts["start"]
    loose = known_contents(counts["loose"], np.ones(length, bool))
    replayed = known_contents(counts["replayed"], counts["unsized_graph_launches"] == 0)
    replayed["largest_launch"] = counts["largest_graph_kernels"]
    parts: tuple[tuple[CallKind, Ints, dict[str, Ints]], ...] = (
        (CallKind.KERNEL, counts["loose"]["kernels"], loose),
        (CallKind.GRAPH, counts["graph_launches"], replayed),
        (CallKind.CAPTURED, counts["captured_launches"], {}),
    )
    rows = Calls.concatenate(
        [
            Calls.of(
                length, start=start, end=start, kind=kind, count=count, draft=draft, **contents
            )
            for kind, count, contents in parts
        ]
    )
    return rows.take(rows.count > 0)


def calls_from_records(records: Records, graphs: Records) -> Calls:
    is_kernel = records["kind"] == CallKind.KERNEL
    collective = records["collective"]
    communicator = records["communicator"].astype(np.int64)
    named = collective != layout.UNNAMED_KERNEL
    is_allreduce = collective == Collective.ALLREDUCE
    own = np.zeros(len(records), layout.CONTENTS)
    own["kernels"] = 1
    own["named_kernels"] = named
    own["collectives"] = named & (collective != Collective.NONE)
    own["ambiguous_collectives"] = collective == Collective.AMBIGUOUS
    own["allreduces"] = is_allreduce
    own["sized_allreduces"] = is_allreduce & (records["allreduce_bytes"] >= 0)
    own["allreduce_bytes"] = np.where(own["sized_allreduces"], records["allreduce_bytes"], 0)

    of_kernel = known_contents(own, is_kernel)
    of_graph = known_contents(graphs["contents"], graphs["sized"] != 0)
    graph_row = find(graphs["id"].astype(np.int64), records["graph"].astype(np.int64))
    contents = {
        name: np.where(is_kernel, values, at(of_graph[name], graph_row))
        for name, values in of_kernel.items()
    }
    return Calls.of(
        len(records),
        start=records["start"],
        end=records["end"],
        kind=records["kind"],
        correlation=correlation_keys(records),
        count=1,
        draft=records["draft"],
        communicator=np.where(communicator, communicator, UNKNOWN),
        largest_launch=contents["kernels"],
        **contents,
    )
