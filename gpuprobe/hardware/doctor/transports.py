"""What NCCL's own log shows that it chose."""

from collections.abc import Iterator, Sequence

from gpuprobe.hardware.doctor.nccl_log import NcclLog
from gpuprobe.hardware.doctor.result import SWEEP, Finding
from gpuprobe.hardware.doctor.variables import p2p_level
from gpuprobe.util.words import counted, ranks_text, some_of


def uses_pcie(log: NcclLog) -> bool | None:
    if paths := set(log.paths) - {"LOC"}:  # That is of a GPU alone on its node.
        return not paths <= {"NVL", "NVB"}
    return True if any(transport.kind == "SHM" for transport in log.transports) else None


def suspect_p2p(log: NcclLog | None) -> str | None:
    """Unless the log shows that P2P is not in use."""
    if log and log.transports and all(transport.kind != "P2P" for transport in log.transports):
        return None
    return (
        "Run it with NCCL_P2P_DISABLE=1. If that works, P2P is broken: `gpuprobe doctor`, as root "
        "on that host, shows ACS and the IOMMU."
    )


def if_it_hung(log: NcclLog | None) -> str:
    return suspect_p2p(log) or (
        "P2P is not in use, so ACS and the IOMMU are unlikely causes. Check that every rank "
        "started and that /dev/shm has free space. Between hosts, check NCCL_SOCKET_IFNAME and "
        "the firewall."
    )


def nccl_advice(said: Sequence[str], log: NcclLog | None) -> str | None:
    if any(
        "/dev/shm" in text or "shared memory" in text or "posix_fallocate" in text for text in said
    ):
        return "Give all ranks one /dev/shm with room in it: for Docker, `--shm-size=8g`."
    if log and (log.warnings or log.transports):
        return None
    return "Run it again with NCCL_DEBUG=INFO to get NCCL's own log."


def log_findings(log: NcclLog, errors: Sequence[str]) -> Iterator[Finding]:
    for name, lead, said in (
        ("nccl-warning", "NCCL warned", log.warnings),
        ("nccl-error", "A call to NCCL failed", errors),
    ):
        if quoted := some_of([f'"{text}"' for text in said], 2):
            yield Finding(name, "warning", f"{lead}: {quoted}.", nccl_advice(said, log))
    networks = [transport.name for transport in log.transports if transport.kind == "NET"]
    # NCCL prefers GPUDirect RDMA where it is faster than the way between two GPUs.
    if log.is_one_host and not all(name.endswith("/GDRDMA") for name in networks):
        yield Finding(
            "network-within-host",
            "warning",
            f"Ranks on one host communicate through {some_of(networks)}: neither P2P nor shared "
            "memory was available.",
            "Unset NCCL_SHM_DISABLE, and give all ranks the same /dev/shm.",
        )
    elif any(name.startswith("NET/Socket") for name in networks):
        message = "NCCL uses TCP sockets, its slowest transport."
        advice = "If the hosts have RDMA, check NCCL_IB_DISABLE, NCCL_IB_HCA and /dev/infiniband."
        yield Finding("sockets", "info", message, advice)
    pairs = {pair for t in log.transports for pair in t.pairs}
    if shared := {pair for t in log.transports if t.kind == "SHM" for pair in t.pairs}:
        yield Finding(
            "through-host-memory",
            "info",
            f"NCCL copies through host memory (SHM), and not by P2P, on {len(shared)} of "
            f"{counted(len(pairs), 'connection')} between ranks.",
            f"On that host, measure NCCL_P2P_LEVEL=SYS and other settings with {SWEEP}.",
        )
    if log.unfinished_ranks:
        yield Finding(
            "unfinished-init",
            "info",
            f"On {ranks_text(log.unfinished_ranks)}, a communicator's set-up starts but never "
            "finishes. It hung or failed, or the log is cut off.",
            if_it_hung(log),
        )
    for words in log.custom_allreduce_off:
        yield Finding("custom-allreduce-off", "info", f'The engine said: "{words}."')


def implied_by_log(log: NcclLog) -> Iterator[Finding]:
    ranks = max(log.ranks, default=0)
    # With P2P off, NCCL's paths go round NVLink. The engines do not heed that setting.
    hides_nvlink = any(p2p_level(dict([variable])) == "LOC" for variable in log.variables)
    if log.paths and uses_pcie(log) and ranks > 2 and not hides_nvlink:
        message = (
            f"NVLink does not join all {ranks} ranks, so at TP={ranks} vLLM's and SGLang's custom "
            "allreduce will be off."
        )
        yield Finding("custom-allreduce-off", "info", message)


def log_caveats(log: NcclLog) -> Iterator[str]:
    if not log.transports:
        yield (
            "The log names no transport. NCCL logs them under NCCL_DEBUG=INFO, at the latest on "
            "the first collective, and only if NCCL_DEBUG_SUBSYS is unset or includes INIT."
        )
    if not log.choices:
        yield (
            "The log does not show the protocol, and kernel names do not reveal it. Add "
            "NCCL_DEBUG_SUBSYS=INIT,ENV,GRAPH,TUNING."
        )
    if any(transport.kind == "P2P" for transport in log.transports) and not log.paths:
        yield "P2P may be NVLink or PCIe. NCCL says which with GRAPH in NCCL_DEBUG_SUBSYS."
    if log.is_deduplicated:
        yield "Ray dropped lines that look alike, so ranks are missing. Set RAY_DEDUP_LOGS=0."
    if len(log.ranks) > 1:
        yield "Communicators of several sizes are shown together; each numbers its own ranks."
