from gpuprobe.analysis.caveats import SYNTHETIC
from gpuprobe.hardware.allreduce.result import DEFAULT, Change, Result, Setting, Sweep, Timing
from gpuprobe.hardware.allreduce.run_settings import describe
from gpuprobe.hardware.allreduce.settings import spelled
from gpuprobe.render.text.doctor import choice_text
from gpuprobe.render.text.terminal import (
    NOT_KNOWN,
    bullets,
    microseconds,
    milliseconds,
    paragraphs,
    plain,
    table,
    wrap,
)
from gpuprobe.util.words import counted, number, some_of

_TITLES = {"measured": "MEASURED", "failed": "FAILED", "unknown": "CANNOT TELL"}
_ON_CPUS = (
    "CPU FIGURES: measured with gloo, not on a GPU. Do not use them as a baseline for a GPU run."
)


def render_allreduce(result: Result) -> str:
    head = [SYNTHETIC] * result.synthetic
    head += [_ON_CPUS] if result.device == "cpu" and result.ranks else []
    head += wrap(f"{_TITLES[result.verdict]}: {result.message}")
    findings = []
    for finding in result.findings:
        if finding.message == result.message:
            head += wrap(finding.advice, "  > ", "    ")
            continue
        of = f" ({finding.setting})" if finding.setting and result.sweep else ""
        findings += wrap(f"{finding.id}{of}: {finding.message}", "- ")
        findings += wrap(finding.advice, "  > ", "    ")
    sweep, from_run = result.sweep, result.run_settings
    return paragraphs(
        head,
        ["Findings", *findings] if findings else [],
        _timings(result) if result.timings else [],
        _sweep(sweep, _unit(result)) if sweep else [],
        _commands(sweep) if sweep and sweep.best else [],
        ["NCCL's settings", *bullets(describe(from_run))] if from_run else [],
        ["What NCCL chose", *bullets(map(choice_text, result.choices))] if result.choices else [],
        _machine(result) + bullets(result.caveats),
        [f"Logs: {plain(result.logs)}"] if result.logs else [],
    )


def _unit(result: Result) -> str:
    return "CPU µs" if result.device == "cpu" else "µs"


def _timings(result: Result) -> list[str]:
    unit, timings = _unit(result), result.timings
    rows = [
        ["", "", "", "", "median", "p99", "bus", "ms per step"],
        [
            "Step",
            "tokens",
            "bytes",
            "calls",
            unit,
            unit,
            "GB/s",
            f"({number(result.allreduces_per_step)} calls)",
        ],
        *(_timing_row(timing, result.allreduces_per_step) for timing in timings),
    ]
    notes = ["Times are for one call on the slowest rank. The results were correct."]
    if (most := max(timing.calls_per_sample for timing in timings)) > 1:
        notes.append(
            f"Each sample is the mean of up to {most} calls, so p99 understates a single slow call."
        )
    if any(timing.p99_ns is None for timing in timings):
        notes.append("p99 needs 100 samples: raise --duration.")
    if any(timing.host_bound for timing in timings):
        notes.append("* Limited by how fast the host issued the calls, so the link may be faster.")
    return table(rows, left=(0, 3)) + wrap(" ".join(notes), "  ")


def _timing_row(timing: Timing, per_step: float) -> list[str]:
    calls = timing.calls_per_step or per_step
    part = f" for {number(calls)}" * (calls != per_step)
    return [
        timing.phase,
        NOT_KNOWN if timing.tokens is None else f"{timing.tokens:,}",
        f"{timing.bytes:,}",
        timing.mode + "*" * bool(timing.host_bound),
        microseconds(timing.median_ns),
        microseconds(timing.p99_ns),
        "<0.01" if 0 < timing.bus_gb_per_s < 0.005 else f"{timing.bus_gb_per_s:.2f}",
        "" if timing.ns_per_step is None else milliseconds(timing.ns_per_step) + part,
    ]


def _sweep(sweep: Sweep, unit: str) -> list[str]:
    """The size that ranks them, and the prefill. The JSON has the sizes between."""
    if not sweep.settings[0].changes:
        return []
    shown = _ends(sweep.settings[0])
    rows = [
        ["", *(cell for c in shown for cell in (c.phase, f"{c.bytes:,} bytes"))],
        ["Setting", *(cell for _ in shown for cell in (unit, "change, noise"))],
    ]
    for setting in sweep.settings:
        cells = [c for change in _ends(setting) for c in _cells(change, setting.name == DEFAULT)]
        blank = [NOT_KNOWN, setting.note or setting.status, "", ""]
        rows.append([setting.name, *(cells or blank)])
    return [
        *table(rows),
        f"  {sweep.rounds} rounds, each in fresh processes. ~ marks a change within its noise.",
    ]


def _ends(setting: Setting) -> list[Change]:
    return setting.changes[:1] + setting.changes[-1:]


def _cells(change: Change, is_default: bool) -> tuple[str, str]:
    if change.change is None or change.noise is None:
        return microseconds(change.median_ns), "" if is_default else NOT_KNOWN
    mark = "~" * (change.effect == "within_noise")
    return microseconds(change.median_ns), f"{mark}{change.change:+.0%} +/- {change.noise:.0%}"


def _commands(sweep: Sweep) -> list[str]:
    lines = ["Nothing was applied. To try it, start the server with:"]
    lines += (f"  {plain(command)}" for command in sweep.commands)
    if sweep.as_good:
        lines += wrap(f"These are as fast, within noise: {'; '.join(sweep.as_good)}.")
    return lines


def _machine(result: Result) -> list[str]:
    if not result.torch:
        return []
    names = [gpu.name for gpu in result.gpus]
    facts = [f"{names.count(name)} x {name}" for name in dict.fromkeys(names)]
    facts += [f"torch {result.torch}", *([f"NCCL {result.nccl}"] if result.nccl else [])]
    hosts = some_of(result.hosts)
    hosts = f"{counted(len(result.hosts), 'host')} ({hosts})" if result.hosts[1:] else hosts
    lines = wrap(f"On {hosts or 'this host'}: {', '.join(facts)}, {result.dtype}.")
    return lines + (wrap(f"With: {spelled(result.environment)}") if result.environment else [])
