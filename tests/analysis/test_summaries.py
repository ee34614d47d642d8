"""Which steps a kind's figures rest on, and how steps and ranks are put together."""

import numpy as np
import pytest

from gpuprobe.analysis.steps import analyse
from gpuprobe.analysis.steps.budget import BUDGET_COLUMNS
from gpuprobe.analysis.summary.headlines import headlines_of_row
from gpuprobe.analysis.summary.kinds import summarise_kinds
from gpuprobe.analysis.summary.selection import Spread, kind_steps
from gpuprobe.model.step_fields import StepKind
from tests.support.long_runs import MS, LongRun, trace_of
from tests.support.served_steps import Served, in_lockstep
from tests.support.timelines import analysis_of


def decode_of(analysis):
    return summarise_kinds(kind_steps(analysis.ranks), analysis.trace.engine)["decode"]


def batches(sizes, rank=0):
    run = Served(rank)
    for size in sizes:
        run.steps(1, requests=size)
    return run


def test_percentiles_are_over_steps_and_then_the_median_over_ranks():
    ranks = (batches(range(least, least + 101), rank) for rank, least in enumerate((900, 1, 100)))
    assert decode_of(analysis_of(*ranks)).requests == Spread(
        median=150, p10=110, p90=190, p99=199, lowest_rank=51, highest_rank=950
    )


@pytest.mark.parametrize(("steps", "p99"), [(99, None), (100, 7)])
def test_p99_needs_100_steps(steps, p99):
    assert decode_of(analysis_of(batches([7] * steps))).requests.p99 == p99


def sampled(usual, window, eager=False, first_window=0, timing="sampled"):
    """A window has these batches after its first step, which is at an edge."""
    index = np.arange(300)
    inside = (index > 200) & (index <= 200 + len(window))
    run = LongRun(
        kind=np.full(300, StepKind.DECODE),
        eager=inside & eager,
        tokens=np.full(300, usual),
        period=np.full(300, MS),
        timed=inside | (index == 200) | (index < first_window),
    )
    run.tokens[inside] = window
    process = run.process()
    process.recording.timing = timing
    return decode_of(analyse(trace_of([process])))


@pytest.mark.parametrize(
    ("usual", "typical", "atypical"), [(100, 125, 126), (100, 75, 74), (2, 3, 4)]
)
def test_a_typical_batch_is_within_a_quarter_or_one_of_the_median(usual, typical, atypical):
    assert not sampled(usual, [typical] * 5).timed_steps_are_atypical
    assert sampled(usual, [atypical] * 5).timed_steps_are_atypical


def test_a_step_on_another_path_is_not_typical():
    assert sampled(8, [8] * 5, eager=True).timed_steps_are_atypical


@pytest.mark.parametrize(("typical", "timed_steps"), [(5, 10), (4, 4)])
def test_times_rest_on_the_typical_steps_if_those_are_under_half(typical, timed_steps):
    decode = sampled(8, [8] * typical + [64] * 5)
    assert (decode.timed_steps, decode.timed_steps_are_atypical) == (timed_steps, False)


def test_where_all_steps_are_timed_only_the_edge_is_left_out():
    run = LongRun.steady(9, timed_share=1)
    run.kind[:], run.eager[:], run.tokens[:] = StepKind.DECODE, False, 4 ** np.arange(9)
    decode = decode_of(analyse(trace_of([run.process()])))
    assert (decode.timed_steps, decode.edge_steps_left_out) == (8, 1)


@pytest.mark.parametrize(("timing", "left_out"), [("sampled", 9), ("full", 0)])
def test_only_a_sampled_recording_has_a_cold_first_window(timing, left_out):
    assert sampled(8, [8] * 5, first_window=10, timing=timing).cold_steps_left_out == left_out


def test_a_headlines_share_is_of_the_sum_of_the_medians():
    ranks = in_lockstep({"compute": [900, 900, 5000], "host": [10, 5000, 10]}, steps=7)
    decode = decode_of(analysis_of(*ranks))
    medians = {name: headline.ns.median for name, headline in decode.headlines.items()}
    assert decode.wall_ns.median > 5 * sum(medians.values())
    assert decode.headlines["compute"].share == medians["compute"] / sum(medians.values())


def test_each_column_has_its_headline():
    time = {name: 2**place for place, name in enumerate(BUDGET_COLUMNS)}
    assert headlines_of_row(time | {"collectives": 1, "kernel_launches": 1, "edge": False}) == {
        "compute": time["compute_ns"] + time["memory_ns"],
        "communication": time["comm_transfer_ns"] + time["comm_wait_ns"] + time["comm_unsplit_ns"],
        "not_visible": time["graph_opaque_ns"] + time["unknown_ns"],
        "gpu_gaps": time["queued_gap_ns"],
        "launches": time["launch_ns"] + time["dispatch_ns"],
        "host": time["between_steps_ns"],
    }
