"""Each report sets the step period inside timing windows against that outside."""

import pytest

from gpuprobe.analysis.summary.timing_cost import measure_distortion
from tests.support.common import as_json, pick, run, unwrapped
from tests.support.served_steps import Served
from tests.support.timelines import analysis_of


def serve(requests, steps=2100):
    """A period is 1 ms for each request, a tenth more when traced, and closing takes 3 ms."""
    return f"""
        for index in range({steps}):
            requests, start = {requests}, gpu.time
            with step("decode", requests=requests):
                gpu.kernel()
            traced = index < 21 or 200 <= index < 211 or 2000 <= index < 2006
            period = requests * (1_100_000 if traced else 1_000_000)
            gpu.set_time(start + period + 3_000_000 * (index in (20, 210, 2005)))
        """


def test_only_like_steps_are_compared(record):
    folder = record(serve("9 if 60 < index < 190 or 230 < index < 1900 else 2"))
    found = as_json("report", folder)["distortion"]
    known = {"ratio": 1.1, "inside_ns": 2.2e6, "outside_ns": 2e6, "closing_ns": 3e6}
    assert pick(found, known) == pytest.approx(known)
    assert (found["inside_steps"], found["why_unknown"]) == (9 + 4, None)
    text = unwrapped(run("report", folder).stdout)
    assert (
        "Profiler overhead: +10.0% while timing kernels (2.20 ms per step in 13 timed steps"
    ) in text
    assert "Closing a timing window adds 3.00 ms" in text and "include warm-up" not in text


def test_the_first_window_alone_may_show_warm_up(record):
    folder = record(serve("1", steps=60))
    assert as_json("report", folder)["distortion"]["inside_steps"] == 19
    assert "may include warm-up" in unwrapped(run("report", folder).stdout)


@pytest.mark.parametrize(
    ("requests", "timing", "why"),
    [
        ("1 if index < 21 else 9", "sampled", "too few timed and untimed decode steps"),
        ("1", "full", "no untraced steps"),
        ("1", "off", "no step fell in a timing window"),
    ],
)
def test_with_nothing_to_compare_the_cost_is_unknown_and_not_zero(record, requests, timing, why):
    folder = record(serve(requests, steps=60), "--timing", timing)
    found = as_json("report", folder)["distortion"]
    assert found["ratio"] is found["closing_ns"] is None
    assert why in found["why_unknown"]
    assert "Profiler overhead: not known" in run("report", folder).stdout


def with_a_window(periods=(12,) * 5, peers=3, apart=1, rank=0, **inside):
    """Untraced steps of 10 µs, `apart` unlike ones, and a window with these periods."""
    like = {"draft": "full", "tokens": 1}
    served = Served(rank).steps(peers, period=10, **like).steps(apart, requests=9)
    for period in periods:
        served.steps(1, period=period, traced=1, **like | inside)
    return served.steps(1, requests=9)


def cost_of(*ranks):
    return measure_distortion(analysis_of(*ranks).ranks)


@pytest.mark.parametrize(
    ("change", "ratio"),
    [
        ({}, 1.2),
        ({"peers": 2}, None),
        # The window's first and last steps are left out, so these hold two, three and three.
        ({"periods": [12] * 4}, None),
        ({"periods": [90, 11, 12, 40, 90]}, 1.2),
        # The last of the three is then 200 steps after the first peer, or 201.
        ({"apart": 194}, 1.2),
        ({"apart": 195}, None),
        ({"requests": 2}, None),
        ({"tokens": 2}, None),
        ({"path": "piecewise"}, None),
        ({"draft": "eager"}, None),
    ],
    ids=str,
)
def test_it_takes_three_steps_each_with_three_like_ones_nearby(change, ratio):
    assert cost_of(with_a_window(**change)).ratio == ratio


def test_it_is_the_median_ranks():
    ranks = (with_a_window([period] * 5, rank=rank) for rank, period in enumerate((30, 11, 12)))
    assert cost_of(*ranks).ratio == 1.2


@pytest.mark.parametrize(("last", "closing"), [(15, 3000), (12, None), (11, None)])
def test_closing_a_window_is_given_only_if_it_stands_out(last, closing):
    assert cost_of(with_a_window([12] * 4 + [last])).closing_ns == closing
