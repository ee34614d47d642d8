"""A restart must not wipe the slate: earlier starts with the same settings are judged too."""

import re
from collections.abc import Callable, Sequence

import msgspec

from gpuprobe.analysis.lapses import lapses_text
from gpuprobe.analysis.requirement import Requirement
from gpuprobe.analysis.setup import describe_setup
from gpuprobe.analysis.setup_differences import list_differences
from gpuprobe.analysis.steps import Analysis, EarlierStart
from gpuprobe.analysis.verify import StartResult, Verdict, worst_outcome
from gpuprobe.util.masking import is_credential
from gpuprobe.util.time_of_day import clock_text, iso_time
from gpuprobe.util.words import counted, some_of

_MOST_NAMED = 3
# Where a server runs, and what an engine may work out from the memory that it finds there.
_NOT_CHOSEN = (
    *("gpus", "CUDA_VISIBLE_DEVICES"),
    *("memory_fraction", "max_model_len", "max_num_seqs", "max_num_batched_tokens"),
)
# Variables for its address and its logging, which people change to find out what went wrong.
_IDLE_VARIABLE = re.compile(r"_(HOST|IP|ADDR|PORT|DEBUG|LOG|LOGS|LOGGING)(_|$)")


def with_earlier_starts(
    verdict: Verdict, analysis: Analysis, judge: Callable[[Analysis], Verdict]
) -> Verdict:
    results = [_result(start, analysis, judge) for start in analysis.earlier_starts()]
    verdict.earlier_starts = sorted(filter(None, results), key=lambda result: result.began)
    outcome = worst_outcome(["proven", *filter(None, (r.verdict for r in verdict.earlier_starts))])
    culprits = [result for result in verdict.earlier_starts if result.verdict == outcome]
    if outcome != "proven" and worst_outcome([outcome, verdict.verdict]) != verdict.verdict:
        blamed = next((c for c in culprits[-1].checks if c.verdict == outcome and c.demanded), None)
        alike = (
            c for c in verdict.checks if blamed and (c.kind, c.path) == (blamed.kind, blamed.path)
        )
        check = next(alike, next(c for c in verdict.checks if c.verdict == verdict.verdict))
        check.verdict = verdict.verdict = outcome
        check.message = verdict.message = (
            f"in {_name(culprits[-1])}, {culprits[-1].message} In the latest start, "
            f"{check.message} To judge only the latest start, use --since."
        )
    return verdict


def _result(
    start: EarlierStart, latest: Analysis, judge: Callable[[Analysis], Verdict]
) -> StartResult | None:
    past, analysis = start.past, start.analysis
    result = StartResult(past.number, iso_time(past.began_ns), None, "")
    if past.has_another_command:
        result.message = "it had a different command"
    elif analysis is None:
        result.verdict, result.message = "unknown", f"{start.problem}."
    elif others := _other_settings(analysis, latest):
        result.message = f"it had different settings ({some_of(others)})"
    else:
        own = judge(analysis)
        if not any(rank.steps for c in own.checks if c.demanded for rank in c.ranks):
            return None
        result.verdict, result.message, result.checks = own.verdict, own.message, own.checks
    return result


def _other_settings(earlier: Analysis, latest: Analysis) -> list[str]:
    """By the engine's word, and only what somebody chose: a downgrade is what we look for."""
    old, new = (
        msgspec.structs.replace(describe_setup(one), command=None) for one in (earlier, latest)
    )
    names = [d.name for d in list_differences(old, new) if d.chosen and d.name not in _NOT_CHOSEN]
    names = [name for name in names if not (_IDLE_VARIABLE.search(name) or is_credential(name))]
    # Without a front end's word, the requested mode may be one that a downgrade has overwritten.
    if not all(any(p.group is None for p in one.trace.processes) for one in (earlier, latest)):
        names = [name for name in names if name != "requested_mode"]
    sizes = [max(setup.engine.capture_sizes or [0]) for setup in (old, new)]
    has_no_command = any(not manifest.command for manifest in latest.trace.manifests)
    return names + ["capture sizes"] * (has_no_command and all(sizes) and sizes[0] != sizes[1])


def _name(result: StartResult) -> str:
    began = clock_text(result.began, dated=True)
    return f"start {result.start} ({began})" if result.start else f"an earlier start ({began})"


def earlier_starts_text(results: Sequence[StartResult]) -> str:
    said = {"proven": "proven", "failed": "failed", "unknown": "not proven"}
    sentences = []
    if judged := [result.verdict for result in results if result.verdict]:
        counts = [f"{judged.count(name):,} {text}" for name, text in said.items() if name in judged]
        sentences.append(
            f"Also judged: {counted(len(judged), 'earlier start')} ({', '.join(counts)})."
        )
    lapsed = [(r, c) for r in results if r.verdict == "proven" for c in r.checks if c.lapses]
    for result, check in lapsed[-_MOST_NAMED:]:
        wanted = Requirement(check.kind, check.path)
        lapses = lapses_text(check.lapses, check.lapses_total, wanted, len(check.ranks))
        sentences.append(f"In {_name(result)}:{lapses}")
    left_out = [result for result in results if result.verdict is None]
    sentences += (f"Left out: {_name(r)}, since {r.message}." for r in left_out[-_MOST_NAMED:])
    if (rest := len(left_out) - _MOST_NAMED) > 0:
        sentences.append(f"Left out as well: {counted(rest, 'older start')}.")
    return " ".join(sentences)
