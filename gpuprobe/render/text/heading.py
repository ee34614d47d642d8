"""What a report is of, for a reader who has only the report."""

from collections import Counter

from gpuprobe.analysis.report import Report
from gpuprobe.render.blocks import Block, Fitted, Item
from gpuprobe.render.text.terminal import WIDTH, plain, wrap
from gpuprobe.util.short_names import model_name
from gpuprobe.util.time_of_day import period_text, span_text
from gpuprobe.util.words import counted, duration, some_of

_MOST_INPUTS = 3
_BETWEEN = " | "


def heading_facts(report: Report) -> dict[str, str]:
    """By label. The values are printable, and are not escaped for HTML or Markdown."""
    engine, served = report.engine, (report.setup.settings or {}).get("model")
    given = report.given_model and f"{report.given_model} (from --model)"
    facts = {
        "Input": some_of(report.inputs, _MOST_INPUTS),
        "Engine": " ".join(filter(None, (engine.name, engine.version))),
        "Model": model_name(str(served)) if served else given,
        "GPUs": _gpus(report),
        "Time": _time(report),
    }
    return {label: plain(text or "not known") for label, text in facts.items()}


def heading_block(report: Report) -> Block:
    """A terminal has as many facts to a line as fit whole."""
    facts = heading_facts(report)
    lines: list[str] = []
    for label, text in facts.items():
        fact = f"{label}: {text}"
        if lines and len(lines[-1] + _BETWEEN + fact) <= WIDTH:
            lines[-1] += _BETWEEN + fact
        else:
            lines += wrap(fact)
    return Fitted(lines, [Item(text, lead=f"{label}:") for label, text in facts.items()])


def _gpus(report: Report) -> str | None:
    """Ranks are counted and not GPUs, since two processes may share one."""
    if not (names := Counter(report.setup.gpus or ())):
        return None
    if len(names) > 1:
        return some_of([f"{name} ({counted(count, 'rank')})" for name, count in names.items()])
    ((name, seen),) = names.items()
    if missing := len(report.verdict.missing_ranks):
        return f"{name} ({seen:,} of {seen + missing:,} ranks)"
    return f"{name} ({counted(seen, 'rank')})"


def _time(report: Report) -> str | None:
    if (ns := report.covered_ns) is None:
        return None
    length = duration(ns) if ns < 120e9 else span_text(round(ns, -9))
    if report.log and report.log.is_alone:
        return f"{length} of log"
    if covered := report.covered:
        return f"{period_text(covered.first, covered.last)} ({length})"
    return f"{length} of steps"
