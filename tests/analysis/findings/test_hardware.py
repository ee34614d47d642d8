"""`slow-link` and `throttled`, from synthetic samples."""

import pytest

from gpuprobe.analysis.findings import list_findings
from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.steps import analyse
from gpuprobe.analysis.steps.choosing import choose
from gpuprobe.model.selection import Choice, Indexes
from gpuprobe.model.trace import Trace
from gpuprobe.readers.recording import gpu_samples
from tests.support.gpu_samples import HOST, SECOND, gpu, lines_of, serving
from tests.support.timelines import ALLREDUCE, Timeline

MS = 10**6
HOT = {"throttle_reasons": ["software_thermal"], "sm_clock_mhz": 950, "temperature_c": 91}
CAPPED = {"throttle_reasons": ["power_cap"]}
FOREIGN = {"pids": [9001]}


@pytest.fixture
def found(tmp_path):
    def found(*gpus, ranks=None, choice=None, environment=None):
        (path := tmp_path / "samples").write_bytes(b"".join(lines_of(*gpus)))
        ranks = ranks or [serving(rank) for rank in range(len(gpus))]
        readings = gpu_samples.read(path, environment or {})
        analysis = analyse(Trace([rank.build() for rank in ranks], gpus=readings))
        case = Case(choose(analysis, choice or Choice()))
        findings = [f for f in list_findings(case) if f.id in ("slow-link", "throttled")]
        assert all(len(f.message + f.cost.description + f.advice) < 380 for f in findings)
        return {finding.id: finding for finding in findings}

    return found


def timed(steps=200):
    """From second 1, steps of 60 ms of compute and 40 ms of communication."""
    line = Timeline(host=HOST)
    for start in range(SECOND, SECOND + steps * 100 * MS, 100 * MS):
        line.label(start).call(start).ran(start, start + 60 * MS)
        line.call(start + 1).ran(start + 60 * MS, start + 100 * MS, ALLREDUCE)
    return line


def test_a_narrow_link_is_named_with_its_rank(found):
    finding = found(gpu(), gpu(pcie_width=8))["slow-link"]
    assert finding.message == (
        "GPU 1 (rank 1) ran at PCIe Gen5 x8 in 19 of 19 samples under load, where it and its "
        "slot allow Gen5 x16."
    )
    assert (finding.severity, finding.rank, finding.cost.kind) == ("warning", 1, None)
    assert "Reseat" in finding.advice
    (evidence,) = finding.evidence["gpus"]
    assert (evidence["width"], evidence["expected_width"], evidence["ranks"]) == (8, 16, [1])


def test_the_slowest_link_is_described_and_the_others_counted(found):
    finding = found(gpu(pcie_width=8), gpu(), gpu(pcie_generation=1))["slow-link"]
    assert finding.message.startswith("GPU 2 (rank 2) ran at PCIe Gen1 x16")
    assert finding.message.endswith("1 other GPU is slowed too.")
    assert [each["gpu"] for each in finding.evidence["gpus"]] == [2, 0]
    assert finding.rank is None and "BIOS" in finding.advice


def test_a_poor_slot_shows_only_beside_peers(found):
    poor = gpu(described={"max_pcie_width": 4}, pcie_width=4)
    assert "where its peers have Gen5 x16" in found(gpu(), poor)["slow-link"].message
    assert not found(poor, poor)
    assert not found(gpu(described={"name": "Another model"}), poor)


@pytest.mark.parametrize(
    "second",
    [
        gpu(),
        gpu(range(21, 30), pcie_generation=1, **HOT),  # after the last step
        gpu((5, 9), pcie_width=8, **HOT),
        gpu(range(5, 15), pcie_generation=1, utilisation_percent=4),
        gpu(range(5, 15), pcie_generation=1, sm_clock_mhz=210, throttle_reasons=["idle"]),
        gpu(pcie_generation=None, pcie_width=0, sm_clock_mhz=None, **CAPPED),
        gpu(sm_clock_mhz=1700, **CAPPED),
        gpu(range(5, 10), sm_clock_mhz=1450, **CAPPED),
        gpu(sm_clock_mhz=900, throttle_reasons=["application_clocks"]),
        gpu(sm_clock_mhz=900, throttle_reasons=None),
    ],
)
def test_near_misses_are_quiet(found, second):
    assert not found(gpu(), second)


def test_a_pause_between_steps_is_not_load(found):
    resting = gpu(range(7, 16), always={"utilisation_percent": None}, pcie_generation=1)
    assert found(resting)
    for waiting in (0, -1):
        served = serving(seconds=5)
        served.now += 10 * SECOND
        served.steps(50, period=100_000, request_waiting=waiting)
        assert not found(resting, ranks=[served])


def test_a_link_that_collectives_need_not_use_is_no_warning(found):
    alone = found(gpu(pcie_width=4), ranks=[serving(collectives=0)])["slow-link"]
    bridged = found(gpu(), gpu(described={"nvlinks": 18}, pcie_width=4))["slow-link"]
    assert alone.severity == bridged.severity == "info"
    assert "barely use" in alone.cost.description and "NVLink" in bridged.cost.description


