"""How the budget's columns fold into headlines, and when a headline is not known."""

from collections.abc import Mapping
from typing import Any

HEADLINES = {
    "compute": ("compute_ns", "memory_ns"),
    "communication": ("comm_transfer_ns", "comm_wait_ns", "comm_unsplit_ns"),
    "launches": ("launch_ns", "dispatch_ns"),
    "gpu_gaps": ("queued_gap_ns",),
    "host": ("between_steps_ns",),
    "not_visible": ("graph_opaque_ns", "unknown_ns"),
}
# Hidden kernels may be compute or communication, with gaps between them: a zero is no finding.
NEED_KERNELS = ("compute", "communication", "gpu_gaps")
# Only the calls tell why the GPU was idle.
NEED_CALLS = ("launches", "gpu_gaps", "host")


def headlines_of_row(row: Mapping[str, Any]) -> dict[str, int | None]:
    """Of a timed step."""
    times: dict[str, int | None] = {
        name: sum(row[column] for column in columns) for name, columns in HEADLINES.items()
    }
    if row["collectives"] is None:
        times |= {name: times[name] or None for name in NEED_KERNELS}
    if row.get("maybe_comm_ns"):
        times["communication"] = times["communication"] or None
    if row["kernel_launches"] is None:
        times |= dict.fromkeys(NEED_CALLS)
    if row["edge"]:  # The idle time before it is not explained.
        times["host"] = times["host"] or None
    return times
