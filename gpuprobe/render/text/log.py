"""What a server's log says, in a few lines of the report."""

from gpuprobe.analysis.log import CaptureSummary, LogSummary
from gpuprobe.model.log_state import Failure, Resources
from gpuprobe.render.text.terminal import wrap
from gpuprobe.util.words import counted

_LONGEST_MESSAGE = 260
_CAUSES = {
    "out_of_memory": "out of memory",
    "unsupported_operation": "an operation that cannot be captured",
    "backend": "a backend error",
    "build": "a JIT build failed",
    "build_killed": "a JIT build was killed, usually for lack of memory; try `MAX_JOBS=2`",
}


def log_lines(log: LogSummary | None) -> list[str]:
    if log is None:
        return []
    lines = wrap(log_sentence(log))
    for title, text in log_facts(log).items():
        lines += wrap(text, f"  {title:<10}", " " * 12)
    return lines


def log_sentence(log: LogSummary) -> str:
    which = f" (the last of {log.starts:,} starts)" if log.starts > 1 else ""
    return f"According to {log.file}{which}, the server's last phase is {log.phase}."


def log_facts(log: LogSummary) -> dict[str, str]:
    rows = {
        "Failure": log.failure and _failure(log.failure),
        "Start-up": _timeline(log),
        "Capture": log.capture and _capture(log.capture, len(log.ranks) > 1),
        "Capacity": _capacity(log.resources),
    }
    return {title: text for title, text in rows.items() if text}


def _seconds(ns: int) -> str:
    return f"{ns / 1e9:,.0f} s" if ns >= 5e8 else "<1 s"


def _failure(failure: Failure) -> str:
    cause = f" ({_CAUSES[failure.cause]})" if failure.cause else ""
    rank = "" if failure.rank is None else f" on rank {failure.rank}"
    message = failure.message
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[: _LONGEST_MESSAGE - 1]}…"
    return f"while {failure.phase}{rank}{cause}: {message}"


def _timeline(log: LogSummary) -> str:
    parts = [
        f"{phase.name} {'unfinished' if phase.duration_ns is None else _seconds(phase.duration_ns)}"
        for phase in log.timeline
    ]
    ready = "" if log.ready_after_ns is None else f"; ready after {_seconds(log.ready_after_ns)}"
    # The engine's own figure for a phase is shorter, and may stand nearby.
    how = " (each until the next began)" * (len(parts) > 1)
    return ", ".join(parts) + how + ready if parts else ""


def _capture(capture: CaptureSummary, names_rank: bool) -> str:
    parts = []
    if capture.graphs_captured is not None and capture.graphs_planned:
        parts.append(f"{capture.graphs_captured:,} of {counted(capture.graphs_planned, 'graph')}")
    if capture.duration_ns is not None:
        parts.append(_seconds(capture.duration_ns))
    if (took := capture.took_gib) is not None:
        # The engine gives the change in free memory, and it may empty a cache meanwhile.
        freed = f"its size is not known, since free memory rose by {-took:.2f} GiB meanwhile"
        parts.append(freed if took < 0 else f"took {took:.2f} GiB")
    if (before := capture.free_before_gib) is not None:
        after = "" if capture.free_after_gib is None else f" and {capture.free_after_gib:.2f} after"
        parts.append(f"{before:.2f} GiB free before{after}")
    return ", ".join(parts) + (f" (rank {capture.rank})" if parts and names_rank else "")


def _capacity(resources: Resources) -> str:
    facts = (
        ("weights {:.2f} GiB", resources.weights_gib),
        ("KV cache {:,} tokens", resources.kv_cache_tokens),
        ("KV memory {:.2f} GiB", resources.kv_cache_gib),
        ("context {:,}", resources.max_model_length),
        ("{:,} tokens per batch", resources.max_batched_tokens),
    )
    return ", ".join(text.format(value) for text, value in facts if value is not None)