@pytest.mark.parametrize(
    ("readings", "words", "advice"),
    [
        (HOT, "heat (91 °C) in 19 of 19 samples under load: 950 MHz, against 1,900 on its", "fans"),
        ({"throttle_reasons": ["hardware_slowdown", "power_brake"]}, "the power brake", "cables"),
        ({"throttle_reasons": ["hardware_slowdown"]}, "a hardware slowdown", "cables"),
        (CAPPED | {"sm_clock_mhz": 1550}, "its power cap (300 W)", "-i 1 -q -d POWER"),
        (CAPPED | {"sm_clock_mhz": 1550, "power_limit_mw": 200_000}, "(200 W)", "-i 1 -pl 300"),
    ],
)
def test_each_cause_of_throttling_has_its_advice(found, readings, words, advice):
    finding = found(gpu(), gpu(**readings))["throttled"]
    assert (finding.severity, finding.rank) == ("warning", 1)
    assert words in finding.message and advice in finding.advice


def test_a_cap_on_all_alike_is_a_warning_unless_it_is_their_default(found):
    low = gpu(sm_clock_mhz=1200, **CAPPED)
    finding = found(low, low)["throttled"]
    assert finding.severity == "info" and "against 2,000 at most" in finding.message
    lowered = gpu(sm_clock_mhz=1200, power_limit_mw=150_000, **CAPPED)
    assert found(lowered, lowered)["throttled"].severity == "warning"


def test_costs_are_the_part_of_a_share_that_the_lost_speed_explains(found):
    findings = found(gpu(pcie_width=4, **HOT | {"sm_clock_mhz": 1500}), ranks=[timed()])
    assert {finding.cost.kind for finding in findings.values()} == {"upper_bound"}
    assert findings["slow-link"].cost.ns_per_step == pytest.approx(40 * MS * 3 / 4)
    assert findings["throttled"].cost.ns_per_step == pytest.approx(60 * MS / 4)
    # Compute was mostly timed at full speed, and would take twice as long in 5 samples of 19.
    brief = found(gpu(range(5, 10), **HOT), ranks=[timed()])["throttled"]
    assert "against 1,900 at other times" in brief.message
    assert brief.cost.ns_per_step == pytest.approx(60 * MS * 5 / 19)
    unslowed = found(gpu(**HOT | {"sm_clock_mhz": 2000}), ranks=[timed()])["throttled"]
    assert unslowed.cost.kind is None and "MHz" not in unslowed.message


def test_chosen_steps_and_ranks_are_respected(found):
    gpus = gpu(), gpu(range(12, 30), **HOT)
    assert not found(*gpus, choice=Choice(indexes=Indexes(0, 99)))
    assert "9 of 19" in found(*gpus)["throttled"].message
    assert "9 of 9" in found(*gpus, choice=Choice(indexes=Indexes(110, None)))["throttled"].message
    assert not found(*gpus, choice=Choice(ranks=(0,)))
    assert "on its peers" in found(*gpus, choice=Choice(ranks=(1,)))["throttled"].message


def test_a_gpu_is_tied_by_pid_and_never_by_cuda_device(found):
    ranks = [serving(0), serving(1)]
    gpus = gpu(**FOREIGN, **HOT), gpu(pids=[2, 1]), gpu(pids=[1], pcie_width=8), gpu(pids=[])
    findings = found(*gpus, ranks=ranks)
    assert list(findings) == ["slow-link"]
    assert findings["slow-link"].message.startswith("GPU 2 (rank 0)")


def test_with_the_hosts_pids_gpus_count_only_if_no_other_job_can_be_on_them(found):
    ranks, idle = [serving(0), serving(1)], gpu(utilisation_percent=0, pids=[])
    ours = gpu(pids=[7001]), gpu(pids=[7002], **HOT)
    finding = found(idle, *ours, ranks=ranks)["throttled"]
    assert finding.message.startswith("GPU 2 was throttled") and finding.rank is None
    assert not found(idle, *ours, ranks=ranks, choice=Choice(ranks=(0,)))
    # Another job has, by chance, the pid that rank 0 has inside its container.
    other = gpu(pids=[1], pcie_width=4)
    assert not found(other, *ours, ranks=ranks)
    for environment, expected in (
        ({"CUDA_VISIBLE_DEVICES": "1,2"}, []),
        ({"CUDA_VISIBLE_DEVICES": "1,2", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, ["throttled"]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-node2,GPU-node1"}, ["throttled"]),
    ):
        assert list(found(other, *ours, ranks=ranks, environment=environment)) == expected


def test_replicas_that_all_call_their_gpu_device_0_are_counted_by_their_pids(found):
    ranks = [serving(rank, device=0, group=rank) for rank in range(2)]
    assert found(gpu(pids=[7001]), gpu(pids=[7002], **HOT), ranks=ranks)
    assert not found(gpu(pids=[7001, 7002]), gpu(**FOREIGN, **HOT), ranks=ranks)


def test_samples_belong_to_their_own_host(found):
    assert not found(gpu(**HOT), ranks=[serving(host="elsewhere")])
    ranks = [serving(0, host="elsewhere"), serving(1, pid=1)]
    assert found(gpu(**HOT), ranks=ranks)["throttled"].message.startswith("GPU 0 of node (rank 1)")
