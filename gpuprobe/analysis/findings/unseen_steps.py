"""A server that answered requests while no step was seen."""

from collections.abc import Iterator

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.finding import Cost, Finding
from gpuprobe.analysis.steps import Analysis
from gpuprobe.util.time_of_day import iso_time


def unseen_steps_text(analysis: Analysis) -> str | None:
    """A clause, if the run's own log shows work after its last step."""
    trace, choice = analysis.trace, analysis.choice
    after, last = trace.worked_after, trace.last_step_time
    if after is None or (last or 0) > after or choice.until or choice.indexes:
        return None
    # Steps may be inferred or found by name, and a recording that ends early is told of as such.
    is_found_otherwise = last is None and analysis.step_source not in (None, "hooks")
    if is_found_otherwise or any(process.ends_early for process in trace.processes):
        return None
    when = "" if last is None else f" after {iso_time(round(last * 1e9))}"
    return f"the server's log shows that it served requests, and no step was seen for them{when}"


def unseen_steps(case: Case) -> Iterator[Finding]:
    trace = case.analysis.trace
    if not (text := unseen_steps_text(case.analysis)):
        return
    last, executor = trace.last_step_time, case.engine.advice.hooked_executor()
    yield Finding(
        id="unseen-steps",
        severity="warning",
        rank=None,
        message=f"T{text[1:]}. Whether they replayed graphs is not known.",
        evidence={"last_step_time": None if last is None else iso_time(round(last * 1e9))},
        advice=(
            "Workers that Ray, Docker or another node starts need the variables of `gpuprobe "
            "env`, and their run folder must be given too. If they have the variables, this "
            "engine version or executor bypasses gpuprobe's hooks: try another"
            + (f", such as {executor}." if executor else ".")
        ),
        cost=Cost(""),
    )
