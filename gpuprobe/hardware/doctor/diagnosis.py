"""Puts the checks together, for this host or for what was saved on another, never for both."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from gpuprobe.hardware.doctor.benchmarks import benchmark_doubts, benchmark_findings, describe
from gpuprobe.hardware.doctor.coverage import add_coverage
from gpuprobe.hardware.doctor.custom_allreduce import custom_allreduce, custom_allreduce_findings
from gpuprobe.hardware.doctor.links import link_caveats, link_findings
from gpuprobe.hardware.doctor.peers import peer_caveats, peer_findings
from gpuprobe.hardware.doctor.recorder import check_recorder
from gpuprobe.hardware.doctor.result import Diagnosis, Finding, Variable
from gpuprobe.hardware.doctor.saved import Saved, read_saved
from gpuprobe.hardware.doctor.transports import (
    if_it_hung,
    implied_by_log,
    log_caveats,
    log_findings,
    uses_pcie,
)
from gpuprobe.hardware.doctor.variables import listed, variable_findings, variables_in_force
from gpuprobe.hardware.harness.runner import Runner
from gpuprobe.hardware.topology.survey import survey
from gpuprobe.hardware.topology.visible import Visible, visible_gpus
from gpuprobe.model.topology import Topology
from gpuprobe.util.words import counted, some_of

_MATRIX_LACKS = (
    "A saved matrix has no link speeds, ACS, IOMMU or NCCL settings. For those, run "
    "`gpuprobe doctor` on that host."
)


def diagnose_host(runner: Runner, seconds: float) -> Diagnosis:
    """`seconds` is for NVML, and again for the interpreter."""
    found = Diagnosis(variables=variables_in_force())
    runner.progress("a survey of the GPUs")
    host = survey(seconds)
    runner.deadline = time.monotonic() + seconds
    found.recorder, found.findings = check_recorder(runner)
    doubt = _add_host(found, host, os.environ)
    if found.topology and found.topology.pairs:
        found.caveats.append(
            "These variables come from this shell. A service may have different ones."
        )
    if not doubt and found.recorder.works is None:
        doubt = "No fault found in the interconnect, but whether recording will work is not known."
    _conclude(found, doubt, ["Recording will work."])
    return found


def diagnose_saved(paths: Sequence[Path]) -> Diagnosis:
    saved = read_saved(paths)
    found = Diagnosis(inputs=list(map(str, paths)), nccl_log=saved.log, caveats=saved.caveats)
    found.nccl_tests = list(map(describe, saved.benchmarks))
    run, log, doubt = saved.run, saved.log, None
    if run and run.command:
        found.variables = listed(run.environment, "manifest")
    if log and (log.variables or log.transports):
        known = found.variables or []
        pairs = {(variable.name, variable.value) for variable in known}
        found.variables = known + [Variable(*v, "log") for v in log.variables if v not in pairs]
    if run and run.topology:
        doubt = _add_host(found, run.topology, run.environment)
        if not run.command or any("CUDA_VISIBLE_DEVICES" in word for word in run.command):
            found.caveats.append("The server may have used only some of these GPUs.")
    elif saved.matrix:
        _add_pairs(found, saved.matrix)
        found.caveats.append(_MATRIX_LACKS)
        if any(pair.p2p is None for pair in saved.matrix.pairs):
            found.caveats.append("For P2P, add the output of `nvidia-smi topo -p2p r`.")
        if any(pair.path is None and not pair.nvlink for pair in saved.matrix.pairs):
            doubt = "The path between some GPUs is not in the input: add `nvidia-smi topo -m`."
    if log:
        # What NCCL did outranks what it could be expected to do.
        seen = list(log_findings(log, saved.errors))
        settled = {f.id for f in seen} | ({"through-host-memory"} if log.transports else set())
        found.findings = seen + [f for f in found.findings if f.id not in settled]
        if not found.topology and not log.custom_allreduce_off:
            found.findings += implied_by_log(log)
        found.caveats += log_caveats(log)
    found.findings[:0] = benchmark_findings(saved.benchmarks, log)
    if saved.unready and not (log and log.unfinished_ranks):
        message = f"In {saved.unready}, NCCL starts and the server does not become ready."
        advice = f"See with `gpuprobe status` whether it stopped in NCCL. {if_it_hung(log)}"
        found.findings.append(Finding("unfinished-start", "info", message, advice))
    _conclude(found, next(_doubts(saved), doubt) or _too_little(saved, found.topology))
    return found


def _doubts(saved: Saved) -> Iterator[str]:
    """One input that may hide a fault is not outweighed by another that shows none."""
    yield from benchmark_doubts(saved.benchmarks)
    if saved.unfinished or (saved.log and saved.log.unfinished_ranks):
        yield "The log ends before NCCL's set-up does."
    if saved.unready:
        yield "The server's log ends before it is ready, so NCCL may have hung."
    if saved.cut_off:
        yield f"The end of {some_of(saved.cut_off)} is missing. Copy it again."


def _too_little(saved: Saved, topology: Topology | None) -> str | None:
    """Unless some check that matters could have failed."""
    if saved.benchmarks or (saved.log and saved.log.transports):
        return None
    if topology and not topology.pairs:
        return "There is one GPU, and saved files cannot show whether recording will work."
    if saved.run and saved.run.topology:
        return None
    if saved.log:
        return "The log does not say how NCCL connected the ranks."
    if not topology:
        return "This run has no topology in its manifest, and no line of NCCL's in its output."
    if topology.is_all_nvlink and all(pair.p2p for pair in topology.pairs):
        return None
    more = "the output of `all_reduce_perf`, or run `gpuprobe doctor` on that host"
    if topology.is_all_nvlink:
        more = "`nvidia-smi topo -p2p r`"
    return f"{_layout(topology)} That shows the layout, but not whether it works: add {more}."


def _add_host(found: Diagnosis, host: Topology, environment: Mapping[str, str]) -> str | None:
    """Returns what keeps it from being judged, if anything does."""
    found.topology = host
    cause = f" (NVML: {host.nvml_error})" if host.nvml_error else ""
    if not host.gpus:
        return f"No NVIDIA GPU was found{cause}."
    if host.nvml_error:
        found.caveats.append("These are all the GPUs on the bus, visible to CUDA or not.")
    else:
        found.visible = visible_gpus(host.gpus, environment)
        found.findings += _visibility_findings(found.visible, len(host.gpus))
        if found.visible.gpus is None:
            found.caveats.append("Which GPUs CUDA_VISIBLE_DEVICES means is unknown: all are shown.")
        else:
            found.topology = host.only(found.visible.gpus)
    topology = found.topology
    if not topology.gpus:
        return f"CUDA_VISIBLE_DEVICES hides every GPU, of {len(host.gpus)}."
    found.acs = topology.acs
    found.findings += link_findings(topology)
    _add_pairs(found, topology)
    found.caveats += [*link_caveats(topology), *peer_caveats(topology)]
    if host.nvml_error:
        gpus = counted(len(host.gpus), "NVIDIA GPU")
        return f"The bus has {gpus}, but the driver reported none{cause}. Try `nvidia-smi`."
    if topology.pairs and not any(gpu.link.width for gpu in topology.gpus):
        return "Neither NVML nor sysfs gave the GPUs' links."
    return None


def _add_pairs(found: Diagnosis, topology: Topology) -> None:
    found.topology = topology
    uses_uuids = bool(found.visible and found.visible.uses_uuids)
    found.custom_allreduce = custom_allreduce(topology, uses_uuids)
    settings = {variable.name: variable.value for variable in found.variables or ()}
    found.findings += peer_findings(topology, settings)
    found.findings += custom_allreduce_findings(topology, found.custom_allreduce)


def _visibility_findings(visible: Visible, gpus: int) -> Iterator[Finding]:
    if visible.bad_entry is not None and visible.setting != "-1":
        effect = "does not name exactly one GPU, so CUDA ignores it and all after it"
        if visible.repeats:
            effect = "names a GPU twice, so CUDA uses none"
        message = f'"{visible.bad_entry}" in CUDA_VISIBLE_DEVICES {effect}.'
        advice = f"Give indexes below {gpus}, or UUIDs from `nvidia-smi -L`, and not both."
        yield Finding("visible-devices", "warning", message, advice)
    if visible.order_is_unknown:
        message = (
            "The GPUs are different models, so CUDA and nvidia-smi may number them differently."
        )
        yield Finding("device-order", "info", message, "Set CUDA_DEVICE_ORDER=PCI_BUS_ID.")


def _over_pcie(found: Diagnosis) -> bool | None:
    topology, log = found.topology, found.nccl_log
    if topology and topology.is_all_nvlink:
        return False
    if log and (log.paths or not topology):
        return uses_pcie(log)
    return True if topology and any(pair.nvlink is False for pair in topology.pairs) else None


def _layout(topology: Topology) -> str:
    if len(topology.gpus) == 1:
        return "There is one GPU, so there is no interconnect to check."
    pairs, count = topology.pairs, counted(len(topology.gpus), "GPU")
    if linked := sum(bool(pair.nvlink) for pair in pairs):
        which = "every pair" if linked == len(pairs) else f"{linked} of {len(pairs)} pairs"
        return f"{count}, with NVLink between {which}."
    is_known = all(pair.nvlink is False for pair in pairs)
    return f"{count} on PCIe alone." if is_known else f"{count}."


def _summary(found: Diagnosis) -> list[str]:
    if found.topology:
        return [_layout(found.topology)]
    kinds = sorted({t.kind for t in found.nccl_log.transports}) if found.nccl_log else []
    return [f"NCCL connected the ranks by {' and '.join(kinds)}."] if kinds else []


def _conclude(found: Diagnosis, doubt: str | None, if_fine: Sequence[str] = ()) -> None:
    add_coverage(found)
    found.findings += variable_findings(found.variables or [], _over_pcie(found))
    found.findings.sort(key=lambda finding: finding.severity != "warning")
    faults = sum(finding.severity == "warning" for finding in found.findings)
    topology = found.topology
    # With no GPU to be had, nothing can work, and that is nobody's fault.
    lacks_gpus = topology is not None and (not topology.gpus or topology.nvml_error is not None)
    if doubt and (not faults or (lacks_gpus and not (found.nccl_log or found.nccl_tests))):
        found.verdict, found.message = "unknown", doubt
        if lacks_gpus:
            for finding in found.findings:
                is_consequence = finding.id in ("no-driver", "no-cuda-gpu")
                finding.severity = "info" if is_consequence else finding.severity
    elif faults:
        summary = [] if doubt else _summary(found)
        found.verdict = "fault"
        found.message = " ".join([f"{counted(faults, 'fault')} found.", *summary])
    else:
        sentences = [*if_fine, *_summary(found)]
        if rows := sum(run.checked_rows for run in found.nccl_tests):
            sentences.append(f"nccl-tests finished with correct results in {counted(rows, 'row')}.")
        if topology and topology.pairs and "ACS" in found.unchecked:
            sentences.append("ACS could not be checked.")
        found.verdict, found.message = "fine", " ".join(sentences)
