"""The series that the HTML report draws. Their size is bounded, however long the run."""

import msgspec

from gpuprobe.analysis.charts.allreduce_sizes import AllreduceSizes, allreduce_sizes
from gpuprobe.analysis.charts.graphs import Graphs, captured_graphs
from gpuprobe.analysis.charts.stacks import RankStack, Stack, rank_stacks, step_stacks
from gpuprobe.analysis.charts.startup import Startup, startup
from gpuprobe.analysis.charts.timeline import Timeline, timeline
from gpuprobe.analysis.charts.waiting import Waiting, waiting
from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.steps import Analysis


class Charts(msgspec.Struct):
    """Each is null or empty where the input lacks its data."""

    timeline: Timeline | None
    stacks: list[Stack]
    ranks: list[RankStack]  # of the report's main kind of step
    waiting: Waiting | None  # likewise
    allreduce_sizes: AllreduceSizes | None
    graphs: Graphs | None
    startup: Startup | None


def build_charts(analysis: Analysis) -> Charts:
    case = Case(analysis)
    main = case.steps_by_kind[case.main_kind].basis.parts if case.main_kind else []
    matched = analysis.match_collectives()
    # Steps that were not chosen may have used any size.
    sizes = [] if analysis.choice.narrows_steps else case.engine.captured_sizes or []
    return Charts(
        timeline=timeline(analysis.ranks, case.engine),
        stacks=step_stacks(case.steps_by_kind, case.main_kind),
        ranks=rank_stacks(main),
        waiting=waiting(main, matched),
        allreduce_sizes=allreduce_sizes(analysis.ranks, matched),
        graphs=captured_graphs(analysis.ranks, sizes),
        startup=startup(analysis.ranks),
    )
