"""Each documented limit on which passes are steps, from both sides."""

import pytest

from gpuprobe.analysis.verify import verify
from tests.support.unmarked_steps import US, Server


def steps_in(server):
    return server.analysis().ranks[0].step_count


def verdict_on(server):
    return verify(server.analysis()).verdict


# These loads give 2.43 and 2.57 times the GPU time of the usual step.
@pytest.mark.parametrize(("load", "steps"), [(2.55, 21), (2.7, 20)])
def test_a_pass_with_over_two_and_a_half_times_the_gpu_time_is_no_step(load, steps):
    server = Server().step("piecewise", 10).step("piecewise", load=load).step("piecewise", 10)
    assert steps_in(server) == steps


@pytest.mark.parametrize(("heavy", "steps"), [(32, 50), (33, 83)])
def test_over_32_heavy_passes_in_a_row_are_a_larger_batch(heavy, steps):
    server = Server().step("piecewise", 25).step("piecewise", heavy, load=4)
    assert steps_in(server.step("piecewise", 25)) == steps


@pytest.mark.parametrize(("eager", "verdict"), [(4, "unknown"), (5, "failed")])
def test_five_eager_passes_in_a_row_are_steps(eager, verdict):
    assert verdict_on(Server().step("full", 20).step("eager", eager).step("full", 20)) == verdict


@pytest.mark.parametrize(("periods", "verdict"), [(9.5, "unknown"), (10.5, "proven")])
def test_a_lone_eager_pass_after_ten_periods_of_pause_is_a_prefill(periods, verdict):
    server = Server().step("full", 20)
    server.pause(round(periods * server.host / 20 / (1000 * US)))
    assert verdict_on(server.step("eager").step("full", 20)) == verdict


@pytest.mark.parametrize(("steps", "verdict"), [(16, "unknown"), (17, "proven")])
def test_heavy_passes_like_clockwork_are_doubtful_up_to_every_16_steps(steps, verdict):
    server = Server().step("full", steps)
    for _ in range(6):
        server.prefill().step("full", steps)
    assert verdict_on(server) == verdict


@pytest.mark.parametrize(("steps", "verdict"), [(39, "unknown"), (40, "proven")])
def test_more_than_one_heavy_pass_for_four_steps_is_doubtful(steps, verdict):
    server, between = Server(), (2, 5, 3, 4, 2, 6, 3, 2, 4, 3)
    for count in between:
        server.step("full", count).prefill()
    assert verdict_on(server.step("full", steps - sum(between))) == verdict


@pytest.mark.parametrize(("prefills", "verdict"), [(8, "proven"), (9, "unknown")])
def test_over_8_passes_before_the_first_step_are_doubtful(prefills, verdict):
    assert verdict_on(Server().prefill(count=prefills).step("full", 30)) == verdict


# One prefill of these loads is 9.5% and 10.5% of the GPU time.
@pytest.mark.parametrize(("load", "is_said"), [(3.3, False), (3.7, True)])
def test_the_verdict_names_work_outside_the_steps_over_a_tenth(load, is_said):
    analysis = Server().prefill(load=load).step("full", 30).analysis()
    assert ("outside" in verify(analysis).message) == is_said


@pytest.mark.parametrize(("passes", "steps"), [(2, 0), (3, 3)])
def test_a_pattern_takes_three_steps(passes, steps):
    assert steps_in(Server().step("full", passes)) == steps
    loop = Server()
    for _ in range(passes):
        loop.pause(5).kernels([(f"kernel_{number}", 9) for number in range(40)])
    assert steps_in(loop) == steps
