"""What a verdict covers. A subject counts as checked only if a fault in it would have shown."""

from gpuprobe.hardware.doctor.result import Diagnosis


def add_coverage(found: Diagnosis) -> None:
    for subject, is_checked in _subjects(found).items():
        (found.checked if is_checked else found.unchecked).append(subject)


def _subjects(found: Diagnosis) -> dict[str, bool]:
    topology, log = found.topology, found.nccl_log
    gpus, pairs = (topology.gpus, topology.pairs) if topology else ([], [])
    subjects = {"recording": found.recorder.works is not None} if found.recorder else {}
    subjects["PCIe links"] = bool(gpus) and all(g.link.width and g.maximum.width for g in gpus)
    if len(gpus) == 1 and not (log or found.nccl_tests):
        return subjects
    subjects["paths"] = bool(pairs) and all(pair.path or pair.nvlink for pair in pairs)
    subjects["the driver's offer of P2P"] = bool(pairs) and all(pair.p2p for pair in pairs)
    if not (topology and topology.is_all_nvlink):
        is_bare_metal = bool(gpus) and not any(gpu.virtual for gpu in gpus)
        is_read = topology is not None and all(bridge.acs for bridge in topology.bridges)
        subjects["ACS"] = is_bare_metal and is_read and found.acs is not None
        subjects["the IOMMU"] = is_bare_metal and all(g.iommu not in (None, "on") for g in gpus)
    subjects["NCCL's variables"] = found.variables is not None
    if log:
        subjects["NCCL's warnings"] = bool(log.warnings or log.transports or log.hosts)
        subjects["NCCL's transports"] = bool(log.transports)
    subjects["the sums of real collectives"] = any(
        run.wrong_sums or (run.has_ended and run.checked_rows and run.ranks != 1)
        for run in found.nccl_tests
    )
    return subjects
