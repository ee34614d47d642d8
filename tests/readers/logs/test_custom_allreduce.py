"""An engine's log says whether its custom allreduce is off, and why."""

import pytest

from tests.support.server_logs import sglang, sglang_opening, state_of, vllm, vllm_opening, worker

WARNINGS = {
    "topology": "is disabled because it's not supported on more than two PCIe-only GPUs.",
    "p2p": "is disabled because your platform lacks GPU P2P capability or P2P test failed.",
    "world-size": "is disabled due to an unsupported world size: 3.",
    "nodes": "is disabled because this process group spans across nodes.",
    None: "is disabled because of missing custom allreduce library",
}


def said(log):
    engine = state_of(log).engine
    return engine.custom_allreduce, engine.custom_allreduce_off_because


@pytest.mark.parametrize(("cause", "words"), WARNINGS.items())
def test_a_warning_gives_the_cause(cause, words):
    of_vllm = vllm_opening() + vllm(f"Custom allreduce {words}", worker(0), "WARNING")
    of_sglang = sglang_opening() + sglang(f"CustomAllReduceV2 {words}")
    assert said(of_vllm) == said(of_sglang) == (False, cause)


def test_a_flag_turns_it_off_but_silence_does_not_say_that_it_is_on():
    assert said(sglang_opening(disable_custom_all_reduce=True)) == (False, "flag")
    assert said(vllm("non-default args: {'disable_custom_all_reduce': True}")) == (False, "flag")
    assert said(sglang_opening(disable_custom_all_reduce=False)) == (None, None)
    assert said(vllm_opening()) == (None, None)
