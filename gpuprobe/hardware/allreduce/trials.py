"""From how the ranks ended to timings, or to the finding that there are none."""

from collections.abc import Sequence
from statistics import median

import numpy as np

from gpuprobe.hardware.allreduce.launching import Ending
from gpuprobe.hardware.allreduce.plan import Plan
from gpuprobe.hardware.allreduce.result import Finding, Timing
from gpuprobe.model.floor import bus_bandwidth
from gpuprobe.util.words import ranks_text, some_of

Trial = Sequence[Ending]

_SAMPLES_FOR_P99 = 100
# A host that takes this share of a call's time to issue it leaves the GPU waiting.
_HOST_BOUND = 0.8
_LONGEST_ERROR = 600
# Seconds that sound ranks may show no progress: CUDA and NCCL take long to start on many GPUs.
_QUIET_SECONDS = {"nccl": 30, "gloo": 3}
_SUSPECT_P2P = (
    "Try it with `NCCL_P2P_DISABLE=1`. If that works, peer-to-peer is broken on this host: "
    "`gpuprobe doctor` shows ACS and the IOMMU, and turning either off weakens isolation."
)


def find_fault(trial: Trial, seconds: float, backend: str, p2p_is_off: bool) -> Finding | None:
    """One rank's fault ends the others too, so the kinds are tried from cause to effect."""
    see_logs = "Read the ranks' logs" + (", with `NCCL_DEBUG=INFO`." if backend == "nccl" else ".")
    advice = _SUSPECT_P2P if backend == "nccl" and not p2p_is_off else see_logs
    for ending in trial:
        if ending.wrong_sums:
            message = f"Rank {ending.rank} got wrong sums {ending.stage}: {ending.wrong_sums}."
            return Finding("wrong-sums", message, f"Do not serve with this set-up. {advice}")
    if failed := [ending for ending in trial if ending.exit_code]:
        # A rank that died without a word is the cause of the errors of those that lost it.
        return _crash(min(failed, key=lambda ending: ending.error is not None), see_logs)
    hung = [ending for ending in trial if ending.exit_code is None]
    if not hung:
        return None
    stages: dict[str, list[int]] = {}
    for ending in hung:
        stages.setdefault(ending.stage, []).append(ending.rank)
    where = "; ".join(f"{ranks_text(ranks)} {stage}" for stage, ranks in stages.items())
    still = min(ending.still_seconds for ending in hung)
    if still < max(_QUIET_SECONDS[backend], min(seconds / 2, 30)):
        message = (
            f"It was stopped at the limit of {seconds:g} s, {still:.0f} s after its last "
            f"progress, which is too soon to call it a hang: {where}."
        )
        return Finding("time-limit", message, "Raise --timeout, or lower --duration.")
    message = f"It hung for {still:.0f} s, and was stopped at the limit of {seconds:g} s: {where}."
    return Finding("deadlock", message, advice)


def _crash(ending: Ending, advice: str) -> Finding:
    code = ending.exit_code or 0
    how = ending.error or (f"signal {-code} ended it" if code < 0 else f"it exited with {code}")
    message = f"Rank {ending.rank} failed while {ending.stage}: {how[:_LONGEST_ERROR].rstrip('.')}."
    if "out of memory" in how.lower():
        return Finding("memory", message, "Free the GPUs, or lower --batch and --prefill.")
    if ending.stage.startswith("capturing"):
        advice = "Give --no-graph to time eager calls alone."
    return Finding("crash", message, advice)


def find_survivors(trial: Trial) -> Finding | None:
    left = [f"{ending.survivor} on {ending.host}" for ending in trial if ending.survivor]
    if not left:
        return None
    return Finding(
        "stuck-process",
        f"SIGKILL did not end process {some_of(left, 8)}, so nothing more was tried.",
        "It is stuck in the driver. Look for Xid errors in `dmesg`; the GPUs may need a reset.",
    )


def summarise(plan: Plan, rounds: Sequence[Trial]) -> list[Timing]:
    timings = []
    for size in plan.sizes:
        calls = (size.per_step or plan.allreduces) if size.phase == "decode" else None
        for place, first in enumerate(rounds[0][0].measured):
            if first.bytes != size.bytes:
                continue
            rows = [[ending.measured[place] for ending in trial] for trial in rounds]
            # By round: the slowest rank's median and p99. An event's clock can read 0.
            figures = np.array(
                [
                    np.percentile([r.samples_ns for r in row], (50, 99), axis=1).max(1)
                    for row in rows
                ]
            ).clip(min=1)
            middle, p99 = np.median(figures, axis=0).tolist()
            samples = min(len(row[0].samples_ns) for row in rows)
            host_ns = median(max(rank.host_ns for rank in row) for row in rows)
            issued_singly = plan.backend == "nccl" and first.mode == "eager"
            timings.append(
                Timing(
                    phase=size.phase,
                    tokens=size.tokens,
                    bytes=size.bytes,
                    mode=first.mode,
                    median_ns=middle,
                    p99_ns=p99 if samples >= _SAMPLES_FOR_P99 else None,
                    samples=samples,
                    calls_per_sample=first.calls,
                    bus_gb_per_s=bus_bandwidth(size.bytes, middle, len(rounds[0])),
                    ns_per_step=middle * calls if calls else None,
                    host_bound=host_ns >= _HOST_BOUND * middle if issued_singly else None,
                    round_medians_ns=figures[:, 0].tolist(),
                    calls_per_step=calls,
                )
            )
    return timings


def as_served(timings: Sequence[Timing]) -> list[Timing]:
    """One for each size. Small eager calls would show the host, and not the link."""
    has_graphs = any(timing.mode == "graph" for timing in timings)
    modes = {"decode": "graph" if has_graphs else "eager", "prefill": "eager"}
    return [timing for timing in timings if timing.mode == modes[timing.phase]]
