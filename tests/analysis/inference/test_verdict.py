"""What `verify` says of inferred steps, and of the work outside them."""

import random

import pytest

from gpuprobe.analysis.caveats import list_caveats
from gpuprobe.analysis.requirement import Requirement
from gpuprobe.analysis.verify import verify
from tests.support.common import column, rows_of
from tests.support.unmarked_steps import SERVERS, Server, assert_finds_the_steps


@pytest.fixture(params=SERVERS)
def server(request):
    return Server(**SERVERS[request.param])


@pytest.mark.parametrize("counts", [(40, 10, 30), (100, 6, 0), (0, 30, 10), (0, 6, 50)])
def test_a_server_that_falls_off_the_graph_fails(server, counts):
    for path, count in zip(("full", "eager", "full"), counts, strict=True):
        server.step(path, count)
    assert_finds_the_steps(server, "failed")


@pytest.mark.parametrize(
    "story",
    [
        [("full", 1, 1), ("eager", 1, 1)] * 20,
        [("full", 4, 1), ("eager", 1, 1)] * 10,
        [("full", 60, 1), ("eager", 10, 4), ("full", 10, 1)],
        [("full", 2, 1), ("eager", 1, 4)] * 15,
        [("eager", 3, 1), ("full", 30, 1)],
    ],
)
def test_eager_passes_that_may_be_prefill_or_decode_leave_the_verdict_open(server, story):
    for path, count, load in story:
        server.step(path, count, load=load)
    verdict = verify(server.analysis())
    assert verdict.verdict == "unknown"
    assert "may be prefill, or decode that fell back to eager" in verdict.message


def test_eager_work_with_no_pattern_among_the_steps_blocks_proof(server):
    names = random.Random(0).choices(range(50), k=6000)
    server.step("full", 30).kernels([(f"k{name}", 9) for name in names]).step("full", 30)
    assert_finds_the_steps(server, "unknown")


def test_eager_steps_that_share_no_kernel_with_the_replayed_ones_are_found(server):
    server.step("full", 100)
    for _ in range(8):
        server.pause(1).kernels([("a", 2), *[("b", 60), ("c", 60)] * 40, ("d", 2)])
    analysis = server.analysis()
    assert column(rows_of(analysis), "path").count("eager") >= 7
    assert verify(analysis).verdict == "failed"


def test_the_verdict_and_the_caveats_say_that_steps_are_inferred_and_what_is_outside():
    analysis = Server().prefill(load=40).step("full", 10).analysis()
    message, caveats = verify(analysis).message, " ".join(list_caveats(analysis))
    assert message.startswith("10 of 10 steps replay CUDA graphs")
    assert "Steps were inferred" in message and "of the GPU time lies outside them" in message
    assert "Steps are inferred" in caveats and "226 of 316 launches" in caveats
    assert "still running" not in caveats
    by_kind = verify(analysis, [Requirement.parse("decode=full")])
    assert by_kind.verdict == "unknown" and "--require any=full" in by_kind.message
