"""Findings that depend on the kind and the backend of the collectives."""

import pytest

from tests.support.served_steps import US, findings_of, in_lockstep, report_of, vllm
from tests.support.timelines import ALLGATHER, ALLREDUCE, exchanging

CUSTOM = "cross_device_reduce_1stage"
ON = {"custom_allreduce": True, "custom_allreduce_max_bytes": 4096}


def fallback(steps, requests=None, **engine):
    line = exchanging(steps, requests=requests)
    return findings_of(line, engine=vllm(**engine)).get("nccl-fallback")


def layers(name, size=-1):
    return [(name, size, 10)] * 4


def test_a_fall_is_explained_by_the_sizes_on_either_side():
    steps = [layers(CUSTOM, 2048)] * 3 + [layers(ALLREDUCE, 8192)] * 2
    found = fallback(steps, **ON)
    assert "from custom kernels to NCCL in 2 of 5 timed decode steps" in found.message
    assert "8,192 bytes or more do, and those up to 2,048 do not" in found.message
    assert "The engine says that its custom allreduce takes up to 4,096" in found.message
    assert (found.evidence["cause"], found.evidence["declared_only"]) == ("size", False)


def test_with_no_sizes_the_batch_explains_it_only_if_it_divides_the_steps():
    steps = [layers(CUSTOM)] * 2 + [layers(ALLREDUCE)] * 2
    found = fallback(steps, [4, 8, 64, 70])
    assert "64 requests or more do, and those up to 8 do not" in found.message
    assert "--max-num-seqs 8" in found.advice
    assert fallback(steps, [4, 80, 64, 70]).evidence["cause"] is None


@pytest.mark.parametrize("sizes", [(2048, 8), (-1, -1)])
def test_the_replicas_own_small_allreduce_is_no_fall(sizes):
    assert fallback([[*layers(CUSTOM, sizes[0]), (ALLREDUCE, sizes[1], 10)]] * 4, **ON) is None


def test_the_allreduces_of_another_group_are_no_fall():
    line = exchanging([layers(ALLREDUCE, 8192)] * 4, group_name="dp")
    assert "nccl-fallback" not in findings_of(line, engine=vllm(**ON))


def test_with_only_nccl_the_limit_is_the_engines_word():
    found = fallback([layers(ALLREDUCE, 8192)] * 4, **ON)
    assert "The engine says" in found.message and found.evidence["declared_only"]
    assert fallback([layers(ALLREDUCE, 2048)] * 4, **ON) is None
    assert fallback([layers(ALLREDUCE, 8192)] * 4) is None


@pytest.mark.parametrize(("transfer", "is_raised"), [(10, False), (260, True)])
def test_a_topology_that_leaves_no_choice_is_named_only_if_it_matters(transfer, is_raised):
    engine = vllm(custom_allreduce=False, custom_allreduce_off_because="topology")
    found = findings_of(*in_lockstep({}, {}, transfer=transfer), engine=engine)
    assert ("nccl-fallback" in found) == ("comm-bound" in found) == is_raised
    if is_raised:
        assert "The engine says that its custom allreduce is off, since more than two GPUs" in (
            found["nccl-fallback"].message
        )


@pytest.mark.parametrize(("gather", "words"), [(100, "allreduces"), (600, "allgathers")])
def test_a_benchmark_of_allreduces_is_advised_only_if_they_dominate(gather, words):
    steps = [[(ALLREDUCE, 64, 300 * US), (ALLGATHER, 64, gather * US)] * 2] * 6
    ranks = [exchanging(steps, pid=pid, gap=600 * US) for pid in (1, 2)]
    report = report_of(*ranks, target=10_000)
    (found,) = (finding for finding in report.findings if finding.id == "comm-bound")
    left_out = " ".join(one.why for one in report.plan.left_out)
    assert f"of their time is in 2 {words}" in found.message
    assert f"Faster {words}" in left_out
    for advice in (found.advice, left_out):
        assert ("gpuprobe allreduce" in advice) == (words == "allreduces")


def test_a_kernel_that_may_be_an_allreduce_is_not_said_to_be_none():
    found = findings_of(*in_lockstep({}, {}, transfer=260, name="ncclDevKernel_Generic"))
    assert "allreduce" not in found["comm-bound"].advice + found["comm-bound"].message
