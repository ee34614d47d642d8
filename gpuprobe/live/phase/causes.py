"""The evidence of why a server does not move, and what to try."""

from collections.abc import Iterator, Sequence

from gpuprobe.live.phase.ranks import Rank
from gpuprobe.live.phase.stalls import OpenWork, is_joining
from gpuprobe.live.phase.waiting import open_waits, wait_cause
from gpuprobe.live.sources.evidence import Evidence
from gpuprobe.live.status import Cause
from gpuprobe.live.words import time_span
from gpuprobe.util.words import percent, some_of

_JOINING_SECONDS = 30  # It takes a few as a rule.
_JOINING = {
    "nccl": Cause(
        "nccl-start",
        "Nothing has happened since NCCL started, which is where a broken peer-to-peer path "
        "between GPUs hangs. Start the server once with `NCCL_P2P_DISABLE=1` and "
        "`--disable-custom-all-reduce`. If that works, run `gpuprobe doctor` to check ACS and the "
        "IOMMU. If not, `NCCL_DEBUG=INFO` shows where it stops; across nodes, check "
        "`NCCL_SOCKET_IFNAME`.",
    ),
    "peers": Cause(
        "joining-ranks",
        "Nothing has happened since the ranks began their rendezvous, just before NCCL starts. "
        "Check that every rank was started and can reach the first, and that `NCCL_SOCKET_IFNAME` "
        "and `GLOO_SOCKET_IFNAME` name the right interface. On one host, try "
        "`NCCL_P2P_DISABLE=1`. `NCCL_DEBUG=INFO` shows where it stops.",
    ),
}


def causes_of(
    seen: Evidence, ranks: Sequence[Rank], work: OpenWork | None, is_stalled: bool
) -> list[Cause]:
    """What the log or /proc says outright is told at once, and the rest only of a stall."""
    causes = []
    for proc in [p for p in seen.living if p.state == "stopped"] if is_stalled else seen.stopped:
        whose = "".join(f" of {r}" for r in ranks if r.proc == proc and r.number is not None)
        message = (
            f"The {proc}{whose} is stopped, by a signal or a debugger. If by a signal, `kill "
            f"-CONT {proc.pid}` resumes it."
        )
        causes.append(Cause("stopped-process", message))
    is_explained = bool(causes)
    if work and is_stalled:
        causes += _of_a_stall(seen, work, is_explained)
    is_late = is_stalled or not seen.alive or (work and work.quiet(seen.now) > _JOINING_SECONDS)
    if is_late and not is_explained and (whom := is_joining(seen, ranks)):
        causes.append(_JOINING[whom])
    building = seen.log.state.building
    # The engine is bound to wait for a worker that builds.
    waits = [w for w in open_waits(seen) if is_stalled or not building or w.kind != "broadcast"]
    return causes + [wait_cause(wait) for wait in waits]


def _of_a_stall(seen: Evidence, stall: OpenWork, is_explained: bool) -> Iterator[Cause]:
    if spinning := [gpu for gpu in seen.gpus if gpu.spinning]:
        names = some_of([str(gpu.gpu) for gpu in spinning], 8)
        power = percent(max(gpu.power_share or 0 for gpu in spinning))
        message = (
            f"GPU {names}: busy but drawing at most {power} of the power limit, which is typical "
            "of a collective waiting for a peer."
        )
        if len(spinning) == len(seen.gpus) > 1 and not stall.lagging:
            message += " If this happens on every start, try `NCCL_P2P_DISABLE=1`."
        yield Cause("gpus-spinning", message)
    if is_explained:
        return
    for lock in stall.locks:
        message = (
            f"The build lock {lock.path} is {time_span(seen.now - lock.made)} old, and no "
            "compiler is running. If no other host builds there, remove it and restart the server."
        )
        yield Cause("build-lock", message)
    if seen.log.state.building and seen.alive and not seen.compilers and not stall.locks:
        message = (
            f"The log ends in a JIT build of {seen.log.state.building}, and no compiler is "
            "running. Check `dmesg` for a killed compiler, and the build cache for a stale lock."
        )
        yield Cause("jit-build", message)
