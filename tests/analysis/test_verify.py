import pytest

from gpuprobe.analysis.requirement import Requirement
from gpuprobe.analysis.verify import verify
from tests.support.timelines import EMPTY, PREFILL, Timeline, analysis_of


def rank(full=0, eager=0, unsized=0, loose=1, **process):
    timeline = Timeline(**process)
    for index, path in enumerate(["full"] * full + ["eager"] * eager + ["graph"] * unsized):
        timeline.label(1000 * index).kernels(1000 * index + 20, loose, recorded=False)
        if path != "eager":
            timeline.graph(1000 * index + 1, 9 if path == "full" else 0)
    return timeline


@pytest.mark.parametrize(
    ("timeline", "expected"),
    [
        (rank(full=99, eager=1), "proven"),
        (rank(full=98, eager=1), "failed"),
        (rank(unsized=1, loose=200), "proven"),
        (rank(unsized=1, loose=201), "unknown"),
        (rank(unsized=9, eager=1, loose=201), "failed"),
        (rank(full=1, watched=False), "unknown"),
        (rank(full=10, watched_until=5000), "unknown"),
        (rank(full=1).label(5000, name=PREFILL).call(5001), "proven"),
        (rank(full=1).label(5000), "proven"),
        (Timeline().label(0, name=PREFILL).graph(1, 9), "unknown"),
        (Timeline().graph(1, 9), "unknown"),
    ],
)
def test_the_default_requirement(timeline, expected):
    assert verify(analysis_of(timeline)).verdict == expected


def test_one_rank_fails_the_run_and_is_named():
    verdict = verify(analysis_of(rank(full=3, pid=1), rank(full=1, eager=2, pid=2)))
    assert verdict.verdict == "failed"
    assert verdict.message.startswith("1 of 3 decode steps replay CUDA graphs on rank 1,")


def test_a_rank_without_steps_is_missing_evidence():
    verdict = verify(analysis_of(rank(full=3, pid=1), Timeline(pid=2).graph(1, 9)))
    assert (verdict.verdict, verdict.message) == (
        "unknown",
        "no decode step launched anything on rank 1.",
    )


def test_a_missing_rank_blocks_proof_unless_ranks_were_chosen_and_never_hides_a_failure():
    half = analysis_of(rank(full=3), world_size=2)
    assert verify(half).verdict == "unknown"
    assert verify(half.only([0])).verdict == "proven"
    assert verify(analysis_of(rank(eager=3), world_size=2)).verdict == "failed"


@pytest.mark.parametrize(
    ("timeline", "requirements", "expected"),
    [
        (rank(unsized=2), ["decode=full"], "unknown"),
        (rank(unsized=2), ["decode=eager"], "failed"),
        (rank(full=2), ["decode=piecewise"], "failed"),
        (rank(full=2), ["decode=full", "prefill=graph"], "unknown"),
        (rank(eager=2), ["prefill=graph", "decode=full"], "failed"),
        (rank(full=2).label(5000, name=EMPTY).call(5001), ["any=graph"], "proven"),
    ],
)
def test_requirements(timeline, requirements, expected):
    wanted = [Requirement.parse(text) for text in requirements]
    assert verify(analysis_of(timeline), wanted).verdict == expected
