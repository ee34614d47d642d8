"""The document that `diff` prints. Its fields are the JSON names."""

from collections.abc import Collection, Iterator, Sequence

import msgspec

from gpuprobe.analysis.report import SCHEMA
from gpuprobe.analysis.requirement import Requirement
from gpuprobe.analysis.setup import Setup
from gpuprobe.analysis.setup_differences import Difference, list_differences
from gpuprobe.upgrade.diff.allowances import Allow, most_lenient
from gpuprobe.upgrade.diff.noise import CONFIDENCE
from gpuprobe.upgrade.diff.rows import Gate, Judgement, Row, compare_row
from gpuprobe.upgrade.diff.sides import Pair, Side, pair_rows, worst
from gpuprobe.upgrade.diff.warnings import list_warnings
from gpuprobe.upgrade.results.agreement import Agreement, compare_answers
from gpuprobe.upgrade.results.result import Outcome
from gpuprobe.util.words import counted, some_of

EXIT_CODES: dict[Outcome, int] = {"passed": 0, "failed": 1, "unknown": 3}


class Run(msgspec.Struct):
    name: str
    synthetic: bool
    warm: bool | None
    correctness: Outcome | None  # null where no answer was asked for
    dispatch_includes_waits: bool
    setup: Setup
    caveats: list[str]


class Comparison(msgspec.Struct):
    schema: int
    synthetic: bool
    verdict: Outcome
    message: str
    same_run: bool
    max_regression_percent: float
    confidence: float
    old: Run
    new: Run
    rows: list[Row]
    judgements: list[Judgement]  # of the runs as wholes
    agreement: list[Agreement]
    differences: list[Difference]
    warnings: list[str]


def compare(
    old: Side,
    new: Side,
    max_regression_percent: float,
    allows: Sequence[Allow] = (),
    same_input: bool = False,
) -> Comparison:
    pairs = pair_rows(old, new)
    widths = {side.setup.engine.tokens_per_request for side in (old, new)} - {None}
    limit = max_regression_percent / 100
    rows = [
        compare_row(pair, Gate(limit, most_lenient(allows, pair), _why_unlike(pair, widths)))
        for pair in pairs
    ]
    agreement = compare_answers(old.answers, new.answers) if old.answers and new.answers else []
    judgements = [
        *_answers(new, agreement),
        *_requirements(new, pairs, allows),
        *_ending(old, new, rows, pairs, allows),
        *_wholeness(old, new),
    ]
    same_run = (same_input and old.covered == new.covered) or old.holds_the_run_of(new)
    if same_input and not same_run and old.shares_time_with(new):
        judgements.append(Judgement("overlap", "unknown", _OVERLAP))
    verdict, message = _decide(pairs, rows, judgements, same_run)
    differences = list_differences(old.setup, new.setup)
    unused = [
        f"--allow {allow} matches no row of these runs."
        for allow in allows
        if not any(map(allow.covers, pairs))
    ]
    return Comparison(
        schema=SCHEMA,
        synthetic=old.synthetic or new.synthetic,
        verdict=verdict,
        message=message,
        same_run=same_run,
        max_regression_percent=max_regression_percent,
        confidence=CONFIDENCE,
        old=_run(old),
        new=_run(new),
        rows=rows,
        judgements=judgements,
        agreement=agreement,
        differences=differences,
        warnings=[*list_warnings(old, new, pairs, rows, differences), *unused],
    )


def _why_unlike(pair: Pair, tokens_per_request: Collection[int | None]) -> str | None:
    if pair.had_other_lengths:
        return "the requests had different lengths, and step time grows with context length"
    if len(tokens_per_request) > 1:
        return "speculative decoding differs, so a step yields a different number of tokens" + (
            "" if pair.had_one_load else ". Use `gpuprobe accept`"
        )
    return None


def _run(side: Side) -> Run:
    return Run(**{name: getattr(side, name) for name in Run.__struct_fields__})


def _answers(new: Side, agreement: Sequence[Agreement]) -> Iterator[Judgement]:
    if new.correctness is None:
        return
    faults = [f"{a.name}: {a.reason}" for a in new.answers if a.verdict == "failed"]
    faults += [f"{a.name}: {a.message}" for a in agreement if a.outcome == "differs"]
    agreeing = {a.name for a in agreement if a.outcome in ("same", "noise")}
    # An answer that nothing else can judge is as good as the baseline's, if it is the same.
    unjudged = [a.name for a in new.answers if a.verdict == "unknown" and a.name not in agreeing]
    if faults:
        listed = some_of([fault.rstrip(".") for fault in faults], 3)
        yield Judgement("answers", "failed", f"Answers failed. {listed}.")
    elif unjudged:
        yield Judgement("answers", "unknown", f"Answers could not be judged: {some_of(unjudged)}.")
    else:
        noisy = sum(a.outcome == "noise" for a in agreement)
        apart = (
            f", {noisy} of them up to where floating-point noise makes them diverge"
            if noisy
            else ""
        )
        if agreeing:
            against = f"{len(agreeing)} agree{'s' * (len(agreeing) == 1)} with the old run's{apart}"
        elif agreement:
            against = f"none could be compared with the old run's: {agreement[0].message}"
        else:
            against = "the old run has none to compare them with"
        none_failed = f"None of {counted(len(new.answers), 'answer')} failed"
        yield Judgement("answers", "passed", f"{none_failed}, and {against}.")


