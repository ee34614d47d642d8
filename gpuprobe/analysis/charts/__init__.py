"""The series that the HTML report draws. Their size is bounded, however long the run."""

import msgspec

from gpuprobe.analysis.charts.allreduce_sizes import AllreduceSizes, allreduce_sizes
from gpuprobe.analysis.charts.clock import Clock
from gpuprobe.analysis.charts.close_ups import CloseUps, build_close_ups
from gpuprobe.analysis.charts.graphs import Graphs, captured_graphs
from gpuprobe.analysis.charts.stacks import RankStack, Stack, rank_stacks, step_stacks
from gpuprobe.analysis.charts.startup import Startup, startup
from gpuprobe.analysis.charts.timeline import Timeline, timeline
from gpuprobe.analysis.charts.waiting import Waiting, waiting
from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.checks import Check, list_checks
from gpuprobe.analysis.report import Report
from gpuprobe.analysis.steps import Analysis


class Charts(msgspec.Struct):
    """Each is null or empty where the input lacks its data."""

    clock: Clock | None
    timeline: Timeline | None
    close_ups: CloseUps | None
    stacks: list[Stack]
    ranks: list[RankStack]  # of the report's main kind of step
    waiting: Waiting | None  # likewise
    allreduce_sizes: AllreduceSizes | None
    graphs: Graphs | None
    startup: Startup | None
    checks: list[Check]  # that the findings come from


def build_charts(analysis: Analysis, report: Report) -> Charts:
    case = Case(analysis)
    main = case.steps_by_kind[case.main_kind].basis.parts if case.main_kind else []
    matched = analysis.match_collectives()
    # Steps that were not chosen may have used any size.
    sizes = [] if analysis.choice.narrows_steps else case.engine.captured_sizes or []
    clock = Clock.of(analysis.ranks)
    steps = timeline(analysis.ranks, case.engine, clock)
    return Charts(
        clock=clock,
        timeline=steps,
        close_ups=build_close_ups(case, report, steps, matched) if steps else None,
        stacks=step_stacks(case.steps_by_kind, case.main_kind, clock),
        ranks=rank_stacks(main),
        waiting=waiting(main, matched),
        allreduce_sizes=allreduce_sizes(analysis.ranks, matched),
        graphs=captured_graphs(analysis.ranks, sizes),
        startup=startup(analysis.ranks),
        checks=list_checks(
            case, report.kinds.get(case.main_kind or ""), {f.id for f in report.findings}
        ),
    )
