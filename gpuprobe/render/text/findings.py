from collections.abc import Sequence

from gpuprobe.analysis.findings.finding import Finding, with_effects
from gpuprobe.render.text.terminal import wrap


def finding_lines(
    findings: Sequence[Finding], shown: Sequence[Finding] | None = None, effects_too: bool = False
) -> list[str]:
    """Those not `shown` are only named, as are the effects of a cause unless `effects_too`."""
    lines: list[str] = []
    named: list[str] = []
    for finding, effects in with_effects(findings):
        if shown is not None and finding not in shown:
            named += (other.id for other in (finding, *effects))
            continue
        lines += _entry(finding, "", [] if effects_too else effects)
        for effect in effects if effects_too else ():
            lines += _entry(effect, "  ", [])
    if named:
        lines += wrap(f"More findings (see --all): {', '.join(named)}.", "- ")
    return ["Findings", *lines] if lines else []


def finding_label(finding: Finding) -> str:
    return f"{finding.id}{' (info)' * (finding.severity == 'info')}:"


def _entry(finding: Finding, indent: str, effects: list[Finding]) -> list[str]:
    hence = (
        f"Findings that follow from it: {', '.join(effect.id for effect in effects)}."
        if effects
        else ""
    )
    text = " ".join(filter(None, (finding.message, finding.cost.description, hence)))
    return [
        *wrap(f"{finding_label(finding)} {text}", f"{indent}- ", f"{indent}  "),
        *wrap(finding.advice, f"{indent}  > ", f"{indent}    "),
    ]
