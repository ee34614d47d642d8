"""A recording's counters and GPU records, as the tables of a Trace."""

import numpy as np

from gpuprobe.model.recording_format import Records
from gpuprobe.model.trace import CallKind, Calls, Operations
from gpuprobe.util.columns import UNKNOWN, Bools, Ints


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


def calls_from_counts(counts: Records, start: Ints, draft: bool) -> Calls:
    length = len(counts)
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


def operations_of(records: Records, names: Ints) -> Operations:
    return Operations.of(
        len(records),
        **{name: records[name] for name in ("start", "end", "kind", "stream")},
        correlation=correlation_keys(records),
        name=names,
    )
