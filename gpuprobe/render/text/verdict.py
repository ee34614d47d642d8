from gpuprobe.analysis.caveats import SYNTHETIC
from gpuprobe.analysis.past_starts import earlier_starts_text
from gpuprobe.analysis.report import Verification
from gpuprobe.analysis.verify import Check, Verdict
from gpuprobe.render.blocks import Block, Item, Prose, Title
from gpuprobe.render.text.findings import finding_lines
from gpuprobe.render.text.terminal import lines_of, paragraphs
from gpuprobe.util.words import percent

TITLES = {"proven": "PROVEN", "failed": "FAILED", "unknown": "CANNOT TELL"}
_NOTABLE_COVERAGE = 0.9
_EVIDENCE = {
    "executed": "GPU records",
    "launched": "launch calls that the driver accepted",
    "declared": "only the engine's own claim",
}


def synthetic_notice(synthetic: bool) -> list[Block]:
    return [Prose("", lead=SYNTHETIC)] * synthetic


def verdict_blocks(verdict: Verdict) -> list[Block]:
    blocks: list[Block] = []
    for check in verdict.checks:
        title = TITLES[check.verdict] if check.demanded else "NOT JUDGED"
        blocks += [Prose(check.message, lead=f"{title}:"), Prose(evidence_text(check), "  ")]
    return [*blocks, Prose(scope_text(verdict), "  ")]


def verdict_lines(verdict: Verdict, synthetic: bool) -> list[str]:
    return lines_of([*synthetic_notice(synthetic), *verdict_blocks(verdict)])


def scope_text(verdict: Verdict) -> str:
    """What else was judged, and what was not."""
    coverage, sentences = verdict.coverage, [earlier_starts_text(verdict.earlier_starts)]
    if coverage and all(check.demanded for check in verdict.checks):
        is_partial = (coverage.decoding_share or 0) < _NOTABLE_COVERAGE
        sentences.insert(0, coverage.message * (is_partial or not verdict.by_default))
    return " ".join(filter(None, sentences))


def evidence_text(check: Check) -> str:
    sources = [f"{_EVIDENCE[name]} for {percent(share)}" for name, share in check.evidence.items()]
    if sources and not any(rank.steps for rank in check.ranks):
        return f"Evidence: declared, which is {_EVIDENCE['declared']}."
    return f"Evidence: {' and '.join(sources)} of those steps." if sources else ""


def caveat_blocks(caveats: list[str], most: int | None = None) -> list[Block]:
    every = [caveat for caveat in caveats if caveat != SYNTHETIC]
    shown = every[:most]
    hidden = len(every) - len(shown)
    more = [f"And {hidden} more, listed by --all."] if hidden else []
    return [Title("What could not be seen"), *map(Item, shown + more)] if shown else []


def caveat_lines(caveats: list[str], most: int | None = None) -> list[str]:
    return lines_of(caveat_blocks(caveats, most))


def render_verification(verification: Verification) -> str:
    return paragraphs(
        verdict_lines(verification, verification.synthetic),
        finding_lines(verification.findings),
        caveat_lines(verification.caveats),
    )
