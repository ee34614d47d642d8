"""From what a trial kept, and the recording, to the result."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuprobe.analysis.caveats import list_caveats
from gpuprobe.analysis.missing import find_missing
from gpuprobe.analysis.setup import Setup, describe_setup
from gpuprobe.analysis.steps import Analysis
from gpuprobe.analysis.verify import Verdict, verify
from gpuprobe.upgrade.accept.options import Options
from gpuprobe.upgrade.accept.passes import pooled
from gpuprobe.upgrade.accept.shapes import confirm, narrowed
from gpuprobe.upgrade.accept.trial import Trial, Workload
from gpuprobe.upgrade.results.agreement import compare_answers
from gpuprobe.upgrade.results.result import Acceptance, Agreement, Answer, Outcome, Row
from gpuprobe.util.words import counted, percent, some_of

_NOTABLE_CACHED_SHARE = 0.05
_BUSY_CLIENT_SHARE = 0.8


class Course(NamedTuple):
    """How the run went as a whole."""

    warm: bool
    cold_start_s: float | None
    lost: str | None  # why the server could not be used, or no longer
    interrupted: bool
    no_recording: str  # why there is no analysis, if there is none


def conclude(
    trial: Trial, analysis: Analysis | None, options: Options, course: Course
) -> Acceptance:
    rows, caveats, required = [], list(trial.caveats), None
    for name, workload in trial.workloads.items():
        row = _row(name, workload, options, course)
        if analysis and workload.repeats and (row.status == "failed" or not row.reason):
            caveats += confirm(row, analysis, workload.measured, workload.timed)
        elif not row.reason:
            row.reason = course.no_recording
        caveats += _on_the_load(name, workload)
        rows.append(row)
    if analysis:
        spans = [span for one in trial.workloads.values() for span in one.measured + one.timed]
        if any(row.steps or row.status == "not-exercised" for row in rows):
            required = verify(narrowed(analysis, spans), options.requirements, options.min_share)
        caveats += list_caveats(analysis, on_times_too=False)
    answers = list(trial.answers.values())
    agreements = None if options.baseline is None else compare_answers(options.baseline, answers)
    correctness = _judge_answers(answers, agreements)
    verdict, message = _judge(rows, correctness, required, course)
    return Acceptance(
        synthetic=bool(analysis and analysis.trace.synthetic),
        verdict=verdict,
        message=message,
        warm=course.warm,
        cold_start_s=course.cold_start_s,
        interrupted=course.interrupted,
        rows=rows,
        correctness=correctness[0],
        correctness_message=correctness[1],
        answers=answers,
        agreements=agreements,
        required=required,
        lacks=missing.what if analysis and (missing := find_missing(analysis)) else None,
        setup=describe_setup(analysis) if analysis else Setup(),
        caveats=list(dict.fromkeys(caveats)),
    )


def _row(name: str, workload: Workload, options: Options, course: Course) -> Row:
    row = Row(name=name, status="unconfirmed", load=workload.load)
    row.warm_up = pooled([workload.warm_up]) if workload.warm_up else None
    row.repeats = [pooled([repeat]) for repeat in workload.repeats]
    row.latency = pooled(workload.repeats) if workload.repeats else None
    if workload.failure:
        row.status, row.reason = "failed", workload.failure
    elif len(workload.repeats) < options.repeats:
        if course.lost:
            row.status, row.reason = "failed", f"it was not run: {course.lost}"
        else:
            done = f"{len(workload.repeats)} of {counted(options.repeats, 'repeat')}"
            row.status, row.reason = "not-exercised", f"the run was interrupted after {done}"
    return row


def _on_the_load(name: str, workload: Workload) -> Iterator[str]:
    requests = [request for repeat in workload.repeats for request in repeat.requests]
    lengths = {request.output_tokens for request in requests}
    if None in lengths:
        yield "The server's streams give no token counts, so TPOT and tokens/s are unknown."
    elif lengths - {workload.load.output_tokens}:
        yield (
            f"Answers in {name} did not have the requested length: the server did not honour "
            "ignore_eos."
        )
    cached = sum(request.cached_tokens or 0 for request in requests)
    share = cached and cached / (len(requests) * (workload.load.input_tokens or 1))
    if share > _NOTABLE_CACHED_SHARE:
        yield f"A cache held {percent(min(share, 1))} of the prompts of {name}; change --seed."
    duration = sum(repeat.duration_s for repeat in workload.repeats)
    busy = sum(repeat.client_cpu_s for repeat in workload.repeats)
    if requests and busy > _BUSY_CLIENT_SHARE * duration:
        yield (
            f"gpuprobe's client was busy for {percent(min(busy / duration, 1))} of {name}, so the "
            "latency may come from the client, not the server; lower --concurrency."
        )


def _judge_answers(
    answers: Sequence[Answer], agreements: Sequence[Agreement] | None
) -> tuple[Outcome, str]:
    of_all = f"of {counted(len(answers), 'answer')}"
    if failed := [answer.name for answer in answers if answer.verdict == "failed"]:
        return "failed", f"{len(failed):,} {of_all} failed ({some_of(failed, 5)})"
    if differing := [one.name for one in agreements or () if one.outcome == "differs"]:
        return "failed", (
            f"{len(differing):,} {of_all} diverged from the baseline ({some_of(differing, 5)})"
        )
    if unknown := [answer for answer in answers if answer.verdict == "unknown"]:
        return "unknown", f"{len(unknown):,} {of_all} could not be judged"
    passed = f"{len(answers):,} {of_all} passed"
    if agreements is None:
        return "passed", passed
    if compared := sum(one.outcome != "not-compared" for one in agreements):
        return "passed", f"{passed}, and the {compared:,} compared agree with the baseline"
    return "unknown", "no answer could be compared with the baseline"


def _judge(
    rows: Sequence[Row], correctness: tuple[Outcome, str], required: Verdict | None, course: Course
) -> tuple[Outcome, str]:
    """A failure outranks missing evidence."""

    def named(status: str) -> str:
        return some_of([row.name for row in rows if row.status == status])

    if course.lost:
        return "failed", f"{course.lost}."
    found: dict[str, list[str]] = {"failed": [], "unknown": [], "passed": []}
    if course.interrupted:
        found["unknown"].append("the run was interrupted")
    if names := named("failed"):
        found["failed"].append(f"requests failed in {names}")
    if (names := named("not-exercised")) and not course.interrupted:
        found["unknown"].append(f"{names} did not produce the intended batches")
    if names := named("unconfirmed"):
        found["unknown"].append(f"no recorded step confirms {names}")
    found["passed"].append(f"{named('exercised')} produced the intended batches")
    proof = required.verdict if required else "unknown"
    asked = (
        some_of([f"{c.kind}={c.path}" for c in required.checks if c.verdict == proof])
        if required
        else "the path"
    )
    said = {"proven": "is proven", "failed": "does not hold", "unknown": "is not proven"}[proof]
    found["passed" if proof == "proven" else proof].append(f"{asked} {said}")
    found[correctness[0]].append(correctness[1])
    outcomes: tuple[Outcome, ...] = ("failed", "unknown", "passed")
    verdict = next(outcome for outcome in outcomes if found[outcome])
    return verdict, "; ".join(found[verdict]) + "."
