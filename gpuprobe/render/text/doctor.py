from collections.abc import Iterable, Sequence

from gpuprobe.hardware.doctor.nccl_log import Choice, NcclLog, Transport
from gpuprobe.hardware.doctor.result import CustomAllreduce, Diagnosis, Finding, gpus_text
from gpuprobe.model.topology import Topology
from gpuprobe.render import topology_tables as tables
from gpuprobe.render.text.terminal import bullets, paragraphs, plain, table, table_with_names, wrap
from gpuprobe.util.words import counted, some_of

_TITLES = {"fine": "NO FAULT FOUND", "fault": "FAILED", "unknown": "CANNOT TELL"}
_ON = {True: "on", False: "off", None: "not known"}
_NOT_KNOWN = "not known"
_MATRIX_COLUMNS = 12
_MEANINGS = {"P2P": "GPU to GPU", "SHM": "through host memory", "NET": "over the network"}

Facts = Sequence[tuple[str, str | None]]


def render_diagnosis(found: Diagnosis) -> str:
    head = wrap(f"{_TITLES[found.verdict]}: {found.message}")
    for title, subjects in ("Checked", found.checked), ("Not checked", found.unchecked):
        if subjects:
            head += wrap(f"{title}: {', '.join(subjects)}.", "  ")
    if found.inputs:
        head += wrap(f"From {some_of(found.inputs)}. This host was not inspected.")
    faults = [finding for finding in found.findings if finding.severity == "warning"]
    notes = [finding for finding in found.findings if finding.severity != "warning"]
    return paragraphs(
        head,
        _section("Faults", _findings(faults)),
        _section("Recording", _facts(_recorder(found))),
        *(_topology(found, found.topology) if found.topology and found.topology.gpus else ()),
        _section("NCCL's log", _facts(_log(found.nccl_log))),
        _section("Custom allreduce", _facts(_custom_allreduce(found.custom_allreduce))),
        _section("NCCL variables", _variables(found)),
        _section("Worth knowing", _findings(notes)),
        _section("Not seen", bullets(found.caveats)),
    )


def _section(title: str, lines: list[str]) -> list[str]:
    return [*wrap(title), *lines] if lines else []


def _findings(findings: Iterable[Finding]) -> list[str]:
    return [
        line
        for finding in findings
        for line in (*wrap(finding.message, "- "), *wrap(finding.advice or "", "  Try: "))
    ]


def _facts(facts: Facts) -> list[str]:
    width = max((len(name) for name, _ in facts), default=0)
    return [
        line
        for name, value in facts
        for line in wrap(value or _NOT_KNOWN, f"  {name:<{width}}  ", " " * (width + 4))
    ]


def _with_cuda(text: str | None, cuda: str | None) -> str | None:
    return ", ".join(filter(None, (text, cuda and f"for CUDA {cuda}"))) or None


def _recorder(found: Diagnosis) -> Facts:
    recorder, topology = found.recorder, found.topology
    if recorder is None:
        return []

    def none_if(*causes: str) -> str | None:
        """What a trial never got to look for is not known."""
        return "none found" if any(finding.id in causes for finding in found.findings) else None

    driver = topology.driver if topology else None
    release = recorder.framework and f"{recorder.framework} {recorder.framework_version}"
    framework = _with_cuda(release, recorder.framework_cuda_version)
    cuda = recorder.driver_cuda_version or (topology and topology.driver_cuda_version)
    version = f" (version {recorder.cupti_version})" if recorder.cupti_version else ""
    works = {True: "yes: the recorder attached to CUPTI", False: "no", None: None}
    return [
        ("Will work", works[recorder.works]),
        ("Driver", _with_cuda(driver, cuda or None) or none_if("no-driver")),
        ("Python", recorder.python),
        ("Framework", framework or none_if("no-framework", "no-driver", "no-cuda-gpu")),
        ("CUPTI", f"{recorder.cupti}{version}" if recorder.cupti else none_if("no-cupti")),
        ("nsys", recorder.nsys or "none found; only `record --nsys` and .nsys-rep files need it"),
        ("Other profilers", ", ".join(recorder.other_profilers) or "none in this environment"),
    ]


def _matrix(rows: list[list[str]]) -> list[str]:
    return [
        line
        for at in range(1, len(rows[0]) if rows else 0, _MATRIX_COLUMNS)
        for line in table(
            [[f"  {row[0]}", *row[at : at + _MATRIX_COLUMNS]] for row in rows], left=(0,)
        )
    ]


def _topology(found: Diagnosis, topology: Topology) -> list[list[str]]:
    title = f"GPUs of {topology.host}" if topology.host else "GPUs"
    if found.visible and found.visible.setting is not None and found.visible.gpus:
        title += " (only those in CUDA_VISIBLE_DEVICES, numbered as in nvidia-smi)"
    rows = [[f"  {row[0]}", *map(plain, row[1:])] for row in tables.gpu_rows(topology)]
    paths = _matrix(tables.path_rows(topology))
    return [
        _section(title, table_with_names(rows, left=range(len(rows[0]))) if rows else []),
        _section("Paths", paths and paths + wrap(tables.path_legend(topology), "  ")),
        _section("P2P support, as the driver reports it", _matrix(tables.p2p_rows(topology))),
        _facts(tables.host_facts(topology)),
    ]


def _custom_allreduce(groups: list[CustomAllreduce]) -> Facts:
    def said(group: CustomAllreduce) -> str:
        vllm, sglang = (f"{_ON[use.on]}: {use.reason}" for use in (group.vllm, group.sglang))
        return f"vLLM and SGLang {vllm}" if vllm == sglang else f"vLLM {vllm}. SGLang {sglang}"

    return [(f"TP={len(group.gpus)}, {gpus_text(group.gpus)}", said(group)) for group in groups]


def _variables(found: Diagnosis) -> list[str]:
    if found.variables is None or not (found.variables or found.custom_allreduce):
        return []
    lines = [
        line
        for variable in found.variables
        for line in wrap(f"{variable.name}={variable.value}  ({variable.source})", "  ", "    ")
    ]
    return lines or ["  none in the input" if found.inputs else "  none set"]


def _transport(transport: Transport) -> str:
    pairs = some_of([f"{source}>{target}" for source, target in transport.pairs], 8)
    channels = counted(transport.channels, "channel")
    return f"{transport.name} ({_MEANINGS[transport.kind]}), {channels}, ranks {pairs}"


def choice_text(choice: Choice) -> str:
    ends = (f"{size:,}" for size in (choice.min_bytes, choice.max_bytes) if size is not None)
    sizes = " to ".join(dict.fromkeys(ends))
    what = f"{choice.collective or 'collectives'} {f'of {sizes} bytes' if sizes else 'in groups'}"
    return f"{choice.protocol}, {choice.algorithm}: {what} ({counted(choice.calls, 'call')})"


def _log(log: NcclLog | None) -> Facts:
    if log is None:
        return []

    def listed(values: Sequence[object]) -> str:
        return some_of(list(map(str, values)), 8)

    def several(name: str, values: list[str]) -> Facts:
        return [("" if i else name, value) for i, value in enumerate(values or ["not logged"])]

    return [
        ("Version", listed(log.versions)),
        ("Hosts", listed(log.hosts)),
        ("Ranks", listed(log.ranks)),
        ("Nodes", listed(log.nodes)),
        ("Channels", listed(log.channels)),
        ("Path", listed([path.replace("NVL", "NVLink") for path in log.paths]) or "not logged"),
        *several("Transport", list(map(_transport, log.transports))),
        *several("Protocol", list(map(choice_text, log.choices))),
    ]
