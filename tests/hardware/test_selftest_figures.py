"""The self-test's verdict, and its arithmetic on overhead."""

import pytest

from gpuprobe.hardware.selftest.checks import Check
from gpuprobe.hardware.selftest.overhead import MODES, order_of, summarise
from gpuprobe.hardware.selftest.result import conclude
from gpuprobe.hardware.workload.plan import MODEL_SHAPES


@pytest.mark.parametrize(
    ("statuses", "ran_out_of_time", "verdict"),
    [
        ({"paths": "passed", "nsys": "skipped"}, False, "passed"),
        ({"paths": "passed", "kernel-times": "skipped"}, False, "unknown"),
        ({"paths": "passed", "clocks": "failed"}, False, "failed"),
        ({"paths": "skipped"}, False, "unknown"),
        ({"paths": "passed", "nsys": "skipped"}, True, "unknown"),
        ({"paths": "failed", "clocks": "skipped"}, True, "failed"),
    ],
)
def test_verdict(statuses, ran_out_of_time, verdict):
    checks = [Check(name, "torch", status, "", "") for name, status in statuses.items()]
    checks.append(Check("paths", "cupy", "skipped", "", "cupy cannot be used"))
    assert conclude(checks, ran_out_of_time)[0] == verdict


def test_overhead_is_paired_by_round_and_told_from_its_noise():
    # The machine drifts by far more than any mode costs.
    times = {
        "none": (100, 200, 300),
        "off": (90, 210, 303),
        "sampled": (100, 200, 300),
        "full": (149, 250, 351),
    }
    rounds = [
        {mode: dict.fromkeys(MODEL_SHAPES, values[number]) for mode, values in times.items()}
        for number in range(3)
    ]
    costs = {cost.timing: cost for cost in summarise(rounds) if cost.path == "eager"}
    full, off = costs["full"], costs["off"]
    assert (full.baseline_ns, full.added_ns, full.above_noise) == (200, 50, True)
    assert full.noise_ns == pytest.approx(4.303 / 3**0.5, abs=0.05)
    assert (off.added_ns, off.added_ns_by_round, off.above_noise) == (1, [-10, 10, 3], False)


def test_every_mode_takes_every_place_in_a_round():
    for place in zip(*map(order_of, range(len(MODES))), strict=True):
        assert sorted(place) == sorted(MODES)