def _allows_eager(kind: str, pairs: Sequence[Pair], allows: Sequence[Allow]) -> bool:
    own = [pair for pair in pairs if pair.new and kind in (pair.kind, "any")]
    allowed = (most_lenient(allows, pair) for pair in own)
    return any(allow and allow.path in ("eager", "partial") for allow in allowed)


def _requirements(new: Side, pairs: Sequence[Pair], allows: Sequence[Allow]) -> Iterator[Judgement]:
    """Two runs may be equally bad. --allow overrules only a requirement that nobody gave."""
    for check in new.required.checks if new.required else ():
        by_default = new.required and new.required.by_default
        if by_default is None:  # An older result does not say.
            by_default = (check.kind, check.path) == ("decode", "graph")
        text = "default check" if by_default else f"--require {check.kind}={check.path}"
        if check.verdict == "failed" and not (
            by_default and _allows_eager(check.kind, pairs, allows)
        ):
            yield Judgement(
                "requirement", "failed", f"The new run failed its {text}: {check.message}"
            )
        elif check.verdict == "unknown" and not by_default:
            yield Judgement(
                "requirement", "unknown", f"The new run did not prove its {text}: {check.message}"
            )


def _ending(
    old: Side, new: Side, rows: Sequence[Row], pairs: Sequence[Pair], allows: Sequence[Allow]
) -> Iterator[Judgement]:
    """Too few steps to move a row's shares may still be all that the server does now."""
    for kind in sorted(new.ends_eager - old.ends_eager):
        own = [row for row in rows if kind in (row.kind, "any")]
        is_told = any(r.path and r.path.fallback and r.verdict == "failed" for r in own)
        if not (is_told or _allows_eager(kind, pairs, allows)):
            steps = f"{Requirement(kind, 'graph').noun}s"
            message = f"The new run ends in {steps} that run eager. Compare those with --new-since."
            yield Judgement("path", "unknown", message)


def _wholeness(old: Side, new: Side) -> Iterator[Judgement]:
    for run, side in (("old", old), ("new", new)):
        if side.lacks:
            yield Judgement("input", "unknown", f"The {run} input lacks {side.lacks}.")


def _decide(
    pairs: Sequence[Pair], rows: Sequence[Row], whole: Sequence[Judgement], same_run: bool
) -> tuple[Outcome, str]:
    """Any row can fail. Only workloads and decode must pass: a trace's few prefills never could."""
    needed = [
        all(side.load for side in pair.rows) or pair.kind in ("decode", "unknown") for pair in pairs
    ]
    counting = [("", judgement) for judgement in whole]
    for row, is_needed in zip(rows, needed, strict=True):
        counts = is_needed or not any(needed)
        counting += [(row.name, j) for j in row.judgements if counts or j.verdict == "failed"]
    verdict = worst([judgement.verdict for _, judgement in counting])
    if same_run and verdict != "failed":
        return "passed", "both inputs hold the same run, so nothing differs."
    if verdict == "passed":
        waived = [row.name for row in rows if row.allowed]
        allowed = f", apart from the fallback allowed in {some_of(waived)}" if waived else ""
        if left := [row.name for row in rows if row.verdict != "passed"]:
            passed = some_of([row.name for row in rows if row.verdict == "passed"])
            return verdict, (
                f"path and time passed in {passed}{allowed}. Not fully compared: {some_of(left)}."
            )
        return verdict, f"no path got worse, and time stayed within the limit{allowed}."
    subjects: dict[str, list[str]] = {}
    for name, judgement in counting:
        if judgement.verdict == verdict:
            subjects.setdefault(judgement.subject, []).append(name)
    is_failure = verdict == "failed"
    parts = (
        _SUMMARIES[subject][not is_failure] + _where(names, rows, is_failure)
        for subject, names in subjects.items()
    )
    return verdict, "; ".join(parts) + "."


_SUMMARIES = {
    "workload": ("the workload failed", "there is nothing to compare"),
    "path": ("the path got worse", "the path comparison is inconclusive"),
    "draft-path": ("the draft's path got worse", "the draft's path comparison is inconclusive"),
    "time": ("time regressed", "the time comparison is inconclusive"),
    "answers": ("an answer failed", "answers could not be judged"),
    "requirement": (
        "the new run failed its own requirement",
        "the new run's own requirement is not proven",
    ),
    "input": ("", "an input is incomplete"),
    "overlap": ("", "the two times overlap"),
}
_OVERLAP = (
    "Some steps are on both sides, which hides a change. "
    "Give --old-until and --new-since the same time."
)


def _where(names: Sequence[str], rows: Sequence[Row], is_failure: bool) -> str:
    names = list(dict.fromkeys(filter(None, names)))
    if not names or (len(rows) == 1 and rows[0].kind in (None, "unknown")):
        return ""
    if len(names) > 1:
        return f" in {len(names)} rows ({some_of(names)})"
    return f" in the {names[0]} row" + " alone" * (is_failure and len(rows) > 1)
